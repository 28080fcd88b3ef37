"""`doctor`'s trial of a recipe: a few real steps in a scratch store, and from them the run's time."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from ...configs.errors import SafelightError
from ...data.images import Geometry
from ...data.items import Item
from ...store.events import StageChange
from ...store.tables import table_bytes
from ...tasks.engine.context import StageContext
from ...tasks.engine.references import Reference
from ...tasks.engine.runner import memory_advice, run_stage
from ...tasks.evaluation.prompts import DEFAULT_PROMPTS
from ...tasks.workers.process import WorkerFailed
from ...trainer.checkpoint_manager import CheckpointManager
from ...trainer.protocol.requests import StepTimes, TimeSteps
from ...trainer.validation.statistics import measured_examples


def _sample(context: StageContext, every_bucket: bool) -> dict[str, tuple[str, pa.Table]]:
    """One image of each bucket, or of the largest alone, repeated to make that bucket's fullest batch."""
    dataset, rows = context.dataset(), np.flatnonzero(context.dataset().trained)
    widths, heights, repeats = (dataset.column(name)[rows] for name in ("width", "height", "repeats"))
    sizes = sorted(set(zip(widths.tolist(), heights.tolist(), strict=True)), key=math.prod, reverse=True)
    items: dict[str, Item] = {}
    views = []
    for width, height in sizes if every_bucket else sizes[:1]:
        inside = (widths == width) & (heights == height)
        examples = dataset.take(rows[inside][:1000].tolist())
        item, geometry = max(examples, key=lambda example: len(example.item.caption))
        fullest = min(context.recipe.train.batch_size, int(repeats[inside].sum()))
        items.setdefault(item.image, item._replace(repeats=fullest))
        views.append({"image": item.image, **dict(zip(Geometry._fields, geometry, strict=True))})
    return {
        "scan": (
            "items",
            pa.Table.from_pylist([item._asdict() for item in items.values()], context.items().schema),
        ),
        "bucket": ("views", pa.Table.from_pylist(views, context.table("bucket", "views").schema)),
    }


def _scratch_context(context: StageContext, store: str, every_bucket: bool) -> StageContext:
    """The train stage's context on one process and a sample of the data, with that sample's caches filled."""
    recipe = context.recipe
    changes = {
        "store": store,
        "prior": None,
        "train": recipe.train.model_copy(update={"resume_from": None}),
        "gates": (),
        "validation": recipe.validation.model_copy(update={"share": 0}),
        "cluster": type(recipe.cluster)(),
    }
    session = context.session.in_another_store(recipe.model_copy(update=changes))
    session.store.create()
    lineage: dict[str, str | None] = {}
    for stage, (name, table) in _sample(context, every_bucket).items():
        with session.store.draft() as draft:
            (draft.folder / f"{name}.arrow").write_bytes(table_bytes(table))
            result = session.store.publish(stage, "trial", {}, draft)
        lineage[stage], session.memo[result.manifest] = result.manifest, result
    sample = Reference(stage="bucket", state="ran", lineage=lineage, summary=context.summary)
    caches = [run_stage(session, stage, [sample]) for stage in ("latents", "text")]
    return StageContext.of(session, "train", caches).with_weights()


def _checkpoint_manager(context: StageContext) -> CheckpointManager:
    return CheckpointManager(context.store, "", context.recipe, context.dataset())


def try_steps(context: StageContext, *, on_gpu: bool) -> StepTimes:
    """On a GPU every bucket takes part, as the number of shapes decides what is captured and compiled."""
    phases = _checkpoint_manager(context).phases
    phase = max(phases, key=lambda phase: (len(phase.param_groups), phase.length))
    steps = sum(other.length for other in phases if other.param_groups == phase.param_groups)
    recipe = context.recipe
    passes = recipe.train.accumulation * (2 if recipe.prior or recipe.output_preservation else 1)
    with tempfile.TemporaryDirectory() as scratch:
        trial = _scratch_context(context, scratch, on_gpu)
        context.session.emit(StageChange("running"), "steps")
        try:
            return trial.call(TimeSteps(sorted(phase.param_groups), phase.regularised, steps, passes))
        except WorkerFailed as error:
            if error.out_of_memory:
                raise SafelightError(memory_advice(trial, error)) from error
            raise


def expected_seconds(
    context: StageContext, plan: Mapping[str, Reference], seconds: Mapping[str, float]
) -> dict[str, float]:
    """For each costly stage, the time of the work that the store lacks, as if all were the largest bucket."""
    recipe, dataset, manager = context.recipe, context.dataset(), _checkpoint_manager(context)

    def left(stage: str, whole: float) -> float:
        """A plan has no count for a stage whose key is still open."""
        report = plan.get(stage)
        return 0 if not report or report.state != "pending" else report.computed if report.key else whole

    def sample_seconds(steps: int | None, guidance: float | None) -> float:
        passes = context.model.guidance_passes(guidance or 0)
        return (steps or 0) * passes * seconds["forward"] + 2 * seconds["image"]

    settings, prior = recipe.evaluate, recipe.prior
    captions = len(context.items()["caption"].unique())
    prompts = min(captions, DEFAULT_PROMPTS) if settings.prompts is None else len(settings.prompts)
    prompts += bool(settings.class_prompt or (prompts and prior))
    probe = len(measured_examples(dataset, recipe)[0]) * recipe.validation.repeats * seconds["forward"]
    models = 1 + min(recipe.train.keep_checkpoints, math.ceil(manager.total / manager.save_every))
    rows = models * prompts
    if settings.adaptive and recipe.export.checkpoint == "best":
        rows = prompts + sum(math.ceil((models - 1) / 2**row) for row in range(prompts))
    samples = left("evaluate", rows * len(settings.seeds))
    steps = left("train", manager.total)
    measures_losses = plan["evaluate"].state == "pending" and not (settings.adaptive and steps)
    checks = 1 + math.ceil(steps / min(manager.save_every, recipe.check.every or manager.total))
    previews = (
        steps // recipe.train.sample_every * prompts * len(settings.seeds) if recipe.train.sample_every else 0
    )
    sampling = sample_seconds(settings.steps, settings.guidance)
    training = seconds["setup"] + steps * seconds["step"] + checks * probe + previews * sampling
    return {
        "priors": left("priors", prior.images) * sample_seconds(prior.steps, prior.guidance) if prior else 0,
        "latents": left("latents", len(dataset) * (1 + recipe.buckets.flip)) * seconds["image"],
        "text": left("text", captions) * seconds["caption"],
        "train": training if steps else 0,
        "evaluate": samples * sampling + (models * probe if measures_losses else 0),
    }
