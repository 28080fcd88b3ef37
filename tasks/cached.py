"""Filling a cache item by item, and the stages that do nothing else."""

from __future__ import annotations

import functools
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping

import pyarrow as pa

from ..store.packs import ItemCache, ItemReader, Survey, packs_of
from ..store.results import Draft
from ..store.tables import table_bytes
from .run import Run
from .stage import Stage, Work


class Need:
    """Items that a run wants from a cache: for each, the keys of its entries and about their bytes."""

    def __init__(self, run: Run, cache: ItemCache, items: Iterable[Mapping[str, int]]) -> None:
        self._run, self._cache = run, cache
        self._since = run.since(run.stage)
        self._items = list({tuple(entries): entries for entries in items}.values())

    def _work(self, survey: Survey) -> tuple[Work, list[str]]:
        present = survey.keys()
        missing = {
            key: size for entries in self._items for key, size in entries.items() if key not in present
        }
        new = sum(not present.issuperset(entries) for entries in self._items)
        cached = len(self._items) - new
        work = Work(new, cached, f"{new:,} new, {cached:,} cached", {"bytes": sum(missing.values())})
        return work, list(missing)

    def outlook(self) -> Work:
        return self._work(self._cache.survey(self._since))[0]

    def met(self, fill: Callable[[list[str]], None], draft: Draft) -> tuple[Work, pa.Table]:
        """Have `fill` make the missing entries. Returns the index of all of them, which `draft` then uses."""
        survey = self._cache.mended(self._since)
        for damage in survey.damage:
            self._run.note(f"{damage}; what it lost is made again.")
        work, missing = self._work(survey)
        if missing:
            fill(missing)
            survey = self._cache.survey(self._since)
        keys = {key for entries in self._items for key in entries}
        index = survey.select(keys)
        if len(index) != len(keys):
            raise self._run.store.stale(self._cache.prefix)
        draft.uses.update(packs_of(index))
        return work, index

    def reader(self, fill: Callable[[list[str]], None], draft: Draft) -> tuple[Work, ItemReader]:
        work, index = self.met(fill, draft)
        return work, ItemReader(self._run.store, index)


class CacheStage(Stage):
    @property
    @abstractmethod
    def cache(self) -> ItemCache: ...

    @abstractmethod
    def wanted(self) -> Iterable[Mapping[str, int]]: ...

    @abstractmethod
    def fill(self, missing: list[str]) -> None: ...

    @functools.cached_property
    def need(self) -> Need:
        return Need(self.run, self.cache, self.wanted())

    def claims(self) -> list[str]:
        return [self.cache.prefix]

    def outlook(self) -> Work:
        return self.need.outlook()

    def build(self, draft: Draft) -> Work:
        work, index = self.need.met(self.fill, draft)
        (draft.folder / "index.arrow").write_bytes(table_bytes(index))
        return work
