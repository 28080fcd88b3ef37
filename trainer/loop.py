"""The training loop, for every family and method."""

from __future__ import annotations

import contextlib
import functools
import time
from collections import Counter
from collections.abc import Callable

import torch

from ..configs.errors import SafelightError, Stopped
from ..store.background import AsyncWriter
from ..store.events import Step
from ..store.failures import message_of
from ..store.results import Result
from . import checkpoints
from .checkpoint_manager import FINAL, STOP, CheckpointManager
from .checkpoint_shards import ShardWriter
from .context import WorkerContext
from .device import Runtime, device_of
from .distributed import ProcessGroup
from .export.exporter import write_snapshot
from .families import family_of
from .loading.cache_check import check_caches
from .loading.collator import Collator
from .loading.prefetch import prefetch
from .loading.step_loader import StepLoader
from .protocol.messages import Saved
from .protocol.requests import TrainRequest, TrainResult
from .sampling.previews import Previews
from .schedule import Phase, rate_factor
from .slowdown import SlowdownWatch
from .step import TrainStep, Update
from .timeline import timed
from .trackers import MetricsLog, metrics_log
from .validation.early_stopping import EarlyStopping
from .validation.loss import ValidationLoss
from .validation.statistics import score_name

_REMOTE_READERS = 8


