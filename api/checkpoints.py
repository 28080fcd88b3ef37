"""Using a run's saved checkpoints, whether it is running, has stopped or has crashed."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ..configs import Recipe, UserError, load_recipe
from ..configs.errors import Stale, some
from ..configs.locations import absolute, contains
from ..configs.method import formats_for_uis, numbered_path
from ..store.events import Listener, ignore
from ..store.folder import Folder
from ..store.forgotten import forgotten_images
from ..store.keys import changes
from ..store.promotions import Promotions
from ..store.results import Result
from ..tasks.checkpoint_files import CheckpointFiles, digests_in
from ..tasks.engine.context import StageContext
from ..tasks.engine.preflight import dataset_folders, model_files
from ..tasks.engine.references import Reference
from ..tasks.engine.session import Session
from ..tasks.run_images import ITEM_STAGES
from ..trainer.checkpoint_manager import weights_digest
from ..trainer.protocol.requests import ExportRequest, WriteFiles
from .opening import Reporter
from .run import StoredRun, named_run, stored_runs

_SHAPING = ("kind", "rank", "alpha", "factor", "targets", "conv", "text_encoders", "control_dim")
_OF_THE_MACHINE = ("device", "memory_gib", "precision", "quantize", "float8", "executor", "fuse", "compile")


def run_with_checkpoints(recipe: Recipe, run_id: str | None, reporter: Reporter) -> StoredRun:
    """The run of that id, or else the newest that has any."""
    is_newest = True
    for run in [named_run(recipe, run_id)] if run_id else stored_runs(recipe):
        if run.checkpoints():
            if not is_newest:
                reporter.note("The last training has no checkpoint, so these are of an earlier one.")
            return run
        is_newest = is_newest and "train" not in run.record.stages
    whose = f"Run {run_id}" if run_id else recipe.name
    raise UserError(
        f"{whose} has no checkpoints in {recipe.store}. Run the recipe first, until it has saved one."
    )


def chosen_checkpoints(run: StoredRun, steps: Iterable[int]) -> dict[int, Result]:
    kept = run.checkpoints()
    for step in steps:
        if step not in kept:
            choice = f"Choose from {some(list(map(str, kept)), 20)}" if kept else "This run has none"
            raise UserError(
                f"--checkpoint: step {step} is not kept. {choice}. "
                "For an earlier run's, give --run; and a snapshot of it may still lie in export.to."
            )
    return {step: kept[step] for step in steps}


def recipe_of(run: StoredRun) -> Recipe:
    """The recipe that the run trained with, but with today's ways to sample and export."""
    now, frozen = run.recipe, load_recipe(run.record.recipe) if run.record.recipe else None
    if not frozen or frozen.store != now.store:  # an earlier release's run, or a project that has moved
        return now
    same_model = frozen.model.source == now.model.source
    machine = {name: getattr(now.train, name) for name in _OF_THE_MACHINE}
    alone = type(now.cluster)(sharding=frozen.cluster.sharding)  # which says that the model is a large one
    today = {"evaluate": now.evaluate, "cluster": alone, "history": run.record.name}
    if same_model and frozen.method.kind == now.method.kind:
        today |= {"model": now.model, "export": now.export, "train": frozen.train.model_copy(update=machine)}
    return frozen.model_copy(update=today)


def check_fits(run: StoredRun, recipe: Recipe, digests: dict[str, str]) -> None:
    """`recipe` has its defaults, and `digests` are those of its model."""
    inputs = run.record.stages["train"].inputs
    trained, own = (
        {name: m.get(name) for name in _SHAPING} for m in (inputs["method"], recipe.method.keyed())
    )
    if changed := changes(trained, own):
        raise UserError(
            f"[method] has changed since that training ({some(changed, 3)}). Undo that, or run the recipe."
        )
    if other := [name for name, digest in digests.items() if inputs["model"].get(name, digest) != digest]:
        raise UserError(
            f"model: its {other[0]} is not the one that was trained with. Undo that, or run the recipe."
        )


