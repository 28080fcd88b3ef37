"""Finding and pruning the checkpoints that a recipe can resume from. Needs no torch."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

from ..configs.recipe import Recipe
from ..data.dataset import BucketedDataset
from ..store.keys import key_of
from ..store.results import Draft, Result, Store
from ..store.run_records import Course
from .schedule import phases

WEIGHTS = "weights.safetensors"
FINAL, PERIODIC, BEST, STOP = "final", "periodic", "best", "stop"
INT8_MARK = "int8 outliers"
"""On what was trained with today's int8 from its first step on."""


def shard_file(name: str, rank: int, ranks: int) -> str:
    return name.replace(".", f"-{rank:05d}-of-{ranks:05d}.")


def shards_of(checkpoint: Result, name: str) -> list[str]:
    """The files that hold those tensors, in the order of the ranks that wrote them."""
    start = f"{name.partition('.')[0]}-"
    return sorted(file for file in checkpoint.files if file.startswith(start)) or [name]


def weights_digest(checkpoint: Result) -> str:
    """What identifies its weights in keys and in lineage."""
    digests = [checkpoint.files[file] for file in shards_of(checkpoint, WEIGHTS)]
    return key_of(digests) if len(digests) > 1 else digests[0]


def usual_save_every(steps: int) -> int:
    return min(1000, max(20, -(-steps // 5)))


class CheckpointManager:
    """The checkpoints under `kind`, which is keyed on everything but the lengths of a run's phases.

    Each checkpoint is keyed on the phases up to its own step. So a longer run, or one with more cycles,
    resumes from a shorter one exactly where the two would have done the same.
    """

    def __init__(
        self, store: Store, kind: str, recipe: Recipe, dataset: BucketedDataset, min_generation: str = ""
    ) -> None:
        self.store, self.kind, self._recipe, self._min_generation = store, kind, recipe, min_generation
        self.phases = phases(recipe, dataset.steps)
        self.total = self.phases[-1].end
        self.first = recipe.train.resume_from or 0
        epochs = recipe.train.save_every_epochs
        usual = usual_save_every(self.total)
        self.save_every = dataset.steps_in(epochs) if epochs else recipe.train.save_every or usual
        self._has_own_schedule = bool(epochs or recipe.train.save_every)
        self._holds_out = bool(dataset.held_out.any())
        self.after_save: Callable[[Result], None] = lambda _: None

    def key(self, step: int) -> str:
        falls = self._recipe.train.schedule != "constant"
        history = [
            (phase.start, phase.length if falls else None, sorted(phase.param_groups), phase.regularised)
            for phase in self.phases
            if phase.start < step
        ]
        return f"{step:010d}-{key_of(history)[:16]}"

    @property
    def course(self) -> Course:
        endings = {self.key(phase.start + 1).partition("-")[2] for phase in self.phases}
        return Course(endings=sorted(endings), oldest=self._min_generation)

    def is_scheduled(self, step: int) -> bool:
        """Whether every run checks the loss at this step, and not only one that ends or pauses there."""
        return step % self.save_every == 0 or step % (self._recipe.check.every or self.save_every) == 0

    def is_checked(self, step: int) -> bool:
        return step == self.total or self.is_scheduled(step)

    def reason_to_save(
        self, step: int, *, is_best: bool, pauses: bool, ends_early: bool = False
    ) -> str | None:
        if ends_early or step == self.total:
            return FINAL
        return PERIODIC if step % self.save_every == 0 else BEST if is_best else STOP if pauses else None

    def save(
        self, step: int, reason: str, is_best: bool, fill: Callable[[Draft], None], pinned: Collection[str]
    ) -> None:
        """Publish the files that `fill` adds to a draft, and then prune."""
        with self.store.draft() as draft:
            fill(draft)
            draft.info = self._info(step, reason, is_best)
            checkpoint = self.store.publish(self.kind, self.key(step), {}, draft)
        self.after_save(checkpoint)
        self._prune(pinned)

    def unmarked_end(self) -> dict[str, Any] | None:
        """The info of a finished run's last checkpoint, if a longer run has only saved that in passing."""
        last = self.checkpoints()[-1].info
        return None if last["role"] == FINAL else last

    def _info(self, step: int, reason: str, is_best: bool) -> dict[str, Any]:
        """What a new checkpoint's manifest says of it."""
        found = self.checkpoints()
        earlier = [c.info["step"] for c in found if c.info["step"] < step and self._is_best(c)]
        fields = {
            "step": step,
            "role": reason,
            "milestone": is_best,
            "best before": max(earlier, default=None),
        }
        if self._recipe.train.quantize == "int8" and all(INT8_MARK in c.info for c in found):
            fields[INT8_MARK] = True
        return {**fields, "scheduled": self.is_scheduled(step), "checks": self._checks}

    @property
    def _checks(self) -> str:
        """The key of the settings that decide which checkpoint is the best, and when training ends early."""
        recipe = self._recipe
        saving = recipe.train.save_every, recipe.train.save_every_epochs
        return key_of([saving, recipe.check.keyed("gate"), recipe.validation.keyed("share")])

    def _was_checked_alike(self, info: dict[str, Any]) -> bool:
        return info.get("checks", self._checks) == self._checks

    @staticmethod
    def _is_best(checkpoint: Result) -> bool:
        return checkpoint.info["milestone"] and checkpoint.info.get("scheduled", True)

    def on_course(self) -> list[Result]:
        """The checkpoints with the weights that this run would have at their steps, even past its end."""
        stored = self.store.results(self.kind)
        return [
            r for r in stored if r.generation >= self._min_generation and r.key == self.key(r.info["step"])
        ]

    def checkpoints(self) -> list[Result]:
        """The checkpoints to resume from, in the order of their steps.

        Once a run has finished, other settings give what they would in an empty store, so training goes back
        to before the first checkpoint that it would keep and that is missing. An unfinished run just
        resumes, and so does a longer one whose `save_every` is the default, which follows the length.
        """
        found, check = self.on_course(), self._recipe.check
        ends = {checkpoint.info["step"] for checkpoint in found if checkpoint.info["role"] == FINAL}
        found = [checkpoint for checkpoint in found if checkpoint.info["step"] <= self.total]
        has_other_best = self._holds_out and not all(self._was_checked_alike(c.info) for c in found)
        if not (ends if self._has_own_schedule or has_other_best else self.total in ends):
            return found
        if self._holds_out or check.patience or check.on_no_gain == "stop":
            found = [c for c in found if self._was_checked_alike(c.info)]
        steps = {checkpoint.info["step"] for checkpoint in found}
        limit = next((step for step in self._regular_steps() if step not in steps), self.total)
        found = [checkpoint for checkpoint in found if checkpoint.info["step"] <= limit]
        # The one to resume from needs the best one before it, unless it is the best itself.
        while found and not (self._is_best(found[-1]) or found[-1].info.get("best before") in (None, *steps)):
            found.pop()
        return found

    def _regular_steps(self) -> list[int]:
        steps = range(
            self.first - self.first % self.save_every + self.save_every, self.total, self.save_every
        )
        return [*steps[-self._recipe.train.keep_checkpoints :], self.total][
            -self._recipe.train.keep_checkpoints :
        ]

    def done(self) -> int:
        """The step that training would resume from."""
        return max((checkpoint.info["step"] for checkpoint in self.checkpoints()), default=self.first)

    def possible_steps(self, done: int) -> Collection[int]:
        """The steps whose checkpoints may be kept in the end, as far as is known before training."""
        is_open = self._holds_out or self._recipe.check.patience or done > self.first
        return range(1, self.total + 1) if is_open else self._regular_steps()

    def kept(self) -> list[Result]:
        """The latest few on the schedule, the last, and the one with the lowest held-out loss."""

        def is_regular(info: dict[str, Any]) -> bool:
            if self._has_own_schedule or not self._was_checked_alike(info):
                return info["step"] % self.save_every == 0
            return info["role"] in (PERIODIC, FINAL) and info.get("scheduled", True)

        *earlier, last = self.checkpoints()
        best = [] if last.info["milestone"] else list(filter(self._is_best, earlier))[-1:]
        latest = [*(c for c in earlier if is_regular(c.info)), last][-self._recipe.train.keep_checkpoints :]
        return [checkpoint for checkpoint in best if checkpoint not in latest] + latest

    def _prune(self, pinned: Collection[str]) -> None:
        """Discard what is not kept, but for the `pinned` manifests, which results and versions point at."""
        *earlier, _ = found = self.checkpoints()
        # A longer run needs the best one before an unscheduled end, and the last few before a pause.
        regular = [c for c in found if c.info["step"] % self.save_every == 0][
            -self._recipe.train.keep_checkpoints :
        ]
        kept = [*self.kept(), *regular, *list(filter(self._is_best, found))[-1:]]
        for checkpoint in earlier:
            if (
                checkpoint not in kept
                and checkpoint.manifest not in pinned
                and checkpoint.info["role"] != FINAL
            ):
                self.store.discard(checkpoint)
