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


def wants_checkpointing(recipe: Recipe, model: BaseModelInfo, memory: int | None) -> bool:
    if recipe.train.gradient_checkpointing is not None or memory is None:
        return bool(recipe.train.gradient_checkpointing)
    # SDXL keeps about 9 GiB of activations for each 1024² image; the rest is room to spare.
    return weight_bytes(recipe, model) + (2 + 12 * _megapixels(recipe)) * GIB > memory


def weight_bytes(recipe: Recipe, model: BaseModelInfo) -> int:
    """The weights, and for a full fine-tune their gradients, optimizer state and average."""
    count = parameter_count(model.components[model.family.denoiser])
    text = sum(parameter_count(model.components[name]) for name in model.family.encoders)
    count += 0 if recipe.caches_text else text
    if not recipe.method.trains_base:
        return count * (4 if recipe.train.precision == "float32" else 2)
    trained = count if recipe.method.text_encoders or recipe.caches_text else count - text
    return 4 * count + trained * (4 + STATE_BYTES[recipe.train.optimizer] + (4 if recipe.method.ema else 0))


def refuse_what_cannot_fit(recipe: Recipe, model: BaseModelInfo, memory: int | None) -> None:
    if memory and recipe.method.trains_base:
        needed = weight_bytes(recipe, model) + (1 + 1.5 * _megapixels(recipe)) * GIB
        if needed > memory:
            raise UserError(
                f"method.kind: full fine-tuning needs about {needed / GIB:.1f} GiB here, and the card has "
                f'{memory / GIB:.1f} GiB. Use train.optimizer = "adafactor", no method.ema, or kind = "lora".'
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
    refuse_what_cannot_fit(recipe, workspace.model, runtime.memory)
    if runtime.device.type == "cpu" and recipe.train.device == "auto" and not workspace.model.is_toy:
        workspace.note("torch finds no GPU, so this runs on the CPU, where a full-size model takes days.")


def describe_device(workspace: Workspace) -> dict[str, Any]:
    runtime = Runtime.of(workspace.recipe)
    name = torch.cuda.get_device_name() if runtime.device.type == "cuda" else runtime.device.type.upper()
    return {"name": name, "gib": runtime.memory and runtime.memory / GIB}