def context_of(run: StoredRun, listener: Listener, stage: str) -> StageContext:
    """What a stage after the run's training would be handed."""
    stages, session = run.record.stages, Session(recipe_of(run), listener)

    def manifest(*kinds: str) -> str:
        for kind in kinds:
            if kind in stages and (result := run.store.latest(kind, stages[kind].key)):
                return result.manifest
        raise UserError(f"The store no longer has the {kinds[-1]} of run {run.id}. Run the recipe again.")

    lineage: dict[str, str | None] = {"scan": manifest(*ITEM_STAGES)}
    lineage |= {kind: manifest(kind) for kind in ("priors", "bucket", "latents", "text") if kind in stages}
    data = stages["train"].inputs["data"]
    upstream = Reference(stage="train", state="ran", lineage=lineage, summary={"pairs": data, "files": data})
    context = StageContext.of(session, stage, [upstream])
    session.will_train = False
    with contextlib.closing(session.worker):  # which checks the device before any download
        context = context.with_weights()
    check_fits(run, context.recipe, dict(context.digests))
    return context


@dataclass(frozen=True)
class Exported:
    file: str
    checkpoint: int
    others: list[str]
    """Files that it needs beside it, such as the embeddings of pivotal tuning."""
    checked: bool
    """Whether it was reloaded and compared. It is not while its run is training, which needs the GPU."""


def _check_place(run: StoredRun, location: str) -> None:
    """Only an earlier file of this command may be replaced."""
    recipe = run.recipe
    if not location.endswith(".safetensors"):
        raise UserError(f"--out: {location} should end in .safetensors.")
    places = [("the store", recipe.store), *(("a dataset", url) for url in dataset_folders(recipe))]
    for what, place in (*places, *model_files(recipe)):
        if contains(place, location):
            raise UserError(f"--out: {location} would be written over or into {what}. Choose another place.")
    folder, name = Folder.of_file(location)
    if found := run.store.digests.of_file(folder, name):
        copies = (
            copy for copy in Promotions(run.store, run.record.name).published if copy.get("to") == location
        )
        if not any(found in copy.get("other files", ()) for copy in copies):
            raise UserError(f"--out: {location} exists already. Name another file, or remove it.")


def export_checkpoint(run: StoredRun, step: int | None, out: str, listener: Listener = ignore) -> Exported:
    """By default the newest. It is written in the first of the recipe's formats, the UIs' if it has that."""
    _check_place(run, location := absolute(out, setting="--out"))
    ((step, checkpoint),) = chosen_checkpoints(
        run, [max(run.checkpoints(), default=0) if step is None else step]
    ).items()
    context, entry = context_of(run, listener, "export"), run.record.stages["train"]
    files = CheckpointFiles(
        context, entry.key, entry.inputs, int(run.started.timestamp()), run.record.read or []
    )
    if files.lineage.seen(forgotten_images(run.store)):
        raise UserError(f"--checkpoint: step {step} has seen a forgotten image. Run the recipe again.")
    recipe, is_checked = context.recipe, not run.is_live
    usual = [name.replace("pipeline", "checkpoint") for name in formats_for_uis(recipe.export.formats)]
    formats = sorted(usual, key=lambda name: name == "embedding")
    recipe = recipe.model_copy(
        update={"export": recipe.export.model_copy(update={"formats": tuple(formats)})}
    )
    job = context.job().model_copy(update={"recipe": recipe, "borrows_gpu": True})
    with tempfile.TemporaryDirectory() as scratch, contextlib.closing(context.session.worker) as worker:
        kind = ExportRequest if is_checked else WriteFiles
        request = kind(checkpoint.manifest, scratch, files.metadata(step, weights_digest(checkpoint)))
        try:
            main = worker.call(request, job, context.hear).paths[formats[0]]
        except Stale:
            chosen_checkpoints(run.refreshed(), [step])  # training may have pruned it meanwhile
            raise
        digests, (folder, name) = digests_in(Path(scratch)), Folder.of_file(location)
        names = {path: name if path == main else numbered_path(path, recipe.name, step) for path in digests}
        places = {path: folder.location(own) for path, own in names.items()}
        with files.history() as history:
            for path, place in places.items():
                _check_place(run, place)
                files.record(history, checkpoint, place, {path: digests[path]})
            for path, own in names.items():
                folder.put(own, Path(scratch, path))
    first, *others = (places[path] for path in sorted(places, key=lambda path: path != main))
    return Exported(first, step, others, is_checked)
