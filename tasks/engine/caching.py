"""Filling a cache item by item, and the stages that do nothing else."""

from __future__ import annotations

import functools
import shutil
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from rich.filesize import decimal

from ...configs.errors import UserError
from ...store.packs import CacheIndex, ItemCache, ItemReader, packs_of
from ...store.results import Draft
from ...store.tables import distinct, table_bytes, table_of
from .context import StageContext
from .stage import Stage, Work

Fill = Callable[[list[str]], None]
"""Adds the entries with these keys to a cache."""


class _Entry(NamedTuple):
    item: str
    key: str
    size: int


class CacheRequest:
    """Items that a stage wants from a cache: for each, the keys of its entries and about their bytes."""

    def __init__(self, context: StageContext, cache: ItemCache, items: Iterable[Mapping[str, int]]) -> None:
        self._context, self._cache = context, cache
        self._min_generation = context.min_generation
        rows = ((" ".join(entries), key, size) for entries in items for key, size in entries.items())
        self._entries = table_of(_Entry, rows)

    def _work(self, found: CacheIndex) -> tuple[Work, pa.ChunkedArray]:
        lacking = self._entries.filter(pc.invert(pc.is_in(self._entries["key"], found.table["key"])))
        new, items = (pc.count_distinct(table["item"]).as_py() for table in (lacking, self._entries))
        missing, cached = distinct(lacking, "key"), items - new
        size = pc.sum(missing["size"], min_count=0).as_py()
        return Work(new, cached, f"{new:,} new, {cached:,} cached", {"bytes": size}), missing["key"]

    def estimate(self) -> Work:
        return self._work(self._cache.index(self._min_generation))[0]

    def fill_missing(self, fill: Fill, draft: Draft, shared: Sequence[str] = ()) -> tuple[Work, pa.Table]:
        """Have `fill` make the missing entries. Returns the index of all of them, which `draft` then uses.

        The `shared` entries belong to no item, and so are not counted.
        """
        found = self._cache.repair(self._min_generation)
        for damage in found.damage:
            self._context.note(f"{damage}; what it lost is made again.")
        work, lacking = self._work(found)
        lacking_shared = sorted(set(shared) - set(found.select(shared)["key"].to_pylist()))
        if len(lacking) or lacking_shared:
            fill(lacking.to_pylist() + lacking_shared)
            found = self._cache.index(self._min_generation)
        keys = pc.unique(pa.chunked_array([*self._entries["key"].chunks, shared], pa.string()))
        if len(index := found.select(keys)) != len(keys):
            raise self._context.store.stale(self._cache.prefix)
        draft.uses.update(packs_of(index))
        return work, index

    def reader(self, fill: Fill, draft: Draft) -> tuple[Work, ItemReader]:
        work, index = self.fill_missing(fill, draft)
        draft.entries.update(index["key"].to_pylist())
        return work, ItemReader(self._context.store, index)


def check_room(context: StageContext, least_bytes: Callable[[], int], what: str = "caches") -> None:
    if not (context.store.folder.is_local and context.store.exists):
        return
    if (free := shutil.disk_usage(context.recipe.store).free) < (needed := least_bytes()):
        raise UserError(
            f"store: the {what} need at least {decimal(needed)} more, and {decimal(free)} is free. "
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
