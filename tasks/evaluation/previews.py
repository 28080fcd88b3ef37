"""Putting samples where people look for them: the samples folder, and the trackers."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from pathlib import Path

from ...data.images import png_bytes
from ...store.keys import key_of
from ...store.results import Result
from ...store.sample_files import SampleFiles
from ...trainer.worker.requests import TrackSamples
from ..engine.context import StageContext
from ..engine.inputs import checkpoint_entry
from .samples import SampleSet, label_of, step_of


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


def show_previews(context: StageContext, checkpoint: Result, training: str) -> None:
    """Generate a checkpoint's samples while the training with that key pauses."""
    step, sample_set = checkpoint.info["step"], SampleSet(context, [checkpoint_entry(checkpoint)])
    if not sample_set.rows:
        return
    with context.store.draft() as draft:
        sample_set.generate(draft)
    files = sample_files(context, sample_set, training)
    files.add(
        (file_name(label, number, sample.seed), png_bytes(sample_set.pixels(label, sample)))
        for label in sample_set.manifests
        for number, row in enumerate(sample_set.rows)
        for sample in row.samples
    )
    location = context.session.journal.attach(f".{label_of(step)}.png", sample_set.grid(label_of(step)))
    context.note(f"Samples appear in {files.location}")
    context.note(f"Samples at step {step:,}: {location}")
    track(context, checkpoint.kind, sample_set, {})
