"""Seeing a training through in the worker: its pauses, and the previews and snapshots that it makes."""

from __future__ import annotations

import contextlib
import dataclasses
from collections import Counter
from pathlib import Path
from typing import Any

from ..store.events import Checkpoint
from ..store.failures import message_of
from ..trainer.checkpoint_manager import CheckpointManager
from ..trainer.protocol.messages import Message, Previewed, Saved
from ..trainer.protocol.requests import TrainRequest, TrainResult, WriteSnapshot
from .checkpoint_files import CheckpointFiles, Snapshots
from .engine.context import StageContext
from .evaluation.previews import PreviewFiles
from .workers.process import WorkerProcess


class Training:
    def __init__(self, context: StageContext, manager: CheckpointManager, key: str) -> None:
        self._context, self._manager = context, manager
        self._previews = PreviewFiles(context, key, manager.kind)
        self._snapshots: Snapshots | None = None
        self._is_elsewhere = context.recipe.cluster.launcher == "ray"
        self._writer = WorkerProcess()
        """It writes the snapshots of ranks that cannot reach this machine's disk. A stop leaves it be."""

    def run(self, request: TrainRequest, files: CheckpointFiles) -> TrainResult:
        context, journal = self._context, self._context.session.journal
        record, manager = journal.record, self._manager
        record.step, record.steps, record.course = manager.done(), manager.total, manager.course
        journal.write()
        self._previews.encode_prompts()
        with context.store.scratch() as scratch, contextlib.closing(self._writer):
            if context.recipe.export.snapshots:
                self._snapshots = Snapshots(context, files, manager, scratch)
                request.snapshots = None if self._is_elsewhere else self._snapshots.plan
            parts = self._parts(request)
        reads = dict(sum((Counter(part.reads) for part in parts), Counter[str]()))
        pace: Any = {name: sum(part.pace.get(name, 0) for part in parts) for p in parts for name in p.pace}
        return parts[-1]._replace(resumed_at=parts[0].resumed_at, reads=reads, pace=pace)

    def _parts(self, request: TrainRequest) -> list[TrainResult]:
        """Training pauses to lend the GPU, and for previews by another denoiser, as two would not fit."""
        manager, every = self._manager, self._context.recipe.train.sample_every
        if not self._context.recipe.pauses_for_previews:
            request.previews, every = self._previews.plan(), None
        parts, done = [], manager.done()
        while True:
            pause = done - done % every + every if every else manager.total
            until = dataclasses.replace(request, pause=pause if pause < manager.total else None)
            parts.append(self._context.call(until, self._hear))
            if (done := parts[-1].steps) == manager.total or parts[-1].ended_because:
                return parts
            if done == pause:
                self._previews.generate(manager.checkpoints()[-1])

    def _hear(self, message: Message) -> None:
        if not isinstance(message, Previewed | Saved):
            self._context.hear(message)
            return
        try:
            if isinstance(message, Previewed):
                self._previews.show_cached(message.step, message.weights)
            else:
                self._announce(message)
        except Exception as error:  # training is going on meanwhile, and matters more
            what = "previews" if isinstance(message, Previewed) else "snapshot"
            self._context.note(
                f"The {what} of step {message.step:,} could not be written. {message_of(error)}"
            )

    def _announce(self, saved: Saved) -> None:
        snapshot = None
        try:
            folder = saved.snapshot
            if self._snapshots and self._is_elsewhere:
                request = WriteSnapshot(saved.checkpoint.manifest, self._snapshots.plan)
                folder = self._writer.call(request, self._context.job(), self._context.hear)
            if self._snapshots and folder:
                snapshot = self._snapshots.deliver(saved.checkpoint, Path(folder))
        finally:
            self._context.emit(Checkpoint(saved.step, snapshot))
