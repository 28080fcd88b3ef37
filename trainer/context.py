"""What the worker opens from a job."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from ..configs.errors import RESUMES, Stopped
from ..data.cache_entries import LatentKeys, PixelReader, TextKeys
from ..data.dataset import BucketedDataset
from ..data.scan import sources_of
from ..store.events import Note, Progress
from ..store.local_cache import LocalCache, cache_home
from ..store.packs import ItemReader
from ..store.results import Store
from .loaded import LoadedModels
from .protocol.messages import Receiver
from .protocol.requests import Job

Kept = TypeVar("Kept")


class WorkerContext:
    """A job with its store open, and its line back to the parent."""

    def __init__(
        self,
        job: Job,
        send: Receiver = lambda _: None,
        stop: threading.Event | None = None,
        loaded: LoadedModels | None = None,
    ) -> None:
        self.job, self.recipe, self.model = job, job.recipe, job.model
        self.store = Store(job.recipe.store)
        self.send = send
        self.stop = stop or threading.Event()
        self.saves_on_stop = False
        """Whether the request looks at `stop` by itself from now on. Until then a stop interrupts it."""
        self.loaded = loaded or LoadedModels()
        self._readers: dict[str, ItemReader] = {}
        self._kept: dict[object, Any] = {}

    def note(self, message: str) -> None:
        self.send(Note(message))

    def alert(self, message: str) -> None:
        """A note that the user must not miss."""
        self.send(Note(message, "alert"))

    def progress(self, done: int, total: int, detail: str = "") -> None:
        self.send(Progress(done, total, detail))

    def end_if_stopped(self, message: str = RESUMES) -> None:
        if self.stop.is_set():
            raise Stopped(message)

    @functools.cached_property
    def dataset(self) -> BucketedDataset:
        scan, bucket = self.job.results["scan"], self.job.results["bucket"]
        items, views = self.store.table(scan, "items.arrow"), self.store.table(bucket, "views.arrow")
        return BucketedDataset(self.recipe, items, views)

    @functools.cached_property
    def latent_keys(self) -> LatentKeys:
        return LatentKeys(self.recipe, self.job.digests)

    @functools.cached_property
    def text_keys(self) -> TextKeys:
        return TextKeys(self.recipe, self.model, self.job.digests)

    @functools.cached_property
    def pixels(self) -> PixelReader:
        return PixelReader(
            self.recipe, sources_of(self.recipe, self.job.class_images), self.model.vae_scale_factor
        )

    def reader(self, stage: str) -> ItemReader:
        if stage not in self._readers:
            index = self.store.table(self.job.results[stage], "index.arrow")
            self._readers[stage] = ItemReader(self.store, index, self._local_cache)
        return self._readers[stage]

    @functools.cached_property
    def _local_cache(self) -> LocalCache | None:
        limit = int(self.recipe.cache.local_gb * 1e9)
        return LocalCache(cache_home(), limit) if limit and not self.store.folder.is_local else None

    def kept(self, kind: Callable[[WorkerContext], Kept]) -> Kept:
        """An instance of `kind` that lasts as long as this context, which a stage's shards share."""
        if kind not in self._kept:
            self._kept[kind] = kind(self)
        return self._kept[kind]
