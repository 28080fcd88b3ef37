"""Filling a cache item by item, and the stages that do nothing else."""

from __future__ import annotations

import functools
import shutil
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence

import pyarrow as pa
from rich.filesize import decimal

from ...configs.errors import UserError
from ...store.packs import CacheIndex, ItemCache, ItemReader, packs_of
from ...store.results import Draft
from ...store.tables import table_bytes
from .context import StageContext
from .stage import Stage, Work

Fill = Callable[[list[str]], None]
"""Adds the entries with these keys to a cache."""


class CacheRequest:
    """Items that a stage wants from a cache: for each, the keys of its entries and about their bytes."""

    def __init__(self, context: StageContext, cache: ItemCache, items: Iterable[Mapping[str, int]]) -> None:
        self._context, self._cache = context, cache
        self._min_generation = context.min_generation
        self._items = list({tuple(entries): entries for entries in items}.values())

    def _work(self, found: CacheIndex) -> tuple[Work, list[str]]:
        present = found.keys()
        missing = {
            key: size for entries in self._items for key, size in entries.items() if key not in present
        }
        new = sum(not present.issuperset(entries) for entries in self._items)
        cached = len(self._items) - new
        work = Work(new, cached, f"{new:,} new, {cached:,} cached", {"bytes": sum(missing.values())})
        return work, list(missing)

    def estimate(self) -> Work:
        return self._work(self._cache.index(self._min_generation))[0]

    def fill_missing(self, fill: Fill, draft: Draft, shared: Sequence[str] = ()) -> tuple[Work, pa.Table]:
        """Have `fill` make the missing entries. Returns the index of all of them, which `draft` then uses.

        The `shared` entries belong to no item, and so are not counted.
        """
        found = self._cache.repair(self._min_generation)
        for damage in found.damage:
            self._context.note(f"{damage}; what it lost is made again.")
        work, missing = self._work(found)
        missing += sorted(set(shared) - set(found.select(shared)["key"].to_pylist()))
        if missing:
            fill(missing)
            found = self._cache.index(self._min_generation)
        keys = {key for entries in (*self._items, shared) for key in entries}
        index = found.select(keys)
        if len(index) != len(keys):
            raise self._context.store.stale(self._cache.prefix)
        draft.uses.update(packs_of(index))
        return work, index

    def reader(self, fill: Fill, draft: Draft) -> tuple[Work, ItemReader]:
        work, index = self.fill_missing(fill, draft)
        draft.entries.update(index["key"].to_pylist())
        return work, ItemReader(self._context.store, index)


def check_room(context: StageContext, least_bytes: Callable[[], int]) -> None:
    if not context.store.folder.is_local:
        return
    if (free := shutil.disk_usage(context.recipe.store).free) < (needed := least_bytes()):
        raise UserError(
            f"store: the caches need at least {decimal(needed)} more, and {decimal(free)} is free. "
            "Make room, for instance with `safelight gc`, or set store to a larger disk."
        )


class CacheStage(Stage):
    activity = "caching"

    @property
    @abstractmethod
    def cache(self) -> ItemCache: ...

    @abstractmethod
    def wanted(self) -> Iterable[Mapping[str, int]]: ...

    @abstractmethod
    def fill(self, missing: list[str]) -> None: ...

    @functools.cached_property
    def request(self) -> CacheRequest:
        return CacheRequest(self.context, self.cache, self.wanted())

    def gc_roots(self) -> list[str]:
        return [self.cache.prefix]

    def estimate(self) -> Work:
        return self.request.estimate()

    def least_bytes(self) -> int:
        """A low estimate of what is still to be written, by this stage and the caches after it."""
        return (
            self.estimate().details["bytes"] // 2
        )  # a GPU's text takes half, and a PNG less than its pixels

    def build(self, draft: Draft) -> Work:
        check_room(self.context, self.least_bytes)
        work, index = self.request.fill_missing(self.fill, draft)
        (draft.folder / "index.arrow").write_bytes(table_bytes(index))
        return work
