"""One spec a family of base models. Each also has a class in `trainer/families`."""

from __future__ import annotations

from .flux import FluxSpec
from .spec import FamilySpec
from .stable_diffusion import SD1Spec, SD2Spec, SDXLSpec

FAMILIES: dict[str, FamilySpec] = {
    "sd1": SD1Spec(),
    "sd2": SD2Spec(),
    "sdxl": SDXLSpec(),
    "flux": FluxSpec(),
}
"""Each spec, by the family name that enters keys."""
