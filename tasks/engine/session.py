"""The resources that stages borrow: the store, the base model's files, the worker and the progress sink."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

from ...configs.errors import Stale
from ...configs.recipe import Recipe
from ...data.scan import distrust, sources_of
from ...models.defaults import with_defaults
from ...models.sources import find_model
from ...store.journal import Journal
from ...store.promotions import Promotions, Version, history_name
from ...store.results import Store, new_generation
from ...store.upkeep import wait_for_upkeep
from ..workers.process import WorkerProcess
from ..workers.shards import ShardRunner, encode_in_turn
from .outcomes import Observer
from .preflight import check_locations

Value = TypeVar("Value")


class Session:
    """It holds no stage's output: that travels in references. The constructor checks the recipe."""

    def __init__(self, recipe: Recipe, observer: Observer | None = None, *, planning: bool = False) -> None:
        self.model = find_model(recipe.model)
        """The base model's description. Its weights may still be on the hub."""
        self.recipe = with_defaults(recipe, self.model)
        check_locations(self.recipe)
        self.store = Store(recipe.store)
        self.store.check_place()
        for source in sources_of(self.recipe, recipe.prior.path if recipe.prior else None):
            source.check()
        self.history = history_name(self.store, recipe)
        """The name that its runs and published versions are filed under."""
        self.journal = Journal(self.store, self.history)
        self.observer = observer or Observer()
        self.notes: list[str] = []
        self.planning = planning
        self.worker = WorkerProcess()
        self.encode_shards: ShardRunner = encode_in_turn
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

    def note(self, stage: str, message: str, *, loud: bool = False) -> None:
        if (line := f"{stage}: {message}") not in self.notes:
            self.notes.append(line)
            (self.observer.alert if loud else self.observer.note)(stage, message)

    @contextlib.contextmanager
    def running(self, *, will_train: bool) -> Iterator[None]:
        """Within this, stages may write to the store and use the worker."""
        self.will_train = will_train
        self.store.create()
        with self.journal.recording(), contextlib.closing(self.worker):
            wait_for_upkeep(
                self.store, lambda: self.note("scan", "`forget` or `gc` is at work; waiting for it.")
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
