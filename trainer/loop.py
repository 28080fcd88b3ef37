"""The training loop, for every family and method."""

from __future__ import annotations

import contextlib
import functools
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from ..configs.errors import SafelightError, Stopped
from ..store.behind import Behind
from . import checkpoints
from .ahead import ahead
from .batches import Loader
from .board import board
from .cache_check import check_caches
from .families import family_of
from .job import Workspace
from .learner import Learner, Update
from .monitor import Monitor
from .probe import Probe
from .ranks import Ranks
from .runtime import Runtime
from .syllabus import Syllabus
from .timeline import Phase, rate_factor
from .trajectory import FINAL, PERIODIC, STOP, Trajectory

_REMOTE_READERS = 8
Log = Callable[[dict[str, Any]], None]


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
        self._syllabus = Syllabus(workspace, self.loader, self.runtime, slice(ranks.index, None, ranks.count))
        since = ranks.agree(workspace.job.since)
        self.trajectory = Trajectory(workspace.store, kind, self._recipe, workspace.corpus, since)
        probe = Probe(workspace, Loader(workspace, family), self.learner)
        self._monitor = Monitor(workspace, probe, self.trajectory.total) if ranks.is_main else None
        self.step, self._metrics = checkpoints.resume(self.trajectory, self.learner, start, workspace.note)
        reason = self._monitor.reason_to_end(self._metrics) if self._monitor else None
        self.ended_because = ranks.agree(reason)
        self.pace: Counter[str] = Counter()
        """Images trained on, seconds in steps, and seconds of those spent waiting for data."""
        self.loader.reads.clear()
        self._saving = Behind()
        self._is_asked_to_stop = False

    def run(self, last: int, log: Log) -> None:
        self._workspace.progress(self.step, self.trajectory.total)
        try:
            for phase in self.trajectory.phases:
                steps = range(max(self.step, phase.start) + 1, min(phase.end, last) + 1)
                if steps and not self.ended_because:
                    self._run_phase(phase, steps, last, log)
        finally:
            self._saving.finish()
        is_over = self.ended_because or self.step == self.trajectory.total
        if self._ranks.agree(own := self._fingerprint()) != own:
            raise SafelightError(
                "The training processes ended with different weights. "
                "Check that all have the same model and versions."
            )
        if is_over and self._ranks.is_main:
            saved = self.trajectory.checkpoints()[-1].info
            if saved["role"] != FINAL:  # a longer run saved it in passing
                self._snapshot(FINAL, saved["milestone"])()

    def _snapshot(self, role: str, milestone: bool) -> Callable[[], None]:
        return checkpoints.snapshot(self.trajectory, self.learner, self.step, self._metrics, role, milestone)

    def _fingerprint(self) -> list[int]:
        """The sum of each weight's bits."""
        weights = self.learner.weights.values() if self._ranks.count > 1 else ()
        return [int(weight.detach().view(torch.int32).sum()) for weight in weights]

    def _run_phase(self, phase: Phase, steps: range, last: int, log: Log) -> None:
        syllabus, total = self._syllabus, self.trajectory.total
        # Later cycles keep this phase's executor, so they too repay what it costs to set up.
        left = sum(
            p.end - max(p.start, self.step)
            for p in self.trajectory.phases
            if p.end > self.step and p.roles == phase.roles
        )
        reads = self.loader.reads.copy()
        self.learner.enter(phase, functools.partial(syllabus.shapes, steps), left * syllabus.passes)
        self.loader.reads = reads  # what its checks read is not trained on
        threads = 1 if self._workspace.store.folder.is_local else _REMOTE_READERS
        if self.loader.runs_models:  # which must not happen on another thread while a graph is captured
            threads = 0
        running: Callable[[], Update] | None = None
        with contextlib.closing(ahead(functools.partial(syllabus.lessons, phase), steps, threads)) as coming:
            for step in steps:
                began = time.perf_counter()
                lessons = next(coming)
                waited = time.perf_counter() - began
                factor = rate_factor(self._recipe.train, step - 1 - phase.start, phase.length)
                # Each update is read once the next is queued, so the device always has work.
                previous, running = running, self.learner.update(step, lessons, factor)
                if previous:
                    log(self._record(previous))
                self.step = step
                self._workspace.progress(step, total, self._recent_loss())
                pauses = step == steps[-1] or any(self._due(last)) or self._is_stopping
                if pauses:
                    self._record(running)
                    running = None
                images = sum(len(lesson.batch["latents"]) for lesson in lessons) * self._ranks.count
                seconds = time.perf_counter() - began
                self.pace.update({"images": images, "seconds": seconds, "waiting": waited})
                if pauses:
                    self._check_and_save(last, log)
                if self.ended_because:
                    return

    def _recent_loss(self) -> str:
        losses = [row["loss"] for row in self._metrics[-20:]]
        return f"loss {sum(losses) / len(losses):.4f}" if losses else ""

    def _record(self, update: Callable[[], Update]) -> dict[str, Any]:
        metrics, self._is_asked_to_stop = update()
        self._metrics.append(metrics)
        return metrics

    @property
    def _is_stopping(self) -> bool:
        # Several ranks have to stop at one step, so they go by what an update gathered.
        return self._is_asked_to_stop if self._ranks.count > 1 else self._workspace.stop.is_set()

    def _due(self, last: int) -> tuple[bool, bool]:
        """Whether this step is to be saved, and whether it is to be checked."""
        saved = self.step == last or self.step % self.trajectory.save_every == 0
        every = self._recipe.check.every
        return saved, saved or bool(every and self.step % every == 0)

    def _check_and_save(self, last: int, log: Log) -> None:
        step, total = self.step, self.trajectory.total
        saved, checked = self._due(last)
        milestone = False
        if checked:
            if self._monitor:
                milestone = self._monitor.check(self._metrics)
                self.ended_because = self._monitor.reason_to_end(self._metrics) if step < total else None
            self.ended_because = self._ranks.agree(self.ended_because)
        role = FINAL if step == total or self.ended_because else PERIODIC if saved or milestone else None
        stopping = self._is_stopping
        if self._ranks.is_main and (stopping or role):
            self._saving.finish()  # first, or two copies of the state would be in memory
            self._saving.start(self._snapshot(role or STOP, milestone))
        log(self._metrics[-1])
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
        "ways": training.learner.executor.ways if first < training.step else [],
        "device": training.runtime.device.type,
        "reads": dict(training.loader.reads),
        "compared": training.compared,
    }
