"""Stand-ins for a network's layers that give the same gradients in fewer kernels."""

from __future__ import annotations

import torch

from ...families.base import Components, Family
from .base import Fusion
from .controls import fuse_controls
from .linears import fuse_linears
from .norms import fuse_norms


def fusion_of(family: Family, components: Components, dtype: torch.dtype) -> Fusion:
    """Fuse frozen networks with a method on them. The fusion holds for the weights that train now."""
    fusion = Fusion(dtype)
    for network in components.values():
        fuse_linears(fusion, network)
    fuse_controls(fusion, components[family.denoiser])
    fuse_norms(fusion, components[family.denoiser])
    return fusion
