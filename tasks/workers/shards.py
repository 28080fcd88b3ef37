"""Work in shards, each of which can be retried, or run on another machine, by itself."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

from ...configs.recipe import Recipe
from ...store.events import Progress
from ...store.packs import ItemCache
from ...store.results import Store
from ...trainer.protocol.messages import Message, Receiver
from ...trainer.protocol.requests import (
    CacheLatents,
    CacheText,
    CaptionImages,
    EmbedItems,
    EncodeForMasks,
    Job,
    OutlineSubjects,
    TagImages,
)
from .process import WorkerProcess

CacheEntries = (
    CacheLatents | CacheText | CaptionImages | TagImages | EmbedItems | EncodeForMasks | OutlineSubjects
)
MakeRequest = Callable[[str, dict[str, Any]], CacheEntries]
"""From a namespace and a shard's entries."""


class Shard:
    """Not a dataclass or a model: Prefect would walk through every entry of one."""

    recipe: Recipe
    size: int
    job: Job | None = None
    request: CacheEntries | None = None
    """Both are None if it needs no model, and so no GPU."""

    def run(self, worker: WorkerProcess, listener: Receiver, *, is_retry: bool = False) -> Any:
        raise NotImplementedError


class CacheShard(Shard):
    def __init__(self, cache: str, request: CacheEntries, job: Job, min_generation: str) -> None:
        self._cache, self.request, self._min_generation = cache, request, min_generation
        self.job, self.recipe, self.size = job, job.recipe, len(request.entries)

    def run(self, worker: WorkerProcess, listener: Receiver, *, is_retry: bool = False) -> Any:
        request: Any = self.request
        if is_retry:  # what the failed attempt committed stays
            cache = ItemCache(Store(self.recipe.store), self._cache, request.namespace)
            done = cache.index(self._min_generation).keys()
            left = {key: entry for key, entry in request.entries.items() if key not in done}
            request = dataclasses.replace(request, entries=left)
        return worker.call(request, self.job, listener) if request.entries else None


ShardRunner = Callable[[Iterable[Shard], int, WorkerProcess, Receiver], Generator[Any, None, None]]
"""Runs shards with so many entries in all, and yields what each returns."""


def sharded(
    kind: MakeRequest,
    cache: ItemCache,
    entries: Iterable[tuple[str, Any]],
    job: Job,
    min_generation: str,
) -> Iterator[Shard]:
    entries = iter(entries)
    while part := dict(itertools.islice(entries, job.recipe.cluster.shard_items)):
        yield CacheShard(cache.name, kind(cache.namespace, part), job, min_generation)


def run_in_turn(
    shards: Iterable[Shard],
    total: int,
    worker: WorkerProcess,
    listener: Receiver,
    run: Callable[[Shard, WorkerProcess, Receiver], Any] = lambda shard, *rest: shard.run(*rest),
) -> Generator[Any, None, None]:
    done = 0

    def hear(event: Message) -> None:
        if isinstance(event, Progress) and not event.detail:  # one with a detail counts something else
            event = Progress(done + event.done, total)
        listener(event)

    for shard in shards:
        yield run(shard, worker, hear)
        done += shard.size
