"""`doctor`'s trial of a recipe: a few real steps in a scratch store, and from them the run's time."""

from __future__ import annotations

import contextlib
import math
import tempfile
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ..configs.errors import SafelightError
from ..data.buckets import Bucketing
from ..data.images import Geometry
from ..data.items import Item
from ..store.tables import table_bytes
from ..trainer.evidence import measured_examples
from ..trainer.trajectory import Trajectory
from .child import ChildFailed
from .outcomes import StageReport
from .pipeline import memory_advice, run_stage
from .prompts import DEFAULT_PROMPTS
from .run import Run
from .train import TrainStage


class Trial(NamedTuple):
    """What `diagnostics.time_steps` measured."""

    device: str
    batch: list[int]
    """Its images, width and height."""
    seconds: dict[str, float]
    peak_memory: dict[str, int]
    ways: list[str]
    checks: list[list[Any]]
    compared: dict[str, dict[str, float]]


def _sample(run: Run, every_bucket: bool) -> tuple[pa.Table, Bucketing]:
    """One image of each bucket, or of the largest alone, repeated to make that bucket's fullest batch."""
    corpus, rows = run.corpus, np.flatnonzero(run.corpus.trained)
    widths, heights, repeats = (corpus.column(name)[rows] for name in ("width", "height", "repeats"))
    sizes = sorted(set(zip(widths.tolist(), heights.tolist(), strict=True)), key=math.prod, reverse=True)
    items: dict[str, Item] = {}
    views = []
    for width, height in sizes if every_bucket else sizes[:1]:
        inside = (widths == width) & (heights == height)
        examples = corpus.take(rows[inside][:1000].tolist())
        item, geometry = max(examples, key=lambda example: len(example.item.caption))
        fullest = min(run.recipe.train.batch_size, int(repeats[inside].sum()))
        items.setdefault(item.image, item._replace(repeats=fullest))
        views.append({"image": item.image, **dict(zip(Geometry._fields, geometry, strict=True))})
    return (
        pa.Table.from_pylist([item._asdict() for item in items.values()], run.items.schema),
        Bucketing(
            pa.Table.from_pylist(views, run.bucketing.views.schema), run.bucketing.problems.slice(0, 0)
        ),
    )


def _scratch_run(run: Run, store: str, every_bucket: bool) -> Run:
    """The run on one process and a sample of its data, with that sample's caches filled."""
    recipe = run.recipe
    changes = {
        "store": store,
        "prior": None,
        "gates": (),
        "validation": recipe.validation.model_copy(update={"share": 0}),
        "cluster": type(recipe.cluster)(),
    }
    trial = Run(recipe.model_copy(update=changes), run.observer)
    for shared in ("digests", "summary", "child", "outcome", "is_machine_checked"):
        setattr(trial, shared, getattr(run, shared))
    trial.store.create()
    items, bucketing = _sample(run, every_bucket)
    tables = {"scan": {"items": items}, "bucket": bucketing.__dict__}
    for stage, files in tables.items():
        with trial.store.draft() as draft:
            for name, table in files.items():
                (draft.folder / f"{name}.arrow").write_bytes(table_bytes(table))
            trial.results[stage] = trial.store.publish(stage, "trial", {}, draft)
    with trial.journal.recording():
        for stage in ("latents", "text"):
            run_stage(trial, stage)
    return trial


def _trajectory(run: Run) -> Trajectory:
    return Trajectory(run.store, "", run.recipe, run.corpus)


def try_steps(run: Run, *, on_gpu: bool) -> Trial:
    """On a GPU every bucket takes part, as the number of shapes decides what is captured and compiled."""
    phases = _trajectory(run).phases
    phase = max(phases, key=lambda phase: (len(phase.roles), phase.length))
    with tempfile.TemporaryDirectory() as scratch, contextlib.closing(run.child):
        trial = _scratch_run(run, scratch, on_gpu)
        trial.stage = "train"
        run.observer.working("steps")
        try:
            answer = trial.in_child(
                "diagnostics.time_steps",
                roles=sorted(phase.roles),
                regularised=phase.regularised,
                steps=sum(other.length for other in phases if other.roles == phase.roles),
                passes=run.recipe.train.accumulation * (2 if run.recipe.prior else 1),
            )
        except ChildFailed as error:
            if error.out_of_memory:
                raise SafelightError(memory_advice(TrainStage(run))) from error
            raise
    return Trial(**answer)


def expected_seconds(
    run: Run, plan: Mapping[str, StageReport], seconds: Mapping[str, float]
) -> dict[str, float]:
    """For each costly stage, the time of the work that the store lacks, as if all were the largest bucket."""
    recipe, corpus, trajectory = run.recipe, run.corpus, _trajectory(run)

    def left(stage: str, whole: float) -> float:
        """A plan has no count for a stage whose key is still open."""
        report = plan.get(stage)
        return 0 if not report or report.state != "pending" else report.computed if report.key else whole

    def picture(steps: int | None, guidance: float | None) -> float:
        is_single = run.model.family.is_flow and (run.model.takes_guidance or (guidance or 0) <= 1)
        return (steps or 0) * (1 if is_single else 2) * seconds["forward"] + 2 * seconds["image"]

    settings, prior = recipe.evaluate, recipe.prior
    captions = len(run.items["caption"].unique())
    prompts = min(captions, DEFAULT_PROMPTS) if settings.prompts is None else len(settings.prompts)
    prompts += bool(settings.class_prompt or (prompts and prior))
    probe = len(measured_examples(corpus, recipe)[0]) * recipe.validation.repeats * seconds["forward"]
    models = 1 + min(recipe.train.keep_checkpoints, math.ceil(trajectory.total / trajectory.save_every))
    pictures = left("evaluate", models * prompts * len(settings.seeds))
    is_evaluated = plan["evaluate"].state == "pending"
    steps = left("train", trajectory.total)
    checks = 1 + math.ceil(steps / min(trajectory.save_every, recipe.check.every or trajectory.total))
    previews = (
        steps // recipe.train.sample_every * prompts * len(settings.seeds) if recipe.train.sample_every else 0
    )
    drawing = picture(settings.steps, settings.guidance)
    training = seconds["setup"] + steps * seconds["step"] + checks * probe + previews * drawing
    return {
        "priors": left("priors", prior.images) * picture(prior.steps, prior.guidance) if prior else 0,
        "latents": left("latents", len(corpus) * (1 + recipe.buckets.flip)) * seconds["image"],
        "text": left("text", captions) * seconds["caption"],
        "train": training if steps else 0,
        "evaluate": pictures * drawing + is_evaluated * models * probe,
    }
