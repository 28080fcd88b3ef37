"""One spec a family of base models. Each also has a class in `trainer/families`."""

from __future__ import annotations

from .anima import AnimaSpec
from .flux import FluxSpec
from .flux3 import Flux3Spec
from .krea2 import Krea2Spec
from .qwen_image import QwenImageSpec
from .spec import FamilySpec
from .stable_diffusion import SD1Spec, SD2Spec, SDXLSpec
from .z_image import ZImageSpec

FAMILIES: dict[str, FamilySpec] = {
    "sd1": SD1Spec(),
    "sd2": SD2Spec(),
    "sdxl": SDXLSpec(),
    "flux": FluxSpec(),
    "anima": AnimaSpec(),
    "krea2": Krea2Spec(),
    "z-image": ZImageSpec(),
    "flux3": Flux3Spec(),
    "qwen-image": QwenImageSpec(),
}
"""Each spec, by the family name that enters keys."""
