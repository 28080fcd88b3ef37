"""The size of a training's state, on each GPU and in a checkpoint. Needs no torch, so a plan can tell."""

from __future__ import annotations

import math

from ..configs.errors import UserError
from ..configs.recipe import Recipe
from ..models.files.weights import parameter_count
from ..models.info import BaseModelInfo
from .optimizer_specs import OPTIMIZERS

GIB = 2**30
QUANTIZED_BYTES = {"float8": 1.0, "int8": 1.0, "nf4": 0.53}
"""For each weight, with its share of the scales."""


def _denoiser_weights(model: BaseModelInfo) -> float:
    denoiser = model.components[model.family.denoiser]
    return parameter_count(denoiser) if denoiser.files else model.family.denoiser_weights


def _trained_weights(recipe: Recipe, model: BaseModelInfo) -> float:
    """Roughly, for an adapter: only torch can count its weights. At rank 16 they are 1 in 60 of SDXL's."""
    method = recipe.method
    share = (
        1 if method.trains_base else 1 / method.factor**2 if method.factor else (method.rank or 0) / 16 / 60
    )
    return share * _denoiser_weights(model)


def saved_bytes(recipe: Recipe) -> int:
    """For each trained weight: itself in float32, its optimizer's state, and its average."""
    return 4 + OPTIMIZERS[recipe.train.optimizer].state_bytes + (4 if recipe.method.ema else 0)


def checkpoint_bytes(recipe: Recipe, model: BaseModelInfo) -> int:
    return int(_trained_weights(recipe, model) * saved_bytes(recipe))


def state_bytes(
    recipe: Recipe, model: BaseModelInfo, itemsize: int | None = None, *, with_adapter: bool = True
) -> int:
    """What each GPU holds of the denoiser's weights, gradients and optimizer state, without activations.

    `itemsize` is that of the frozen weights, if the GPU is known. An adapter's part is only a guess.
    """
    itemsize = itemsize or (4 if recipe.train.precision == "float32" else 2)
    frozen = (
        0 if recipe.method.trains_base else QUANTIZED_BYTES.get(recipe.train.quantization or "", itemsize)
    )
    trained = _trained_weights(recipe, model) if with_adapter or recipe.method.trains_base else 0
    whole = frozen * _denoiser_weights(model) + (saved_bytes(recipe) + 4) * trained
    return int(whole / (recipe.cluster.size if recipe.cluster.is_sharded else 1))


def least_activation_bytes(recipe: Recipe) -> int:
    return int((0.5 + 1.5 * math.prod(recipe.buckets.size) / 1024**2) * GIB)


def sharding_advice(recipe: Recipe, model: BaseModelInfo, memory: float) -> str:
    """How many GPUs of that many bytes the state would have to be sharded over."""
    whole = state_bytes(recipe, model) * (recipe.cluster.size if recipe.cluster.is_sharded else 1)
    if (room := memory - least_activation_bytes(recipe)) <= 0:
        return "Use larger GPUs, or lower buckets.resolution."
    count = max(math.ceil(whole / room), recipe.cluster.size + 1 if recipe.cluster.is_sharded else 2)
    return f'With cluster.sharding = "fsdp", it takes at least {count:,} such GPUs.'


def refuse_state_over_budget(recipe: Recipe, model: BaseModelInfo) -> None:
    """Of the GPUs that a large job will get, a plan knows only `train.memory_gib`."""
    budget, method = recipe.train.memory_gib, recipe.method
    is_large = recipe.cluster.sharding != "none" or (method.trains_base and recipe.train.device != "cpu")
    if budget and is_large and (state := state_bytes(recipe, model)) > budget * GIB:
        raise UserError(
            f"train.memory_gib: the weights, gradients and optimizer state take {state / GIB:.3g} GiB on "
            f"each GPU, and it allows {budget:g}. {sharding_advice(recipe, model, budget * GIB)}"
        )
