"""What a stage hands to the child process, and what the child opens from it."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

from pydantic import BaseModel

from ..configs.errors import Stopped
from ..configs.recipe import Recipe
from ..data.corpus import Corpus
from ..data.entries import LatentKeys, Pixels, TextKeys
from ..data.models.description import BaseModelInfo
from ..data.models.tokens import Tokenizers
from ..data.scan import sources_of
from ..store.packs import ItemReader
from ..store.results import Result, Store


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

    def note(self, message: str) -> None:
        self.send({"note": message})

    def progress(self, done: int, total: int, detail: str = "") -> None:
        self.send({"progress": [done, total, detail]})

    def end_if_stopped(self, message: str = "Stopped. The same command goes on from here.") -> None:
        if self.stop.is_set():
            raise Stopped(message)

    @functools.cached_property
    def corpus(self) -> Corpus:
        scan, bucket = self.job.results["scan"], self.job.results["bucket"]
        return Corpus(
            self.recipe, self.store.table(scan, "items.arrow"), self.store.table(bucket, "views.arrow")
        )

    @functools.cached_property
    def tokenizers(self) -> Tokenizers:
        return Tokenizers(self.model, self.recipe)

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
        return ItemReader(self.store, self.store.table(self.job.results[stage], "index.arrow"))
