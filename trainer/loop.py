"""The training loop, for every family and method."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

from ..configs.errors import Stopped
from ..data.order import Visit
from . import checkpoints
from .ahead import ahead
from .batches import Loader
from .board import board
from .cache_check import check_caches
from .families import family_of
from .families.base import Batch
from .job import Workspace
from .learner import Learner, Lesson
from .monitor import Monitor
from .probe import Probe
from .runtime import Runtime
from .timeline import Phase, rate_factor
from .trajectory import FINAL, PERIODIC, STOP, Trajectory

_STEPS_SEARCHED_FOR_SHAPES = 2000


class Syllabus:
    """What each step is shown. Steps count from 1."""

    def __init__(self, workspace: Workspace, loader: Loader) -> None:
        self._loader, self._accumulation = loader, workspace.recipe.train.accumulation
        corpus, prior = workspace.corpus, workspace.recipe.prior
        self._streams = [(corpus.order, 1.0, False)]
        if prior and corpus.class_order:
            self._streams.append((corpus.class_order, prior.weight, True))

    def _visits(self, step: int) -> Iterator[tuple[list[Visit], float, bool]]:
        for index in range((step - 1) * self._accumulation, step * self._accumulation):
            for order, weight, is_class in self._streams:
                yield order[index], weight / (order.size * self._accumulation), is_class

    def lessons(self, phase: Phase, step: int) -> list[Lesson]:
        return [
            Lesson(
                self._loader.batch(self._loader.views(visits), regularised=phase.regularised),
                weight,
                is_class,
            )
            for visits, weight, is_class in self._visits(step)
        ]

    def shapes(self, steps: range) -> Iterator[Batch]:
        """One batch of each shape in the coming steps."""
        every = (
            self._loader.views(visits)
            for step in steps[:_STEPS_SEARCHED_FOR_SHAPES]
            for visits, *_ in self._visits(step)
        )
        return map(self._loader.batch, {self._loader.shape_of(views): views for views in every}.values())


class Training:
    """From the latest checkpoint of a trajectory onward."""

    def __init__(self, workspace: Workspace, kind: str) -> None:
        self._workspace, self._recipe = workspace, workspace.recipe
        self.runtime = Runtime.of(workspace.recipe)
        family = family_of(workspace.model, workspace.recipe, self.runtime.device)
        self.loader = Loader(workspace, family)
        self.compared = check_caches(workspace, self.loader)
        self.learner = Learner(workspace, family, self.runtime)
        self._syllabus = Syllabus(workspace, self.loader)
        self.trajectory = Trajectory(
            workspace.store, kind, self._recipe, workspace.corpus.steps, workspace.job.since
        )
        probe = Probe(workspace, Loader(workspace, family), self.learner)
        self._monitor = Monitor(workspace, probe, self.trajectory.total)
        self.step, self._metrics = checkpoints.resume(self.trajectory, self.learner, workspace.note)
        self.ended_because = self._monitor.reason_to_end(self._metrics)
        self.seconds = 0.0
        self.loader.reads.clear()

    def run(self, last: int, log: Callable[[dict[str, Any]], None]) -> None:
        self._workspace.progress(self.step, self.trajectory.total)
        for phase in self.trajectory.phases:
            steps = range(max(self.step, phase.start) + 1, min(phase.end, last) + 1)
            if steps and not self.ended_because:
                self._run_phase(phase, steps, last, log)
        is_over = self.ended_because or self.step == self.trajectory.total
        if is_over and (saved := self.trajectory.checkpoints()[-1].info)["role"] != FINAL:
            # A longer run saved it in passing.
            checkpoints.save(
                self.trajectory, self.learner, self.step, self._metrics, FINAL, saved["milestone"]
            )

    def _run_phase(
        self, phase: Phase, steps: range, last: int, log: Callable[[dict[str, Any]], None]
    ) -> None:
        self.learner.enter(phase, functools.partial(self._syllabus.shapes, steps))
        # A loader that runs models must not do so on another thread while a graph is captured.
        coming = ahead(
            functools.partial(self._syllabus.lessons, phase), steps, 0 if self.loader.runs_models else 1
        )
        with contextlib.closing(coming):
            for step in steps:
                began = time.perf_counter()
                factor = rate_factor(self._recipe.train, step - 1 - phase.start, phase.length)
                self._metrics.append({"step": step, **self.learner.update(step, next(coming), factor)})
                self.step, self.seconds = step, self.seconds + time.perf_counter() - began
                recent = [row["loss"] for row in self._metrics[-20:]]
                self._workspace.progress(step, self.trajectory.total, f"loss {sum(recent) / len(recent):.4f}")
                self._check_and_save(step == last)
                log(self._metrics[-1])
                if self.ended_because:
                    return

    def _check_and_save(self, is_last: bool) -> None:
        step, total, every = self.step, self.trajectory.total, self._recipe.check.every
        due, milestone = is_last or step % self.trajectory.save_every == 0, False
        if due or (every and step % every == 0):
            milestone = self._monitor.check(self._metrics)
            self.ended_because = self._monitor.reason_to_end(self._metrics) if step < total else None
        role = FINAL if step == total or self.ended_because else PERIODIC if due or milestone else None
        if (stopping := self._workspace.stop.is_set()) or role:
            checkpoints.save(self.trajectory, self.learner, step, self._metrics, role or STOP, milestone)
        if stopping:
            raise Stopped(f"Stopped at step {step} of {total}, and saved. The same command goes on.")


def train(workspace: Workspace, kind: str, pause: int | None = None) -> dict[str, Any]:
    """Train to the recipe's last step, or to `pause`, with checkpoints of that `kind`."""
    training = Training(workspace, kind)
    first = training.step
    with board(workspace.recipe, kind, first) as log:
        training.run(pause or training.trajectory.total, log)
    return {
        "steps": training.step,
        "resumed_at": first,
        "ended_because": training.ended_because if training.step < training.trajectory.total else None,
        "seconds_in_steps": training.seconds,
        "executor": training.learner.executor.name if first < training.step else None,
        "device": training.runtime.device.type,
        "reads": dict(training.loader.reads),
        "compared": training.compared,
    }
