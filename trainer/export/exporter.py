"""Writing each export format, and verifying it."""

from __future__ import annotations

from pathlib import Path

from ...configs.method import export_path
from ..checkpoints import read_tensors
from ..device import Runtime, free_memory
from ..families import family_of
from ..worker.context import WorkerContext
from ..worker.requests import Export, ExportResult
from .formats import FORMATS
from .verify import ExportCheck


def export(context: WorkerContext, request: Export) -> ExportResult:
    recipe, runtime = context.recipe, Runtime.of(context.recipe, context.model)
    family = family_of(context.model, recipe, runtime.device)
    weights = read_tensors(context.store, context.store.required(request.checkpoint))
    check = ExportCheck(context, runtime, weights)
    paths, differences = dict[str, str](), dict[str, float]()
    for done, name in enumerate(recipe.export.formats):
        context.progress(done, len(recipe.export.formats), name)
        form, paths[name] = (
            FORMATS[name](family, request.metadata),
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
