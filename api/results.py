"""What a run has come to: its verdict, its samples, its files, and publishing another of its checkpoints."""

from __future__ import annotations

import contextlib
import json
from dataclasses import dataclass

from ..configs import Recipe, UserError, load_recipe
from ..configs.errors import Stale
from ..configs.method import SNAPSHOTS, export_path, formats_for_uis, numbered_path
from ..flows.planning import plan_stages
from ..flows.selection import chosen_stages
from ..store.events import Listener, ignore
from ..store.folder import Folder
from ..store.promotions import Promotions, history_name
from ..store.results import Result
from ..tasks.engine.outcomes import Evaluation
from ..tasks.engine.session import Session
from ..tasks.evaluation.samples import BASE, step_of
from ..trainer.checkpoint_manager import weights_digest
from .checkpoints import chosen_checkpoints, export_checkpoint, recipe_of
from .run import StoredRun


@dataclass(frozen=True)
class Sample:
    thumbnail: str
    """A `data:` URL."""
    file: str


@dataclass(frozen=True)
class PromptRow:
    prompt: str
    is_class: bool
    photos: list[str]
    """Thumbnails of training images, or of its control or references."""
    samples: dict[int, list[Sample]]
    """By step, with the base model's at 0. Empty where a checkpoint had fallen behind."""
    target: str | None = None
    """For an edit, the thumbnail of what it should give."""


@dataclass(frozen=True)
class Results:
    evaluation: Evaluation | None
    """None if it has not come so far, or an earlier release made it."""
    rows: list[PromptRow]
    checkpoints: list[int]
    published: int | None
    """The step that is the recipe's published version, if it is one of these."""


def _rows(run: StoredRun, evaluation: Result) -> list[PromptRow]:
    rows = []
    for number, row in enumerate(json.loads(run.store.read(evaluation, "gallery.json"))):
        thumbnails, samples = row["thumbnails"], {}
        photos = thumbnails.pop("control", None) or row.get("photos", [])
        seeds = load_recipe(run.record.recipe or run.recipe).evaluate.seeds
        for label, urls in thumbnails.items():
            files = (run.store.location(evaluation, f"{label}/{number}-{seed}.png") for seed in seeds)
            samples[0 if label == BASE else step_of(label)] = list(map(Sample, urls, files))
        rows.append(PromptRow(row["prompt"], row["is_class"], photos, samples, row.get("target")))
    return rows


def results_of(run: StoredRun) -> Results:
    outcome, entry, rows = run.saved_outcome(), run.record.stages.get("evaluate"), []
    with contextlib.suppress(Stale):
        if entry and entry.done and (result := run.store.latest("evaluate", entry.key)):
            rows = _rows(run, result)
    checkpoints, current = run.checkpoints(), Promotions(run.store, run.record.name).current
    published = (s for s, each in checkpoints.items() if current and each.manifest == current["checkpoint"])
    return Results(outcome.evaluation if outcome else None, rows, list(checkpoints), next(published, None))


def publishing(run: StoredRun, step: int) -> Recipe:
    """The recipe that publishes this checkpoint, whatever its gates say, and trains nothing."""
    chosen_checkpoints(run, [step])
    if not run.training_result():
        raise UserError(
            "Only a finished training can be published. Go on with it, or download the checkpoint."
        )
    recipe = load_recipe(run.record.recipe or run.recipe)
    if (
        run.record.name == history_name(run.store, run.recipe)
        and recipe.method.kind == run.recipe.method.kind
    ):
        recipe = recipe.model_copy(update={"export": run.recipe.export})
    recipe = load_recipe(recipe, {"export.checkpoint": step, "export.despite_gates": True})
    session = Session(recipe, planning=True)
    train = plan_stages(session, chosen_stages(session.recipe, "train"))["train"]
    if train.state != "cached":
        raise UserError(
            f"Publishing would train again ({train.reason}). Undo that change, or download the checkpoint."
        )
    return recipe


def _written_before(run: StoredRun, checkpoint: Result, location: str) -> bool:
    found = run.store.digests.of_file(*Folder.of_file(location))
    copies = Promotions(run.store, run.record.name).published
    return any(
        c.get("weights") == weights_digest(checkpoint) and found in c.get("other files", ()) for c in copies
    )


def checkpoint_files(run: StoredRun, step: int, listener: Listener = ignore) -> list[str]:
    """Its snapshot if that is still there, or else files that are now written to `export.to`."""
    checkpoint, recipe = chosen_checkpoints(run, [step])[step], recipe_of(run)
    out = Folder(run.recipe.export.to)
    own = out.location(f"checkpoints/{recipe.name}-{step:06d}-{weights_digest(checkpoint)[:6]}.safetensors")
    if not recipe.method.tokens:  # whose embeddings are further files
        name = export_path(
            formats_for_uis(recipe.export.formats or ("kohya",))[0], recipe.name, recipe.method
        )
        for location in (out.location(f"{SNAPSHOTS}/{numbered_path(name, recipe.name, step)}"), own):
            if _written_before(run, checkpoint, location):
                return [location]
    exported = export_checkpoint(run, step, own, listener)
    return [exported.file, *exported.others]
