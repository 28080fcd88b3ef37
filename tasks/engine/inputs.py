"""Inputs that several stages are keyed on."""

from __future__ import annotations

from typing import Any

from ...store.folder import Folder
from ...store.results import Result
from ...trainer.checkpoint_manager import WEIGHTS
from .context import StageContext


def method_inputs(context: StageContext) -> dict[str, Any]:
    """The method's settings, with each file's digest in place of its location."""
    method = context.recipe.method.keyed("embedding_steps")
    for table, name in ((method, "init"), *((token, "file") for token in method.get("tokens", ()))):
        if name in table:
            table[name] = context.store.digests.of_file(*Folder.of_file(table[name]))
    return method


def checkpoint_entry(checkpoint: Result) -> dict[str, Any]:
    """A checkpoint as the train stage lists it."""
    return {
        "step": checkpoint.info["step"],
        "manifest": checkpoint.manifest,
        "weights": checkpoint.files[WEIGHTS],
    }
