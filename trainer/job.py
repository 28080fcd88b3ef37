"""What a stage hands to the child process, and what the child opens from it."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from pydantic import BaseModel

from ..configs.errors import Stopped
from ..configs.recipe import Recipe
from ..data.corpus import Corpus
from ..data.entries import LatentKeys, Pixels, TextKeys
from ..data.models.description import BaseModelInfo
from ..data.models.tokens import Tokenizers, tokenizers_of
from ..data.scan import sources_of
from ..store.nearby import Nearby, cache_home
from ..store.packs import ItemReader
from ..store.results import Result, Store

Kept = TypeVar("Kept")


class Job(BaseModel, frozen=True):
    recipe: Recipe
    """With its defaults applied."""
    model: BaseModelInfo
    digests: dict[str, str]
    """Of the model's components."""
    class_images: str | None = None
    results: dict[str, Result] = {}
    """Of the stages so far."""
    since: str = ""
    """Work from before this generation does not count: the stage is forced."""


class Workspace:
    """A job with its store open, and its line back to the parent."""

    def __init__(
        self,
        job: Job,
        send: Callable[[dict[str, Any]], None] = lambda _: None,
        stop: threading.Event | None = None,
    ) -> None:
        self.job, self.recipe, self.model = job, job.recipe, job.model
        self.store = Store(job.recipe.store)
        self.send = send
        self.stop = stop or threading.Event()
        self._readers: dict[str, ItemReader] = {}
        self._kept: dict[object, Any] = {}

    def note(self, message: str) -> None:
        self.send({"note": message})

    def alert(self, message: str) -> None:
        """A note that the user must not miss."""
        self.send({"alert": message})

    def progress(self, done: int, total: int, detail: str = "") -> None:
        self.send({"progress": [done, total, detail]})

    def end_if_stopped(self, message: str = "Stopped. The same command goes on from here.") -> None:
        if self.stop.is_set():
            raise Stopped(message)

    @functools.cached_property
    def corpus(self) -> Corpus:
        scan, bucket = self.job.results["scan"], self.job.results["bucket"]
        items, views = self.store.table(scan, "items.arrow"), self.store.table(bucket, "views.arrow")
        return Corpus(self.recipe, items, views)

    @functools.cached_property
    def tokenizers(self) -> Tokenizers:
        return tokenizers_of(self.model, self.recipe)

    @functools.cached_property
    def latent_keys(self) -> LatentKeys:
        return LatentKeys(self.recipe, self.job.digests)

    @functools.cached_property
    def text_keys(self) -> TextKeys:
        return TextKeys(self.recipe, self.model, self.job.digests)

    @functools.cached_property
    def pixels(self) -> Pixels:
        return Pixels(self.recipe, sources_of(self.recipe, self.job.class_images), self.model.downscale)

    def reader(self, stage: str) -> ItemReader:
        if stage not in self._readers:
            index = self.store.table(self.job.results[stage], "index.arrow")
            self._readers[stage] = ItemReader(self.store, index, self._nearby)
        return self._readers[stage]

    @functools.cached_property
    def _nearby(self) -> Nearby | None:
        limit = int(self.recipe.cache.local_gb * 1e9)
        return Nearby(cache_home() / "items", limit) if limit and not self.store.folder.is_local else None

    def kept(self, kind: Callable[[Workspace], Kept]) -> Kept:
        """One that lasts as long as this workspace, which the shards of a stage share."""
        if kind not in self._kept:
            self._kept[kind] = kind(self)
        return self._kept[kind]
