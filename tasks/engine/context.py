"""What one stage is handed: the recipe, its references' results, and the session's resources."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pyarrow as pa

from ...configs.errors import UserError
from ...configs.locations import is_hub_id
from ...configs.recipe import Recipe
from ...data.captions import triggered
from ...data.dataset import BucketedDataset, wordiest
from ...data.readers.source import Source
from ...data.scan import sources_of
from ...models.files.weights import component_digest
from ...models.info import BaseModelInfo
from ...models.scorers import Scorer, find_scorer
from ...models.sources import find_model
from ...store.events import Event, Note, Progress
from ...store.packs import ItemCache
from ...store.results import Result, Store
from ...trainer.protocol.messages import Message, Receiver, UsingGraphs
from ...trainer.protocol.requests import CheckDevice, Job, Reply, Request, TrainRequest
from ...trainer.timeline import timed
from ..workers.process import WorkerFailed
from ..workers.ranks import call_on_all_ranks
from ..workers.shards import MakeRequest, sharded
from .references import Reference, ReferenceLike, merged
from .session import Session

_READ_BY_WORKER = ("scan", "bucket", "latents", "text")


class Pending(Exception):
    """A plan cannot know this until something has run. The message says what."""


@dataclasses.dataclass(frozen=True)
class StageContext:
    session: Session
    stage: str
    upstream: Reference
    recipe: Recipe
    store: Store
    model: BaseModelInfo
    min_generation: str
    """For a forced stage: work from before this generation does not count."""
    digests: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """The digest of each of the model's components, once `with_weights` has made this context."""

    @classmethod
    def of(
        cls, session: Session, stage: str, references: Sequence[ReferenceLike] = (), force: bool = False
    ) -> StageContext:
        upstream, generation = merged(stage, references), session.generation if force else ""
        return cls(session, stage, upstream, session.recipe, session.store, session.model, generation)

    def emit(self, event: Event) -> None:
        self.session.emit(event, self.stage)

    def note(self, message: str) -> None:
        self.emit(Note(message))

    def progress(self, done: int, total: int, detail: str = "") -> None:
        """Work outside the worker ends here if the run is asked to stop."""
        self.emit(Progress(done, total, detail))
        self.session.end_if_stopped()

    def downloading(self, name: str, done: int, total: int) -> None:
        self.emit(Progress(done, total, name, is_download=True))
        self.session.end_if_stopped()

    def with_weights(self) -> StageContext:
        """Download the model's weights if they are still on the hub, and hash them."""
        if self.session.planning and not self.model.is_fetched and "weights" not in self.session.memo:
            raise Pending("the model has yet to be downloaded")
        model, digests = self.session.remembered("weights", self.fetch_weights)
        return dataclasses.replace(self, model=model, digests=digests)

    def for_samples(self) -> StageContext:
        """A context with weights, with the model that `model.evaluate_on` names in the base model's place."""
        if not (model := self.model.evaluate_on):
            return self
        denoiser = model.family.denoiser
        digests = {**self.digests, denoiser: component_digest(model.components[denoiser], self.store.digests)}
        return dataclasses.replace(self, model=model, digests=digests)

    @timed("loading")
    def fetch_weights(self) -> tuple[BaseModelInfo, dict[str, str]]:
        model = self.model
        if not model.is_fetched:
            self.check_device()
            model = find_model(self.recipe.model, self)
        return model, {name: component_digest(c, self.store.digests) for name, c in model.components.items()}

    def vision_model(self, setting: str) -> Scorer:
        """A model that the stage cannot do without. A run downloads it."""
        location, planning = self.recipe.vision_models[setting], self.session.planning
        found = find_scorer(location, setting, self.store.digests, None)
        if found.missing and is_hub_id(location):
            if planning:
                raise Pending(f"{setting} has yet to be downloaded")
            self.check_device()
            found = find_scorer(location, setting, self.store.digests, self)
        if found.missing:
            raise UserError(found.missing)
        return found

    # Upstream results.

    def has(self, stage: str) -> bool:
        return bool(self.upstream.lineage.get(stage))

    def result(self, stage: str) -> Result:
        if stage not in self.upstream.lineage:
            raise UserError(
                f"{self.stage} needs the result of {stage}, which its references do not lead to. "
                f"Run {stage} with this recipe, and pass its reference on."
            )
        if not (manifest := self.upstream.lineage[stage]):
            raise Pending(f"follows {stage}")
        return self.session.remembered(manifest, lambda: self.store.required(manifest))

    def table(self, stage: str, name: str) -> pa.Table:
        if (table := self.upstream.unsaved.get(f"{stage}/{name}")) is not None:
            return table
        result = self.result(stage)
        return self.session.remembered(
            (result.manifest, name), lambda: self.store.table(result, f"{name}.arrow")
        )

    @property
    def summary(self) -> dict[str, Any]:
        return self.upstream.summary

    @property
    def reference_count(self) -> int:
        """The most that an item has. Before the scan, a folder or a column counts as one."""
        return self.summary.get("most references", self.recipe.reference_count)

    def items(self) -> pa.Table:
        return self.table("scan", "items")

    def longest_captions(self) -> list[str] | None:
        """A few of them, with the trigger. None until the items have their captions."""
        if not self.has("scan") or self.summary.get("uncaptioned"):
            return None
        captions = self.items()["caption"]
        return [triggered(captions[row].as_py(), self.recipe.captions, False) for row in wordiest(captions)]

    def dataset(self) -> BucketedDataset:
        """The items at the sizes that they train at."""
        return self.session.remembered(
            ("dataset", self.summary["files"], self.upstream.lineage.get("bucket"), self.recipe),
            lambda: BucketedDataset(self.recipe, self.items(), self.table("bucket", "views")),
        )

    @property
    def class_images(self) -> str | None:
        if not (prior := self.recipe.prior):
            return None
        return prior.path or (self.store.location(self.result("priors")) if self.has("priors") else None)

    def sources(self) -> list[Source]:
        return sources_of(self.recipe, self.class_images)

    # The worker.

    def hear(self, message: Message) -> None:
        if isinstance(message, Event):
            self.emit(message)

    def check_device(self) -> None:
        """Once in a session, before any weights are downloaded or loaded."""
        session, cluster = self.session, self.recipe.cluster
        job = Job(recipe=self.recipe, model=self.model)

        def check() -> None:
            request = CheckDevice(session.will_train, self.longest_captions())
            if cluster.launcher == "ray" and cluster.ray_address and not session.planning:
                from ..workers.ray_train import call_on_ray

                if session.will_train:  # evaluation and export still run here
                    session.worker.call(dataclasses.replace(request, will_train=False), job, self.hear)
                session.worker.close()
                call_on_ray(request, job, 1, self.hear, session.worker.stop)
            else:
                session.worker.call(request, job, self.hear)

        if session.will_train or not cluster.ray:  # Ray encodes elsewhere
            with timed("checks"):
                session.remembered("device", check)

    def job(self, stages: Iterable[str] = _READ_BY_WORKER) -> Job:
        recipe = self.recipe
        if self.session.avoids_graphs:
            train = recipe.train.model_copy(update={"executor": "eager", "fuse": False, "compile": False})
            recipe = recipe.model_copy(update={"train": train})
        return Job(
            recipe=recipe,
            model=self.model,
            digests=dict(self.digests),
            class_images=self.class_images,
            results={stage: self.result(stage) for stage in stages if self.has(stage)},
            min_generation=self.min_generation,
        )

    def prepare_worker(self) -> None:
        self.store.digests.save()  # or the worker would hash the same files
        self.check_device()

    def call(self, request: Request[Reply], listener: Receiver | None = None) -> Reply:
        """A failed capture can leave CUDA unusable, so the eager executor then gets a process of its own."""
        heard, worker = set[type](), self.session.worker

        def hear(event: Message) -> None:
            heard.add(type(event))
            (listener or self.hear)(event)

        self.prepare_worker()
        job, trains = self.job(), isinstance(request, TrainRequest)
        try:
            return (
                call_on_all_ranks(worker, request, job, hear) if trains else worker.call(request, job, hear)
            )
        except WorkerFailed as error:
            if not (error.maybe_gpu and UsingGraphs in heard) or job.recipe.train.executor == "eager":
                raise
            work, cause = "Training" if trains else "Sampling", str(error).splitlines()[0]
            self.note(f"{work} with CUDA graphs failed ({cause}). It resumes eagerly in a new process.")
        self.session.avoids_graphs = True
        return self.call(request, listener)

    def encode(
        self, kind: MakeRequest, cache: ItemCache, entries: Iterable[tuple[str, Any]], total: int
    ) -> list[Any]:
        """Add entries to a cache, in shards. Returns the reply of each."""
        self.prepare_worker()
        shards = sharded(kind, cache, entries, self.job(()), self.session.generation)
        return list(self.session.run_shards(shards, total, self.session.worker, self.hear))
