"""Putting samples where people look for them: the samples folder, and the trackers."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from pathlib import Path

from ...data.images import png_bytes
from ...store.events import Preview
from ...store.keys import key_of
from ...store.results import Result
from ...store.sample_files import SampleFiles
from ...trainer.protocol.requests import PreviewPlan, TrackSamples
from ...trainer.timeline import timed
from ..engine.context import StageContext
from ..engine.inputs import checkpoint_entry
from .samples import BASE, SampleSet, label_of, step_of, tuned_identity


def record_id(context: StageContext, trajectory: str) -> str:
    """The same for a run that resumes, or is made longer."""
    return key_of([context.session.history, trajectory])[:16]


def sample_files(context: StageContext, sample_set: SampleSet, training: str) -> SampleFiles:
    source = key_of([training, sample_set.namespace, [sample.model_dump() for sample in sample_set.samples]])
    return SampleFiles(context.store, context.session.history, source)


def file_name(label: str, row: int, seed: int) -> str:
    return f"step{step_of(label):06d}-prompt{row}-seed{seed}.png"


def track(
    context: StageContext, trajectory: str, sample_set: SampleSet, scores: Mapping[str, dict[str, float]]
) -> None:
    """Send each checkpoint's samples and any scores to the trackers."""
    if not context.recipe.train.report_to:
        return
    with tempfile.TemporaryDirectory() as scratch:
        grids = {}
        for label in [
            label for label, manifest in sample_set.manifests.items() if manifest and sample_set.rows
        ]:
            grids[step_of(label)] = path = str(Path(scratch, f"step{step_of(label):06d}.png"))
            Path(path).write_bytes(sample_set.grid(label))
        by_step = {step_of(label): found for label, found in scores.items()}
        context.call(TrackSamples(record_id(context, trajectory), grids, by_step))


class PreviewFiles:
    """The train stage's side of `train.sample_every`. `training` is its key."""

    def __init__(self, context: StageContext, training: str, trajectory: str) -> None:
        self._context, self._training, self._trajectory = context, training, trajectory
        self._base = SampleSet(context, [])

    def encode_prompts(self) -> None:
        """Evaluation's too: the text encoders are at hand now, and the denoiser can then stay loaded."""
        self._base.encode_prompts()

    def plan(self) -> PreviewPlan | None:
        base, context = self._base, self._context
        if not (context.recipe.train.sample_every and base.rows):
            return None
        base.cache_guides()
        rows = [row.samples for row in base.rows]
        return PreviewPlan(base.namespace, rows, base.identities[BASE], tuned_identity(context))

    def show_cached(self, step: int, weights: str) -> None:
        """The samples that the worker has made between two steps."""
        (
            sample_set := SampleSet(self._context, [{"step": step, "weights": weights, "manifest": None}])
        ).open()
        self._show(step, sample_set)

    @timed("previews")
    def generate(self, checkpoint: Result) -> None:
        """Make the samples of a checkpoint while training pauses."""
        if (sample_set := SampleSet(self._context, [checkpoint_entry(checkpoint)])).rows:
            with self._context.store.draft() as draft:
                sample_set.generate(draft)
            self._show(checkpoint.info["step"], sample_set)
            track(self._context, self._trajectory, sample_set, {})

    def _show(self, step: int, sample_set: SampleSet) -> None:
        context, files = self._context, sample_files(self._context, sample_set, self._training)
        files.add(
            (file_name(label, number, sample.seed), png_bytes(sample_set.pixels(label, sample)))
            for label in sample_set.manifests
            for number, row in enumerate(sample_set.rows)
            for sample in row.samples
        )
        location = context.session.journal.attach(f".{label_of(step)}.png", sample_set.grid(label_of(step)))
        context.emit(Preview(step, location, files.location))
