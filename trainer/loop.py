"""The training loop, for every family and method."""

from __future__ import annotations

import contextlib
import functools
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..configs.errors import SafelightError, Stopped
from . import checkpoints
from .ahead import ahead
from .batches import Loader, View
from .board import board
from .cache_check import check_caches
from .families import family_of
from .families.base import Batch
from .job import Workspace
from .learner import Learner, Lesson
from .monitor import Monitor
from .probe import Probe
from .ranks import Ranks
from .runtime import Runtime
from .timeline import Phase, rate_factor
from .trajectory import FINAL, PERIODIC, STOP, Trajectory

_STEPS_SEARCHED_FOR_SHAPES = 2000
_REMOTE_READERS = 8


class Syllabus:
    """What each step is shown. Steps count from 1."""

    def __init__(self, workspace: Workspace, loader: Loader, share: slice = slice(None)) -> None:
        """`share` is this rank's part of each batch."""
        self._share = share
        self._loader, self._accumulation = loader, workspace.recipe.train.accumulation
        corpus, prior = workspace.corpus, workspace.recipe.prior
        self._streams = [(corpus.order, 1.0, False)]
        if prior and corpus.class_order:
            self._streams.append((corpus.class_order, prior.weight, True))

    def _views(self, step: int) -> Iterator[tuple[list[View], float, bool]]:
        for index in range((step - 1) * self._accumulation, step * self._accumulation):
            for order, weight, is_class in self._streams:
                if (visits := order[index])[self._share]:  # a short batch leaves some ranks nothing
                    # By the fullest batch, so that an image in a short one counts no more than the others.
                    yield self._loader.views(visits), weight / (order.size * self._accumulation), is_class

    def lessons(self, phase: Phase, step: int) -> list[Lesson]:
        return [
            Lesson(
                self._loader.batch(views, regularised=phase.regularised, share=self._share), weight, is_class
            )
            for views, weight, is_class in self._views(step)
        ]

    def shapes(self, steps: range) -> Iterator[Batch]:
        """One batch of each shape in the coming steps."""
        every = (views for step in steps[:_STEPS_SEARCHED_FOR_SHAPES] for views, *_ in self._views(step))
        distinct = {self._loader.shape_of(views): views for views in every}
        return (self._loader.batch(views, share=self._share) for views in distinct.values())


class Training:
    """From the latest checkpoint of a trajectory onward."""

    def __init__(self, workspace: Workspace, kind: str, start: str | None) -> None:
        self._workspace, self._recipe = workspace, workspace.recipe
        self.runtime = Runtime.of(workspace.recipe)
        self._ranks = ranks = Ranks(self.runtime.device)
        family = family_of(workspace.model, workspace.recipe, self.runtime.device)
        self.loader = Loader(workspace, family)
        self.compared = check_caches(workspace, self.loader) if ranks.is_main else {}
        self.learner = Learner(workspace, family, self.runtime)
        self._syllabus = Syllabus(workspace, self.loader, slice(ranks.index, None, ranks.count))
        self.trajectory = Trajectory(
            workspace.store, kind, self._recipe, workspace.corpus, ranks.agree(workspace.job.since)
        )
        probe = Probe(workspace, Loader(workspace, family), self.learner)
        self._monitor = Monitor(workspace, probe, self.trajectory.total) if ranks.is_main else None
        self.step, self._metrics = checkpoints.resume(self.trajectory, self.learner, start, workspace.note)
        self.ended_because = ranks.agree(
            self._monitor.reason_to_end(self._metrics) if self._monitor else None
        )
        self.pace: Counter[str] = Counter()
        """Images trained on, seconds in steps, and seconds of those spent waiting for data."""
        self.loader.reads.clear()

    def run(self, last: int, log: Callable[[dict[str, Any]], None]) -> None:
        self._workspace.progress(self.step, self.trajectory.total)
        for phase in self.trajectory.phases:
            steps = range(max(self.step, phase.start) + 1, min(phase.end, last) + 1)
            if steps and not self.ended_because:
                self._run_phase(phase, steps, last, log)
        is_over = self.ended_because or self.step == self.trajectory.total
        if self._ranks.agree(own := self._fingerprint()) != own:
            raise SafelightError(
                "The training processes ended with different weights. Check that all have "
                "the same model and versions."
            )
        if (
            is_over
            and self._ranks.is_main
            and (saved := self.trajectory.checkpoints()[-1].info)["role"] != FINAL
        ):
            # A longer run saved it in passing.
            checkpoints.save(
                self.trajectory, self.learner, self.step, self._metrics, FINAL, saved["milestone"]
            )

    def _fingerprint(self) -> list[int]:
        """The sum of each weight's bits."""
        weights = self.learner.weights.values() if self._ranks.count > 1 else ()
        return [int(weight.detach().view(torch.int32).sum()) for weight in weights]

    def _run_phase(
        self, phase: Phase, steps: range, last: int, log: Callable[[dict[str, Any]], None]
    ) -> None:
        self.learner.enter(phase, functools.partial(self._syllabus.shapes, steps))
        # A loader that runs models must not do so on another thread while a graph is captured.
        threads = (
            0 if self.loader.runs_models else 1 if self._workspace.store.folder.is_local else _REMOTE_READERS
        )
        coming = ahead(functools.partial(self._syllabus.lessons, phase), steps, threads)
        with contextlib.closing(coming):
            for step in steps:
                began = time.perf_counter()
                factor = rate_factor(self._recipe.train, step - 1 - phase.start, phase.length)
                lessons = next(coming)
                waited = time.perf_counter() - began
                self._metrics.append({"step": step, **self.learner.update(step, lessons, factor)})
                self.step, images = (
                    step,
                    sum(len(lesson.batch["latents"]) for lesson in lessons) * self._ranks.count,
                )
                self.pace.update(
                    {"images": images, "seconds": time.perf_counter() - began, "waiting": waited}
                )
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
            if self._monitor:
                milestone = self._monitor.check(self._metrics)
                self.ended_because = self._monitor.reason_to_end(self._metrics) if step < total else None
            self.ended_because = self._ranks.agree(self.ended_because)
        role = FINAL if step == total or self.ended_because else PERIODIC if due or milestone else None
        # Several ranks have to stop at one step, so they go by what the last update gathered.
        stopping = self.learner.is_asked_to_stop if self._ranks.count > 1 else self._workspace.stop.is_set()
        if self._ranks.is_main and (stopping or role):
            checkpoints.save(self.trajectory, self.learner, step, self._metrics, role or STOP, milestone)
        if stopping:
            raise Stopped(f"Stopped at step {step} of {total}, and saved. The same command goes on.")


def train(
    workspace: Workspace, kind: str, pause: int | None = None, start: str | None = None
) -> dict[str, Any]:
    """Train to the recipe's last step, or to `pause`, with checkpoints of that `kind`."""
    training = Training(workspace, kind, start)
    first = training.step
    with board(workspace.recipe, kind, first, Ranks(training.runtime.device).is_main) as log:
        training.run(pause or training.trajectory.total, log)
    return {
        "steps": training.step,
        "resumed_at": first,
        "ended_because": training.ended_because if training.step < training.trajectory.total else None,
        "pace": dict(training.pace),
        "peak_memory": training.runtime.peak_memory,
        "executor": training.learner.executor.name if first < training.step else None,
        "device": training.runtime.device.type,
        "reads": dict(training.loader.reads),
        "compared": training.compared,
    }
