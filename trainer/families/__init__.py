"""Families of base models. A new one is a class here and a description in `data/models`."""

from __future__ import annotations

import torch

from ...configs.recipe import Recipe
from ...data.models.description import BaseModelInfo
from .base import Family
from .flux import Flux
from .stable_diffusion import StableDiffusion1, StableDiffusion2, StableDiffusionXL

_FAMILIES: dict[str, type[Family]] = {
    "sd1": StableDiffusion1,
    "sd2": StableDiffusion2,
    "sdxl": StableDiffusionXL,
    "flux": Flux,
}


def family_of(model: BaseModelInfo, recipe: Recipe, device: torch.device) -> Family:
    return _FAMILIES[model.family_name](model, recipe, device)
