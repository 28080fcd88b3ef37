"""Finding and pruning the checkpoints that a recipe can resume from. Needs no torch."""

from __future__ import annotations

from ..configs.recipe import Recipe
from ..data.dataset import BucketedDataset
from ..store.keys import key_of
from ..store.results import Result, Store
from .schedule import phases

WEIGHTS = "weights.safetensors"
FINAL, PERIODIC, STOP = "final", "periodic", "stop"


class CheckpointManager:
    """The checkpoints under `kind`, which is keyed on everything but the lengths of a run's phases.

    Each checkpoint is keyed on the phases up to its own step. So a longer run, or one with more cycles,
    goes on from a shorter one exactly where the two would have done the same.
    """

    def __init__(
        self, store: Store, kind: str, recipe: Recipe, dataset: BucketedDataset, min_generation: str = ""
    ) -> None:
        self.store, self.kind, self._recipe, self._min_generation = store, kind, recipe, min_generation
        self.phases = phases(recipe, dataset.steps)
        self.total = self.phases[-1].end
        epochs = recipe.train.save_every_epochs
        usual = min(1000, max(20, -(-self.total // 5)))
        self.save_every = dataset.steps_in(epochs) if epochs else recipe.train.save_every or usual

    def key(self, step: int) -> str:
        falls = self._recipe.train.schedule != "constant"
        history = [
            (phase.start, phase.length if falls else None, sorted(phase.param_groups), phase.regularised)
            for phase in self.phases
            if phase.start < step
        ]
        return f"{step:010d}-{key_of(history)[:16]}"

    def checkpoints(self) -> list[Result]:
        """The usable checkpoints, in the order of their steps."""
        return [
            result
            for result in self.store.results(self.kind)
            if result.generation >= self._min_generation
            and result.info["step"] <= self.total
            and result.key == self.key(result.info["step"])
        ]

    def kept(self) -> list[Result]:
        """The latest few, and the one with the lowest held-out loss."""
        *earlier, last = self.checkpoints()
        earlier = [checkpoint for checkpoint in earlier if checkpoint.info["role"] != STOP]
        best = [checkpoint for checkpoint in (*earlier, last) if checkpoint.info["milestone"]][-1:]
        latest = [*earlier, last][-self._recipe.train.keep_checkpoints :]
        return [checkpoint for checkpoint in best if checkpoint not in latest] + latest

    def prune(self) -> None:
        """What a finished run kept stays, since its result points there; `gc` takes it in time."""
        kept = self.kept()
        for checkpoint in reversed(self.checkpoints()[:-1]):
            if checkpoint.info["role"] == FINAL:
                break
            if checkpoint not in kept:
                self.store.discard(checkpoint)
