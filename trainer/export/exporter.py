"""Writing each export format, and verifying it."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path

import torch

from ...configs.method import export_path, formats_for_uis
from ...store.results import Result
from ..checkpoint_manager import weights_digest
from ..checkpoint_shards import read_tensors
from ..context import WorkerContext
from ..device import Runtime, free_memory
from ..families import family_of
from ..protocol.requests import ExportRequest, ExportResult, SnapshotPlan, WriteFiles, WriteSnapshot
from .formats import format_class
from .verify import ExportCheck


def export(context: WorkerContext, request: ExportRequest) -> ExportResult:
    recipe, runtime = context.recipe, Runtime.of(context.recipe, context.model)
    family = family_of(context.model, recipe, runtime.device)
    weights = read_tensors(context.store, context.store.required(request.checkpoint))
    check = ExportCheck(context, runtime, weights)
    paths, differences = dict[str, str](), dict[str, float]()
    for done, name in enumerate(recipe.export.formats):
        context.progress(done, len(recipe.export.formats), name)
        form, paths[name] = (
            format_class(name, recipe)(family, request.metadata),
            export_path(name, recipe.name, recipe.method),
        )
        form.write(weights, Path(request.folder, paths[name]))
        free_memory()
        check.prepare(form)
        free_memory()
        differences[name] = check.verify(name, form, Path(request.folder, paths[name]))
        free_memory()
        context.end_if_stopped()
    context.progress(len(paths), len(paths))
    return ExportResult(paths, differences)


def _write(
    context: WorkerContext,
    checkpoint: Result,
    names: tuple[str, ...],
    folder: Path,
    metadata: Mapping[str, str],
) -> dict[str, str]:
    recipe, weights = context.recipe, read_tensors(context.store, checkpoint)
    family = family_of(context.model, recipe, torch.device("cpu"))
    paths = {name: export_path(name, recipe.name, recipe.method) for name in names}
    for name, path in paths.items():
        format_class(name, recipe)(family, metadata).write(weights, folder / path)
    return paths


def write_files(context: WorkerContext, request: WriteFiles) -> ExportResult:
    checkpoint, names = context.store.required(request.checkpoint), context.recipe.export.formats
    return ExportResult(_write(context, checkpoint, names, Path(request.folder), request.metadata), {})


def write_snapshot(context: WorkerContext, checkpoint: Result, plan: SnapshotPlan) -> str:
    """Returns the folder of the files."""
    step, folder = checkpoint.info["step"], Path(plan.folder, checkpoint.generation)
    lineage = json.loads(plan.metadata["safelight.lineage"]) | {"checkpoint": weights_digest(checkpoint)}
    metadata = plan.metadata | {"ss_steps": str(step), "safelight.lineage": json.dumps(lineage)}
    _write(context, checkpoint, formats_for_uis(context.recipe.export.formats), folder, metadata)
    return str(folder)


def write_requested_snapshot(context: WorkerContext, request: WriteSnapshot) -> str:
    return write_snapshot(context, context.store.required(request.checkpoint), request.plan)
