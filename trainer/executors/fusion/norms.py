"""Norms in half precision, as a stock pipeline runs them. Their kernels add up in float32 all the same."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from .base import Fusion


class _Uncast(nn.Module):
    """On CUDA, autocast would copy the input and the weights to float32, and keep that input."""

    def __init__(self, norm: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self.norm, self.dtype = norm, dtype

    def forward(self, inputs: Tensor) -> Tensor:
        with torch.autocast(inputs.device.type, enabled=False):
            return self.norm(inputs.to(self.dtype))


def fuse_norms(fusion: Fusion, network: nn.Module) -> None:
    for path, layer in network.named_modules():
        if fusion.dtype != torch.float32 and type(layer) in (nn.LayerNorm, nn.GroupNorm, nn.RMSNorm):
            fusion.swap(network, path, _Uncast(layer, fusion.dtype))