class Trainer:
    """Trains from the latest usable checkpoint onward."""

    def __init__(self, context: WorkerContext, request: TrainRequest) -> None:
        self._trajectory, self._pinned = request.checkpoints, request.pinned
        self._context, self._recipe = context, context.recipe
        # First, as the other ranks wait here until the first has their GPUs, and only then see what is free.
        self._ranks = ranks = ProcessGroup(device_of(context.recipe))
        context.saves_on_stop = ranks.count > 1  # or the others would wait for this one
        self.runtime = Runtime.of(context.recipe, context.model)
        family = family_of(context.model, context.recipe, self.runtime.device)
        self.collator = Collator(context, family)
        self._previews = Previews(context, request.previews) if request.previews and ranks.is_main else None
        self._has_previews = bool(self._recipe.train.sample_every and not self._recipe.pauses_for_previews)
        self.compared = check_caches(context, self.collator) if ranks.is_main else {}
        self.train_step = TrainStep(context, family, self.runtime)
        self._step_loader = StepLoader(
            context, self.collator, self.runtime, slice(ranks.index, None, ranks.count)
        )
        min_generation = ranks.broadcast(context.job.min_generation)
        self.manager = CheckpointManager(
            context.store, self._trajectory, self._recipe, context.dataset, min_generation
        )
        self._snapshots, self.manager.after_save = request.snapshots, self._announce
        validation_loss = ValidationLoss(context, Collator(context, family), self.train_step.model)
        self._shards = (
            ShardWriter(self.manager, ranks, self.runtime.device) if self.train_step.share else None
        )
        # Where the weights are sharded, it takes all the ranks to check or to save them.
        self._checks_and_saves = bool(ranks.is_main or self._shards)
        self._early_stopping = (
            EarlyStopping(context, validation_loss, self.manager.total) if self._checks_and_saves else None
        )
        self.step, self._metrics = checkpoints.resume(
            self.manager, self.train_step, ranks, request, context.note
        )
        reason = self._early_stopping.reason_to_end(self._metrics) if self._early_stopping else None
        self.ended_because = ranks.broadcast(reason)
        self.pace: Counter[str] = Counter()
        """Images trained on, seconds in steps, and seconds of those spent waiting for data."""
        self.collator.reads.clear()
        self._saving = AsyncWriter()
        self._is_asked_to_stop = self.lends_gpu = False
        self._holds_out = bool(context.dataset.held_out.any())
        self._saved_step, self._slowdown = self.step, SlowdownWatch()

    @timed("steps")
    def run(self, last: int, log: MetricsLog) -> None:
        self._context.progress(self.step, self.manager.total)
        self._context.saves_on_stop = True
        self._try_later_phases()
        try:
            for phase in self.manager.phases:
                steps = range(max(self.step, phase.start) + 1, min(phase.end, last) + 1)
                if steps and not (self.ended_because or self.lends_gpu):
                    self._run_phase(phase, steps, last, log)
        finally:
            self._saving.finish()
        if self.ended_because or self.step == self.manager.total:
            self._mark_final()

    def _mark_final(self) -> None:
        if end := self._ranks.broadcast(self.manager.unmarked_end() if self._ranks.is_main else None):
            self._save(FINAL, end["milestone"])
            self._saving.finish()

    def _try_later_phases(self) -> None:
        """One that trains more weights than the next step does must not be the first to run out of memory."""
        groups = [phase.param_groups for phase in self.manager.phases if phase.end > self.step]
        if self.runtime.memory and any(later - groups[0] for later in groups):
            reads = self.collator.reads.copy()
            steps = range(self.step + 1, self.manager.total + 1)
            self.train_step.try_every_phase(self._step_loader.shapes(steps))
            self.collator.reads = reads

    def _while_tuning(self, what: str) -> None:
        self._context.progress(self.step, self.manager.total, f"tuning: {what}")
        self._context.end_if_stopped()

    def _stopped(self) -> Stopped:
        if not self.step:
            return Stopped("Stopped before the first step. The same command starts it again.")
        return Stopped(
            f"Stopped at step {self.step} of {self.manager.total}, and saved. The same command resumes."
        )

    def _save(self, reason: str, is_best: bool) -> None:
        if not self._checks_and_saves:
            return
        self._saving.finish()  # first, or two copies of the state would be in memory
        step = self.step
        fill = checkpoints.copy_state(self.train_step, step, self._metrics, self._shards)

        def write() -> None:
            if self._ranks.is_main:
                self.manager.save(step, reason, is_best, fill, self._pinned)
            else:
                with self._context.store.draft() as unpublished:
                    fill(unpublished)

        self._saving.start(write)
        self._saved_step = self.step
        if self._snapshots and self._recipe.method.trains_base:
            self._saving.finish()  # its snapshot builds a model, which patches torch for every thread

    def _announce(self, checkpoint: Result) -> None:
        folder = None
        try:
            folder = self._snapshots and write_snapshot(self._context, checkpoint, self._snapshots)
        except Exception as error:  # the checkpoint is safe, and training matters more
            self._context.note(f"Step {checkpoint.info['step']:,} gets no snapshot. {message_of(error)}")
        self._context.send(Saved(checkpoint.info["step"], checkpoint, folder or None))

    def _check_ranks_agree(self) -> None:
        """Before a save, so that no checkpoint outlasts a failed check. Every rank raises, the first too."""
        if self._ranks.count > 1 and not self._shards:
            weights = self.train_step.weights.values()
            own = torch.stack([weight.detach().view(torch.int32).sum() for weight in weights]).tolist()
            if self._ranks.any(self._ranks.broadcast(own) != own):
                raise SafelightError(
                    f"The training processes have different weights at step {self.step}, so it was not "
                    "saved. Check that all have the same model and versions."
                )

    def _run_phase(self, phase: Phase, steps: range, last: int, log: MetricsLog) -> None:
        step_loader, total = self._step_loader, self.manager.total
        # Later cycles keep this phase's executor, so they too repay what it costs to set up.
        left = sum(
            p.end - max(p.start, self.step)
            for p in self.manager.phases
            if p.end > self.step and p.param_groups == phase.param_groups
        )
        reads = self.collator.reads.copy()
        shapes = functools.partial(step_loader.shapes, steps)
        try:
            self.train_step.set_phase(phase, shapes, left * step_loader.passes, self._while_tuning)
        except Stopped:
            if self._saved_step < self.step:
                self._save(STOP, False)
            raise self._stopped() from None
        self.collator.reads = reads  # what its checks read is not trained on
        threads = 1 if self._context.store.folder.is_local else _REMOTE_READERS
        if self.collator.runs_models:  # which must not happen on another thread while a graph is captured
            threads = 0
        running: Callable[[], Update] | None = None
        with contextlib.closing(
            prefetch(functools.partial(step_loader.micro_batches, phase), steps, threads)
        ) as coming:
            for step in steps:
                began = time.perf_counter()
                micro_batches = next(coming)
                waited = time.perf_counter() - began
                factor = rate_factor(self._recipe.train, step - 1 - phase.start, phase.length)
                # Each update is read once the next is queued, so the device always has work.
                previous, running = running, self.train_step.update(step, micro_batches, factor)
                if previous:
                    self._record(previous)
                    self._report_step(log)
                self.step = step
                self._context.progress(step, total)
                self.lends_gpu = self._ranks.count == 1 and self._context.loaded.gpu.is_asked_to_lend
                pauses = (
                    step == steps[-1]
                    or self.manager.is_checked(step)
                    or self._is_previewed()
                    or self._is_stopping
                    or self.lends_gpu
                )
                if pauses:
                    self._record(running)
                    running = None
                images = sum(micro_batch.images for micro_batch in micro_batches) * self._ranks.count
                seconds = time.perf_counter() - began
                self.pace.update({"images": images, "seconds": seconds, "waiting": waited})
                latents = sum(micro_batch.batch["latents"].numel() for micro_batch in micro_batches)
                if self.runtime.memory and (warning := self._slowdown.warning(seconds - waited, latents)):
                    self._context.alert(warning)
                if pauses:
                    self._check_and_save(step if self.lends_gpu else last, log)
                if self.ended_because:
                    return
                if self._previews and self._is_previewed():
                    self._context.progress(step, total, "previews")
                    if (grid := self._previews.generate(step, self.train_step)) is not None:
                        log.add_image(grid, step)
                if self.lends_gpu:
                    return

    def _is_previewed(self) -> bool:
        """Every rank pauses there, so that all read their updates at the same steps."""
        every = self._recipe.train.sample_every or 1
        return self._has_previews and self.step % every == 0 and self.step < self.manager.total

    def keep_model(self) -> None:
        """Leave it loaded for evaluation, with the losses that are known of its checkpoints."""
        model = self.train_step.model
        known = self._early_stopping.losses if self._early_stopping else {}
        for step, losses in known.items():
            if not (step and self._recipe.method.ema):  # a checkpoint has the average, and the check does not
                model.losses[(self._trajectory, step) if step else None] = losses
        model.keep(self._context)

    def _record(self, update: Callable[[], Update]) -> None:
        metrics, self._is_asked_to_stop = update()
        self._metrics.append(metrics)

    def _report_step(self, log: MetricsLog) -> None:
        row = self._metrics[-1]
        values = {score_name(name, self._holds_out): v for name, v in row.items() if isinstance(v, float)}
        event = Step(row["step"], self.manager.total, values.pop("loss"), values)
        self._context.send(event)
        log.add(event)

    @property
    def _is_stopping(self) -> bool:
        # Several ranks have to stop at one step, so they go by what an update gathered.
        return self._is_asked_to_stop if self._ranks.count > 1 else self._context.stop.is_set()

    def _check_and_save(self, last: int, log: MetricsLog) -> None:
        step, total = self.step, self.manager.total
        is_best = False
        if self.manager.is_checked(step):
            if self._early_stopping:
                is_best = self._early_stopping.check(self._metrics)
                self.ended_because = (
                    self._early_stopping.reason_to_end(self._metrics) if step < total else None
                )
            is_best, self.ended_because = self._ranks.broadcast((is_best, self.ended_because))
        stopping, ends = self._is_stopping, bool(self.ended_because)
        reason = self.manager.reason_to_save(
            step, is_best=is_best, pauses=stopping or step == last, ends_early=ends
        )
        if stopping or step == last or self.manager.is_checked(step):
            self._check_ranks_agree()
        self._report_step(log)
        if reason:
            self._save(reason, is_best)
        if stopping:
            raise self._stopped()


def train(context: WorkerContext, request: TrainRequest) -> TrainResult:
    trainer = Trainer(context, request)
    first, total, runtime = trainer.step, trainer.manager.total, trainer.runtime
    with metrics_log(context, request, first, ProcessGroup(runtime.device).is_main) as log:
        trainer.run(request.pause or total, log)
    if context.recipe.cluster.sharding == "none":
        trainer.keep_model()
    return TrainResult(
        steps=trainer.step,
        resumed_at=first,
        ended_because=trainer.ended_because if trainer.step < total else None,
        pace=dict(trainer.pace),
        peak_memory=runtime.peak_memory,
        ways=trainer.train_step.executor.optimizations if first < trainer.step else [],
        device=runtime.device.type,
        reads=dict(trainer.collator.reads),
        compared=trainer.compared,
    )
