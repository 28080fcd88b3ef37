"""One class a family of base models. Each also has a spec in `models/families`."""

from __future__ import annotations

import torch

from ...configs.recipe import Recipe
from ...models.info import BaseModelInfo
from .anima import Anima
from .base import Family
from .flux import Flux
from .flux3 import Flux3
from .krea2 import Krea2
from .qwen_image import QwenImage
from .stable_diffusion import StableDiffusion, StableDiffusionXL
from .z_image import ZImage

FAMILY_CLASSES: dict[str, type[Family]] = {
    "sd1": StableDiffusion,
    "sd2": StableDiffusion,
    "sdxl": StableDiffusionXL,
    "flux": Flux,
    "anima": Anima,
    "krea2": Krea2,
    "z-image": ZImage,
    "flux3": Flux3,
    "qwen-image": QwenImage,
}


def family_of(model: BaseModelInfo, recipe: Recipe, device: torch.device) -> Family:
    return FAMILY_CLASSES[model.family_name](model, recipe, device)
