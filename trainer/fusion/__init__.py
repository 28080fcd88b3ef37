"""Stand-ins for a network's layers that give the same gradients in fewer kernels."""

from __future__ import annotations

import torch

from ..families.base import Family, Networks
from .base import Fusion
from .controls import fuse_controls
from .linears import fuse_linears
from .norms import fuse_norms


def fusion_of(family: Family, networks: Networks, dtype: torch.dtype) -> Fusion:
    """For frozen networks with a method on them. It holds for the weights that train as it is made."""
    fusion = Fusion(dtype)
    for network in networks.values():
        fuse_linears(fusion, network)
    fuse_controls(fusion, networks[family.denoiser])
    fuse_norms(fusion, networks[family.denoiser])
    return fusion
