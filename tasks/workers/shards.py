"""Encoding in shards, each of which can be retried, or run on another machine, by itself."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ...store.events import Progress
from ...store.packs import ItemCache
from ...store.results import Store
from ...trainer.protocol.messages import Message, Receiver
from ...trainer.protocol.requests import (
    CacheLatents,
    CacheText,
    EmbedItems,
    EncodeForMasks,
    Job,
    OutlineSubjects,
)
from .process import WorkerProcess

CacheEntries = CacheLatents | CacheText | EmbedItems | EncodeForMasks | OutlineSubjects
MakeRequest = Callable[[str, dict[str, Any]], CacheEntries]
"""From a namespace and a shard's entries."""


class Shard:
    """Not a dataclass or a model: Prefect would walk through every entry of one."""

    def __init__(self, cache: str, request: CacheEntries, job: Job, min_generation: str) -> None:
        self._cache, self._request, self._min_generation = cache, request, min_generation
        self.job, self.size = job, len(request.entries)

    def encode(self, worker: WorkerProcess, listener: Receiver, *, is_retry: bool = False) -> None:
        request: Any = self._request
        if is_retry:  # what the failed attempt committed stays
            cache = ItemCache(Store(self.job.recipe.store), self._cache, request.namespace)
            done = cache.index(self._min_generation).keys()
            left = {key: entry for key, entry in request.entries.items() if key not in done}
            request = dataclasses.replace(request, entries=left)
        if request.entries:
            worker.call(request, self.job, listener)


ShardRunner = Callable[[Iterable[Shard], int, WorkerProcess, Receiver], None]
"""Encodes shards with so many entries in all."""


def sharded(
    kind: MakeRequest,
    cache: str,
    namespace: str,
    entries: Iterable[tuple[str, Any]],
    job: Job,
    min_generation: str,
) -> Iterator[Shard]:
    entries = iter(entries)
    while part := dict(itertools.islice(entries, job.recipe.cluster.shard_items)):
        yield Shard(cache, kind(namespace, part), job, min_generation)


def encode_in_turn(
    shards: Iterable[Shard],
    total: int,
    worker: WorkerProcess,
    listener: Receiver,
    encode: Callable[[Shard, WorkerProcess, Receiver], None] = Shard.encode,
) -> None:
    done = 0

    def hear(event: Message) -> None:
        if isinstance(event, Progress) and not event.detail:  # one with a detail counts something else
            event = Progress(done + event.done, total)
        listener(event)

    for shard in shards:
        encode(shard, worker, hear)
        done += shard.size
