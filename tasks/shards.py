"""Encoding in shards, each of which can be retried, or run on another machine, by itself."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from ..store.packs import ItemCache
from ..store.results import Store
from ..trainer.job import Job
from .child import Child, Listener


class Shard:
    """Not a dataclass or a model: Prefect would walk through every entry of one."""

    def __init__(self, kind: str, space: str, entries: dict[str, Any], job: Job, since: str) -> None:
        self.kind, self.space = kind, space
        self.entries = entries
        self.job = job
        self._since = since

    def encode(self, child: Child, listener: Listener, *, again: bool = False) -> None:
        entries = self.entries
        if again:  # what the failed attempt committed stays
            done = ItemCache(Store(self.job.recipe.store), self.kind, self.space).survey(self._since).keys()
            entries = {key: entry for key, entry in entries.items() if key not in done}
        if entries:
            arguments = {"space": self.space, "entries": entries}
            child.call(f"caching.cache_{self.kind}", self.job, arguments, listener)


def sharded(
    kind: str, space: str, entries: Iterable[tuple[str, Any]], job: Job, since: str
) -> Iterator[Shard]:
    entries = iter(entries)
    while part := dict(itertools.islice(entries, job.recipe.cluster.shard_items)):
        yield Shard(kind, space, part, job, since)
