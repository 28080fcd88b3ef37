"""The training loop, for every family and method."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Iterator
from typing import Any

from ..data.order import Visit
from . import checkpoints
from .ahead import ahead
from .batches import Loader
from .cache_check import check_caches
from .families import family_of
from .families.base import Batch
from .job import Workspace
from .learner import Learner, Lesson
from .monitor import Monitor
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


def train(workspace: Workspace, kind: str) -> dict[str, Any]:
    """Train to the recipe's last step, from the latest checkpoint of that `kind`."""
    recipe, runtime = workspace.recipe, Runtime.of(workspace.recipe)
    family = family_of(workspace.model, recipe, runtime.device)
    loader = Loader(workspace, family)
    compared = check_caches(workspace, loader)
    learner = Learner(workspace, family, runtime)
    syllabus, monitor = Syllabus(workspace, loader), Monitor(workspace, loader, learner)
    trajectory = Trajectory(workspace.store, kind, recipe, workspace.corpus.steps, workspace.job.since)
    total = trajectory.total
    first, metrics = checkpoints.resume(trajectory, learner, workspace.note)
    loader.reads.clear()
    workspace.progress(first, total)
    seconds = 0.0

    for phase in (phase for phase in trajectory.phases if phase.end > first):
        steps = range(max(first, phase.start) + 1, phase.end + 1)
        learner.enter(phase, functools.partial(syllabus.shapes, steps))
        # A loader that runs models must not do so on another thread while a graph is captured.
        coming = ahead(functools.partial(syllabus.lessons, phase), steps, 0 if loader.runs_models else 1)
        with contextlib.closing(coming):
            for step in steps:
                began = time.perf_counter()
                factor = rate_factor(recipe.train, step - 1 - phase.start, phase.length)
                metrics.append({"step": step, **learner.update(step, next(coming), factor)})
                seconds += time.perf_counter() - began
                recent = [row["loss"] for row in metrics[-20:]]
                workspace.progress(step, total, f"loss {sum(recent) / len(recent):.4f}")
                due = FINAL if step == total else PERIODIC if step % recipe.train.save_every == 0 else None
                if due:
                    metrics[-1].update(monitor.measure())
                if (stopping := workspace.stop.is_set()) or due:
                    checkpoints.save(trajectory, learner, step, metrics, due or STOP)
                if stopping:
                    workspace.end_if_stopped(
                        f"Stopped at step {step} of {total}, and saved. The same command goes on."
                    )

    if trajectory.checkpoints()[-1].info["role"] != FINAL:  # a longer run saved it in passing
        checkpoints.save(trajectory, learner, total, metrics, FINAL)
    return {
        "steps": total,
        "resumed_at": first,
        "seconds_in_steps": seconds,
        "executor": learner.executor.name if first < total else None,
        "device": runtime.device.type,
        "reads": dict(loader.reads),
        "compared": compared,
    }
