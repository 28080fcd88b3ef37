"""One run of a recipe: what its stages share."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import pyarrow as pa

from ..configs.errors import Stale
from ..configs.recipe import Recipe
from ..data.buckets import Bucketing, assign_buckets
from ..data.corpus import Corpus
from ..data.models.defaults import with_defaults
from ..data.models.sources import find_model
from ..data.models.tokens import Tokenizers, tokenizers_of
from ..data.models.weights import component_digest
from ..data.readers.source import Source
from ..data.scan import Scan, Scanner, sources_of
from ..store.journal import Journal
from ..store.results import Result, Store, new_generation
from ..trainer.job import Job
from .child import Child, Listener
from .outcomes import Observer, Outcome
from .preflight import check_locations
from .ranks import call_together
from .shards import Shard, sharded


class Undecided(Exception):
    """A plan cannot know this until something has run. The message says what."""


class Run:
    """Making one checks the recipe against its model and its locations, and writes nothing."""

    def __init__(self, recipe: Recipe, observer: Observer | None = None, *, planning: bool = False) -> None:
        self.model = find_model(recipe.model)
        self.recipe = with_defaults(recipe, self.model)
        check_locations(self.recipe)
        self.store = Store(recipe.store)
        self.store.check_place()
        self.journal = Journal(self.store, recipe.name)
        self.observer = observer or Observer()
        self.planning = planning
        self.outcome = Outcome()
        self.results: dict[str, Result] = {}
        self.child = Child()
        self.fan_out: Callable[[Run, Iterable[Shard], int], None] = Run.shards_in_turn
        """The flow puts Prefect tasks here."""
        self.generation = new_generation()
        """Whatever is older was there before this run."""
        self.forced: set[str] = set()
        self.will_train = True
        self.has_used_graphs = False
        self.stage = ""
        self.is_machine_checked = False
        self._distrusted: set[str] = set()
        for source in sources_of(self.recipe, self.class_images):
            source.check()

    def note(self, message: str, *, loud: bool = False) -> None:
        if (line := f"{self.stage}: {message}") not in self.outcome.notes:
            self.outcome.notes.append(line)
            (self.observer.alert if loud else self.observer.note)(self.stage, message)

    def downloading(self, name: str, done: int, total: int) -> None:
        self.observer.downloading(self.stage, name, done, total)

    def progress(self, done: int, total: int, detail: str = "") -> None:
        self.observer.progress(self.stage, done, total, detail)

    def result(self, stage: str) -> Result:
        if stage not in self.results:
            raise Undecided(f"follows {stage}")
        return self.results[stage]

    def fetch_model(self) -> None:
        if not self.model.is_fetched:
            self.check_machine()
            self.model = find_model(self.recipe.model, self)

    @functools.cached_property
    def digests(self) -> dict[str, str]:
        """Of the model's components. Hub weights are fetched here, once the data and machine have passed."""
        if not self.model.is_fetched and self.planning:
            raise Undecided("the model has yet to be downloaded")
        self.fetch_model()
        return {
            name: component_digest(part, self.store.digests) for name, part in self.model.components.items()
        }

    @functools.cached_property
    def tokenizers(self) -> Tokenizers:
        return tokenizers_of(self.model, self.recipe)

    @property
    def class_images(self) -> str | None:
        if "priors" in self.results:
            return self.store.location(self.results["priors"])
        return self.recipe.prior.path if self.recipe.prior else None

    @functools.cached_property
    def sources(self) -> list[Source]:
        return sources_of(self.recipe, self.class_images)

    @functools.cached_property
    def _scanner(self) -> Scanner:
        return Scanner(self.recipe, self.sources, self.store, self._distrusted)

    @functools.cached_property
    def scan(self) -> Scan:
        return self._scanner.scan(self.progress)

    @functools.cached_property
    def summary(self) -> dict[str, Any]:
        """The scan's, without the scan if nothing in the listings has changed."""
        return self._scanner.unchanged_summary() or self.scan.summary

    @functools.cached_property
    def items(self) -> pa.Table:
        if result := self.results.get("scan"):
            return self.store.table(result, "items.arrow")
        return self.scan.items

    @functools.cached_property
    def bucketing(self) -> Bucketing:
        if result := self.results.get("bucket"):
            return Bucketing(
                self.store.table(result, "views.arrow"), self.store.table(result, "problems.arrow")
            )
        return assign_buckets(self.items, self.recipe.buckets)

    @functools.cached_property
    def corpus(self) -> Corpus:
        return Corpus(self.recipe, self.items, self.bucketing.views)

    def forget_data(self) -> None:
        for name in ("sources", "_scanner", "scan", "summary", "items", "bucketing", "corpus"):
            vars(self).pop(name, None)

    def start_over(self, error: Stale) -> None:
        self.note(f"{error}, so the run looks at everything again.")
        self._distrusted.add(error.location)
        self.store.digests.forget(error.location)
        self.store.digests.save()
        self.results.clear()
        self.forget_data()

    def since(self, stage: str) -> str:
        """The oldest generation whose work counts for a stage."""
        return self.generation if stage in self.forced else ""

    def job(self) -> Job:
        return Job(
            digests=self.digests,  # first, as it may fetch the model
            recipe=self.recipe,
            model=self.model,
            class_images=self.class_images,
            results=self.results,
            since=self.since(self.stage),
        )

    def _hear(self, message: dict[str, Any]) -> None:
        if "progress" in message:
            self.progress(*message["progress"])
        elif "note" in message:
            self.note(message["note"])
        elif "alert" in message:
            self.note(message["alert"], loud=True)
        elif "graphs" in message:
            self.has_used_graphs = True

    def check_machine(self) -> None:
        """Once in a run, before any weights are downloaded or loaded."""
        if not self.is_machine_checked and (
            self.will_train or not self.recipe.cluster.ray
        ):  # Ray encodes elsewhere
            job = Job(recipe=self.recipe, model=self.model, digests={})
            self.child.call("readiness.check", job, {"will_train": self.will_train}, self._hear)
            self.is_machine_checked = True

    def _ready_job(self) -> Job:
        job = self.job()
        self.store.digests.save()
        self.check_machine()
        return job

    def in_child(self, function: str, **arguments: Any) -> Any:
        return self.child.call(function, self._ready_job(), arguments, self._hear)

    def in_ranks(self, function: str, **arguments: Any) -> Any:
        """In as many processes as train together."""
        if self.recipe.cluster.size == 1:
            return self.in_child(function, **arguments)
        job = self._ready_job()
        self.child.close()
        return call_together(function, job, arguments, self._hear)

    def encode(self, space: str, entries: Iterable[tuple[str, Any]], total: int) -> None:
        """Add entries to the current stage's cache."""
        job = self._ready_job().model_copy(update={"results": {}})
        self.fan_out(self, sharded(self.stage, space, entries, job, self.generation), total)

    def shards_in_turn(
        self, shards: Iterable[Shard], total: int, encode: Callable[[Shard, Listener], None] | None = None
    ) -> None:
        done = 0

        def hear(message: dict[str, Any]) -> None:
            if "progress" in message:
                message = {"progress": [done + message["progress"][0], total]}
            self._hear(message)

        for shard in shards:
            if encode:
                encode(shard, hear)
            else:
                shard.encode(self.child, hear)
            done += len(shard.entries)
