"""What the stages that fill a cache item by item have in common."""

from __future__ import annotations

import functools
from abc import abstractmethod
from collections.abc import Iterable, Mapping

import pyarrow as pa

from ..store.packs import ItemCache, Survey, packs_of
from ..store.results import Draft
from ..store.tables import table_bytes
from .stage import Stage, Work


class CacheStage(Stage):
    @property
    @abstractmethod
    def cache(self) -> ItemCache: ...

    @abstractmethod
    def wanted(self) -> Iterable[Mapping[str, int]]:
        """For each item, the keys of its entries and about how many bytes each takes."""

    @abstractmethod
    def fill(self, missing: list[str]) -> None: ...

    @functools.cached_property
    def _items(self) -> list[Mapping[str, int]]:
        return list({tuple(entries): entries for entries in self.wanted()}.values())

    def claims(self) -> list[str]:
        return [self.cache.prefix]

    def _work(self, survey: Survey) -> tuple[Work, list[str]]:
        present = survey.keys()
        missing = {
            key: size for entries in self._items for key, size in entries.items() if key not in present
        }
        new = sum(not present.issuperset(entries) for entries in self._items)
        cached = len(self._items) - new
        return Work(new, cached, f"{new:,} new, {cached:,} cached", {"bytes": sum(missing.values())}), list(
            missing
        )

    def outlook(self) -> Work:
        return self._work(self.cache.survey(self.since))[0]

    def filled(self) -> tuple[Work, pa.Table]:
        """Make what is missing. Returns the index of everything wanted."""
        survey = self.cache.mended(self.since)
        for damage in survey.damage:
            self.run.note(f"{damage}; what it lost is made again.")
        work, missing = self._work(survey)
        if missing:
            self.fill(missing)
            survey = self.cache.survey(self.since)
        keys = {key for entries in self._items for key in entries}
        index = survey.select(keys)
        if len(index) != len(keys):
            raise self.store.stale(self.cache.prefix)
        return work, index

    def build(self, draft: Draft) -> Work:
        work, index = self.filled()
        (draft.folder / "index.arrow").write_bytes(table_bytes(index))
        draft.uses.update(packs_of(index))
        return work
