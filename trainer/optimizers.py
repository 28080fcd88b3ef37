"""The optimizers, and the learning rate of each parameter group."""

from __future__ import annotations

import importlib
from typing import Any

import torch
from torch import nn

from ..configs.errors import UserError
from ..configs.installing import install_extra
from ..configs.recipe import Recipe
from .imports import bitsandbytes
from .optimizer_steps import use_step_without_waiting
from .schedule import DENOISER, EMBEDDINGS, TEXT

STATE_BYTES = {"adamw": 8, "adamw8bit": 2, "adafactor": 0, "prodigy": 16}  # for each trained weight


def optimizer_class(name: str) -> Any:
    if name == "adamw":
        return torch.optim.AdamW
    if name == "adafactor":
        # torch's own scales its steps by the weights' size, and an adapter starts at zero.
        return importlib.import_module("transformers.optimization").Adafactor
    try:
        return (
            bitsandbytes().optim.AdamW8bit
            if name == "adamw8bit"
            else importlib.import_module("prodigyopt").Prodigy
        )
    except ImportError:
        extra = name.removeprefix("adamw")
        raise UserError(f"train.optimizer: {name} needs: {install_extra(extra)}") from None


def learning_rates(recipe: Recipe) -> dict[str, float]:
    rate, method = recipe.train.learning_rate or 0.0, recipe.method
    return {
        DENOISER: rate,
        TEXT: method.text_encoder_learning_rate or rate,
        EMBEDDINGS: method.embedding_learning_rate or rate,
    }


def _flattened(parameters: list[nn.Parameter]) -> nn.Parameter:
    """Flatten the parameters into one tensor; the originals become views of it."""
    whole = nn.Parameter(nn.utils.parameters_to_vector(parameters).detach())
    nn.utils.vector_to_parameters(whole.data, parameters)
    return whole


def make_optimizer(recipe: Recipe, param_group: str, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
    """Each parameter group has its own optimizer, so that a frozen one gets no step and no decay."""
    name = recipe.train.optimizer
    options = {
        "adamw": {"fused": True},
        "adafactor": {"relative_step": False, "scale_parameter": False},
        "prodigy": {"use_bias_correction": True, "safeguard_warmup": True},
    }.get(name, {})
    if name in ("adamw8bit", "prodigy") and not recipe.method.trains_base:
        parameters = [_flattened(parameters)]  # these launch kernels for each tensor, and SDXL has 1,444
    rate, decay = learning_rates(recipe)[param_group], recipe.train.weight_decay
    optimizer = optimizer_class(name)(parameters, lr=rate, weight_decay=decay, **options)
    if parameters[0].is_cuda and recipe.train.executor != "eager":
        use_step_without_waiting(name, optimizer)
    return optimizer
