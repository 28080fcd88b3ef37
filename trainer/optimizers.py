"""The optimizers, and the learning rate of each parameter group."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ..configs.errors import UserError
from ..configs.installing import install_extra
from ..configs.recipe import Recipe
from .optimizer_specs import OPTIMIZERS
from .schedule import DENOISER, EMBEDDINGS, TEXT


def optimizer_class(name: str) -> Any:
    try:
        return OPTIMIZERS[name].find_class()
    except ImportError:
        raise UserError(f"train.optimizer: {name} needs: {install_extra(OPTIMIZERS[name].extra)}") from None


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


def _optimizer(
    name: str, recipe: Recipe, param_group: str, parameters: list[nn.Parameter]
) -> torch.optim.Optimizer:
    spec = OPTIMIZERS[name]
    if spec.flattens and not recipe.method.trains_base:
        parameters = [_flattened(parameters)]
    rate, decay = learning_rates(recipe)[param_group], recipe.train.weight_decay
    optimizer = optimizer_class(name)(parameters, lr=rate, weight_decay=decay, **spec.options)
    if spec.without_waiting and parameters[0].is_cuda and recipe.train.executor != "eager":
        spec.without_waiting(optimizer)
    return optimizer


def make_optimizers(
    recipe: Recipe, param_group: str, weights: Mapping[str, nn.Parameter]
) -> dict[str, torch.optim.Optimizer]:
    """By their names in a checkpoint. Each group has its own, so a frozen one gets no step or decay."""
    name, shares = recipe.train.optimizer, defaultdict(list)
    for path, weight in weights.items():
        is_hidden_matrix = weight.ndim == 2 and "embedding" not in path
        shares[name if is_hidden_matrix else OPTIMIZERS[name].beside_matrices or name].append(weight)
    return {
        param_group if own == name else f"{param_group}, {own}": _optimizer(own, recipe, param_group, share)
        for own, share in shares.items()
    }
