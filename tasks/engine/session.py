"""The resources that stages borrow: the store, the base model's files, the worker and the run's record."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import time
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

from ...configs.errors import RESUMES, Stale, Stopped
from ...configs.recipe import Recipe
from ...configs.shell import Invocation
from ...data.scan import distrust, sources_of
from ...models.defaults import with_defaults
from ...models.sources import find_model
from ...store.events import Event, Listener, Note, ignore
from ...store.journal import Journal
from ...store.promotions import Promotions, Version, history_name
from ...store.results import Store, new_generation
from ...store.upkeep import wait_for_upkeep
from ...trainer.sizing import refuse_state_over_budget
from ..workers.process import WorkerProcess
from ..workers.ray_cluster import check_installed
from ..workers.shards import ShardRunner, run_in_turn
from .outcomes import Outcome
from .preflight import check_locations

Value = TypeVar("Value")


class Session:
    """It holds no stage's output: that travels in references. The constructor checks the recipe."""

    def __init__(
        self,
        recipe: Recipe,
        listener: Listener = ignore,
        *,
        planning: bool = False,
        journal: Journal | None = None,
    ) -> None:
        """`journal` is that of a run which has been queued."""
        self.started = time.perf_counter()
        """When the user began to wait."""
        self.model = find_model(recipe.model)
        """The base model's description. Its weights may still be on the hub."""
        self.recipe = with_defaults(recipe, self.model)
        check_locations(self.recipe)
        self.store = Store(recipe.store)
        self.store.check_place()
        for source in sources_of(self.recipe, recipe.prior.path if recipe.prior else None):
            source.check()
        self.history = journal.record.name if journal else history_name(self.store, recipe)
        """The name that its runs and published versions are filed under."""
        self.journal = journal or Journal(self.store, self.history, recipe)
        self.invocation = Invocation()
        """For the command that a verdict ends with."""
        self.listeners = [listener]
        self.outcome: Outcome | None = None
        """It fills as the run goes on, and so tells how far one got that fails."""
        self.notes: list[str] = []
        self.planning = planning
        self.worker = WorkerProcess()
        self.run_shards: ShardRunner = run_in_turn
        self.generation = new_generation()
        """Whatever is older was in the store before this session."""
        self.will_train = True
        """Whether this machine is checked for training before anything is downloaded or encoded."""
        self.avoids_graphs = False
        """Whether a worker has failed with CUDA graphs."""
        self.memo: dict[Hashable, Any] = {}
        """What has been read or derived from content that cannot change, such as a manifest."""

    def remembered(self, key: Hashable, compute: Callable[[], Value]) -> Value:
        if key not in self.memo:
            self.memo[key] = compute()
        return self.memo[key]

    def promoted(self) -> Version | None:
        """The version that the recipe means by `promoted`."""
        return Promotions(self.store, self.recipe.compare_with or self.history).current

    def emit(self, event: Event, stage: str) -> None:
        """Log it, and tell the listeners. A note that they have had is not repeated."""
        if isinstance(event, Note):
            if (line := f"{stage}: {event.message}") not in self.notes:
                self.notes.append(line)
            elif event.level != "waiting" or self.journal.record.waiting_for or self.planning:
                return
        event = dataclasses.replace(event, stage=stage, time=time.time())
        self.journal.log(event)
        for listener in self.listeners:
            listener(event)

    def note(self, stage: str, message: str) -> None:
        self.emit(Note(message), stage)

    def wait(self, stage: str, message: str) -> None:
        """Called again and again while the run waits for another."""
        self.emit(Note(message, "waiting"), stage)
        self.end_if_stopped()

    def end_if_stopped(self) -> None:
        if self.journal.stop.is_set():
            raise Stopped(RESUMES)

    @contextlib.contextmanager
    def running(self, *, will_train: bool) -> Iterator[None]:
        """Within this, stages may write to the store and use the worker."""
        if self.recipe.cluster.launcher == "ray":
            check_installed(self.recipe.cluster)
        if will_train and self.recipe.cluster.sharding != "none":
            refuse_state_over_budget(self.recipe, self.model)
        self.will_train, self.worker.stop = will_train, self.journal.stop
        self.store.create()
        with self.journal.recording(), contextlib.closing(self.worker):
            wait_for_upkeep(
                self.store, lambda: self.wait("scan", "`forget` or `gc` is at work; waiting for it.")
            )
            yield

    def forget(self, error: Stale) -> None:
        """Record in the store that a file has changed behind its fingerprint, so that a retry reads it."""
        self.memo.clear()
        distrust(self.store, error.location)
        self.store.digests.forget(error.location)
        self.store.digests.save()

    def in_another_store(self, recipe: Recipe) -> Session:
        """A session with the same model and worker, for a variant of the recipe with its defaults."""
        other = copy.copy(self)
        other.recipe, other.store = recipe, Store(recipe.store)
        other.journal = Journal(other.store, recipe.name)
        return other


prepared_session: ContextVar[Session | None] = ContextVar("prepared_session", default=None)
"""One that was opened before the flow, for it to use. A flow's parameters are stored, so it cannot be one."""
