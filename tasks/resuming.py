"""Finding the checkpoint of an earlier run that training can go on from with other settings."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import pyarrow as pa

from ..configs.errors import UserError, some
from ..store.forgotten import forgotten_images
from ..store.keys import changes
from ..store.results import Result
from ..store.run_records import Stages
from ..trainer.checkpoint_manager import weights_digest
from .engine.context import StageContext
from .lineage import INHERITED, having, only_in, recorded_items, used_items, with_references

STEP, START = "resume_from", "resumed weights"
_MAY_CHANGE = """dropout text_encoder_learning_rate embedding_learning_rate continue_embeddings vector_shuffle
vector_dropout embedding_decay embedding_norm""".split()


class Resumed(NamedTuple):
    weights: str
    checkpoint: Result | None
    """None if `gc` has taken it, which matters only to a run that has no checkpoint of its own."""
    optimizer: str
    inherited: pa.Table
    """What those weights have seen and this run does not: other controls or masks, or what it holds out."""


class _Run(NamedTuple):
    inputs: Mapping[str, Any]
    images: str | None
    own: list[Result]
    parents: list[Result]
    stages: Stages


def _runs(context: StageContext) -> Iterator[_Run]:
    """The recipe's earlier trainings, finished or not, the newest first."""
    store, seen = context.store, set()
    for stages in context.session.journal.earlier():
        if not (entry := stages.get("train")) or not entry.claims or entry.key in seen:
            continue
        seen.add(entry.key)
        own, *parents = (store.results(claim.removeprefix("results/")) for claim in entry.claims)
        if result := store.latest("train", entry.key):  # runs of other lengths share the folder
            own = [checkpoint for checkpoint in own if checkpoint.manifest in result.uses]
        images = stages["bucket"].inputs.get("images") if "bucket" in stages else None
        yield _Run(entry.inputs, images, own, parents[0] if parents else [], stages)


def _obstacle(context: StageContext, run: _Run, inputs: Mapping[str, Any]) -> str | None:
    """The weights must mean the same, and have seen only images that this run's lineage will list."""

    def fixed(inputs: Mapping[str, Any]) -> dict[str, Any]:
        method = {name: value for name, value in inputs["method"].items() if name not in _MAY_CHANGE}
        return {"method": method, "model": {name: inputs["model"].get(name) for name in context.digests}}

    if changed := changes(fixed(run.inputs), fixed(inputs)):
        return f"its weights do not fit this recipe ({some(changed, 3)}). Undo that, or train from the start"
    is_same = (run.images, run.inputs["validation share"]) == (
        context.summary["images"],
        inputs["validation share"],
    )
    if not is_same or "starting weights" in run.inputs:
        return (
            "that run has seen other images. Publish its checkpoint with export.checkpoint, "
            'and set train.start_from = "promoted", which keeps track of both'
        )
    return None


def _seen_by(context: StageContext, weights: str) -> Iterator[pa.Table]:
    """The items behind a checkpoint's weights, back through each run that went on from another."""
    for run in _runs(context):
        train = context.store.latest("train", run.stages["train"].key)
        is_own = any(weights_digest(checkpoint) == weights for checkpoint in run.own)
        if train and INHERITED in train.files and (is_own or run.inputs.get(START) == weights):
            yield with_references(context.store.table(train, INHERITED))
        if is_own:
            yield from filter(None, [recorded_items(context.store, run.stages)])
            if run.inputs.get(START, weights) != weights:
                yield from _seen_by(context, run.inputs[START])
            return


def inherited_items(context: StageContext, weights: str) -> pa.Table:
    own = known = used_items(
        context.items(), context.table("bucket", "views"), context.recipe.validation.share
    )
    for items in _seen_by(context, weights):
        known = pa.concat_tables([known, only_in(items, known)])
    # Without the captions, which may be generated ones: `forget` leaves a training's result as it is.
    found = known.slice(len(own))
    return found.set_column(found.column_names.index("caption"), "caption", pa.repeat("", len(found)))


def find_resumed(context: StageContext, step: int, inputs: Mapping[str, Any]) -> Resumed:
    """The newest run that has this step, or that went on from it. So the same command gives the same key."""
    known: set[int] = set()
    for run in _runs(context):
        if run.inputs["train"].get(STEP) == step:
            weights = run.inputs[START]
            found = [checkpoint for checkpoint in run.parents if weights_digest(checkpoint) == weights]
        elif found := [checkpoint for checkpoint in run.own if checkpoint.info["step"] == step]:
            weights = weights_digest(max(found, key=lambda checkpoint: checkpoint.generation))
        else:
            known.update(checkpoint.info["step"] for checkpoint in run.own)
            continue
        obstacle, inherited = _obstacle(context, run, inputs), inherited_items(context, weights)
        if not obstacle and having(inherited, forgotten_images(context.store)):
            obstacle = "that run has seen a forgotten image. Train from the start"
        if obstacle:
            raise UserError(f"train.resume_from: training cannot go on from step {step}, as {obstacle}.")
        optimizer = run.inputs["train"].get("optimizer", "adamw")
        if run.inputs["train"].get(STEP) == step:
            optimizer = run.inputs["resumed optimizer"]
        return Resumed(
            weights,
            max(found, key=lambda checkpoint: checkpoint.generation, default=None),
            optimizer,
            inherited,
        )
    choice = (
        f"Choose from {some(list(map(str, sorted(known))), 12)}" if known else "Run it without that first"
    )
    raise UserError(f"train.resume_from: this recipe has no checkpoint of step {step}. {choice}.")


def restart_note(context: StageContext, inputs: Mapping[str, Any], total: int) -> str | None:
    """For a run that is about to begin at step 0, though the last one has left checkpoints."""
    run = next((run for run in _runs(context) if run.own), None)
    if not run or "starting weights" in inputs or _obstacle(context, run, inputs):
        return None
    steps = sorted({checkpoint.info["step"] for checkpoint in run.own})
    step = max((step for step in steps if step < total), default=steps[-1])
    longer = f", and more than {step:,} steps" if step >= total else ""
    return (
        f"This edit restarts training at step 0. To go on from a checkpoint instead, add --resume-from {step}"
        f"{longer}. The last run has {some(list(map(str, steps)), 12)}."
    )
