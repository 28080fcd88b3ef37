"""What can be refused before any weights load, but takes torch to find out."""

from __future__ import annotations

import math
from typing import Any

import torch

from ..configs.errors import UserError
from ..configs.recipe import Recipe
from ..data.models.description import BaseModelInfo
from ..data.models.weights import parameter_count
from .board import writer_class
from .job import Workspace
from .optimizers import STATE_BYTES, optimizer_class
from .runtime import GIB, Runtime


def _megapixels(recipe: Recipe) -> float:
    return math.prod(recipe.buckets.size) * recipe.train.batch_size / 1024**2


def wants_checkpointing(recipe: Recipe, model: BaseModelInfo, runtime: Runtime) -> bool:
    if recipe.train.gradient_checkpointing is not None or runtime.memory is None:
        return bool(recipe.train.gradient_checkpointing)
    activations = model.family.activations * _megapixels(recipe) * runtime.dtype.itemsize / 2
    return _weight_bytes(recipe, model, runtime) + (2 + activations) * GIB > runtime.memory


def _weight_bytes(recipe: Recipe, model: BaseModelInfo, runtime: Runtime) -> int:
    """The weights, and for a full fine-tune their gradients, optimizer state and average."""
    count = parameter_count(model.components[model.family.denoiser])
    text = (
        0
        if recipe.caches_text
        else sum(parameter_count(model.components[name]) for name in model.family.encoders)
    )
    if not recipe.method.trains_base:
        return (count + text) * runtime.dtype.itemsize
    trained = count + text * recipe.method.text_encoders
    return 4 * (count + text) + trained * (
        4 + STATE_BYTES[recipe.train.optimizer] + (4 if recipe.method.ema else 0)
    )


def _refuse_what_cannot_fit(recipe: Recipe, model: BaseModelInfo, runtime: Runtime) -> None:
    """By a low estimate: what it lets through may still run out of memory, but what it refuses would."""
    needed = _weight_bytes(recipe, model, runtime) + (0.5 + 1.5 * _megapixels(recipe)) * GIB
    if runtime.memory and needed > runtime.memory:
        advice = (
            "Lower train.batch_size or buckets.resolution, set a half train.precision, or "
            "use a smaller model."
        )
        if recipe.method.trains_base:
            advice = 'Use train.optimizer = "adafactor", no method.ema, or method.kind = "lora".'
        raise UserError(
            f"Training this recipe needs about {needed / GIB:.1f} GiB, and the card has "
            f"{runtime.memory / GIB:.1f} GiB. {advice}"
        )


def check(workspace: Workspace) -> None:
    recipe, runtime = workspace.recipe, Runtime.of(workspace.recipe)
    if recipe.train.executor == "graph" and runtime.device.type != "cuda":
        raise UserError('train.executor: "graph" needs a CUDA device. Use "auto".')
    if runtime.device.type != "cpu" and recipe.cluster.processes > (
        cards := max(1, torch.cuda.device_count())
    ):
        raise UserError(f"cluster.processes: this machine has only {cards} GPU{'s' * (cards > 1)}. Lower it.")
    optimizer_class(recipe.train.optimizer)
    if recipe.train.tensorboard:
        writer_class()
    _refuse_what_cannot_fit(recipe, workspace.model, runtime)
    if runtime.device.type == "cpu" and recipe.train.device == "auto" and not workspace.model.is_toy:
        workspace.note("torch finds no GPU, so this runs on the CPU, where a full-size model takes days.")


def describe_device(workspace: Workspace) -> dict[str, Any]:
    runtime = Runtime.of(workspace.recipe)
    name = torch.cuda.get_device_name() if runtime.device.type == "cuda" else runtime.device.type.upper()
    return {"name": name, "gib": runtime.memory and runtime.memory / GIB}
