"""Writing each export format, and verifying it."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ..configs.method import export_path
from .checkpoints import read_tensors
from .export_check import ExportCheck
from .families import family_of
from .formats import FORMATS
from .job import Workspace
from .runtime import Runtime, free_memory


def export(workspace: Workspace, checkpoint: str, folder: str, metadata: dict[str, str]) -> dict[str, Any]:
    recipe, runtime = workspace.recipe, Runtime.of(workspace.recipe)
    family = family_of(workspace.model, recipe, runtime.device)
    weights = read_tensors(workspace.store, workspace.store.required(checkpoint))
    check = ExportCheck(workspace, runtime, weights)
    paths, differences = {}, {}
    for done, name in enumerate(recipe.export.formats):
        workspace.progress(done, len(recipe.export.formats), name)
        form, paths[name] = FORMATS[name](family, metadata), export_path(name, recipe.name, recipe.method)
        form.write(weights, Path(folder, paths[name]))
        free_memory()
        check.prepare(form)
        free_memory()
        differences[name] = check.verify(name, form, Path(folder, paths[name]))
        free_memory()
        workspace.end_if_stopped()
    workspace.progress(len(paths), len(paths))
    return {"paths": paths, "differences": differences}
