"""Widening the weights of ComfyUI's quantised files to float32."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from ...models.files.quantization import BLOCKS, E5M2, INT8, MXFP8, NVFP4, Quantization

_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)  # a nibble's lower three bits; the top one is the sign


@functools.cache
def _hadamard(size: int) -> Tensor:
    """ConvRot's: a Kronecker power of the 4×4 ones with -1 on the anti-diagonal. It is its own inverse."""
    base = torch.ones(4, 4) - 2 * torch.eye(4).flip(0)
    return functools.reduce(torch.kron, [base] * round(math.log(size, 4))) / math.sqrt(size)


def _untiled(scales: Tensor, rows: int, columns: int) -> Tensor:
    """Block scales lie in tiles of 128 rows and 4 columns, as cuBLAS reads them."""
    tiles = scales.reshape(math.ceil(rows / 128), math.ceil(columns / 4), 32, 4, 4)
    return tiles.permute(0, 3, 2, 1, 4).flatten(3).flatten(0, 2)[:rows, :columns]


def _values(weight: Tensor, kind: str) -> Tensor:
    if kind == NVFP4:
        nibbles = torch.tensor([*_E2M1, *(-value for value in _E2M1)])
        return torch.cartesian_prod(nibbles, nibbles)[weight.int()].flatten(1)  # the high one comes first
    if weight.dtype == torch.uint8:
        weight = weight.view(torch.float8_e5m2 if kind == E5M2 else torch.float8_e4m3fn)
    return weight.float()


def dequantized(weight: Tensor, stored: Quantization, beside: Callable[[str], Tensor | None]) -> Tensor:
    """`beside` gives another tensor of the weight's layer by its last name, if the file has it."""
    values, kind = _values(weight, stored.format), stored.format
    scale = next((s for name in ("weight_scale", "scale_weight") if (s := beside(name)) is not None), None)
    if scale is not None and kind in BLOCKS:
        scale = scale.view(torch.float8_e8m0fnu if kind == MXFP8 else torch.float8_e4m3fn).float()
        blocks = values.unflatten(1, (-1, BLOCKS[kind]))
        blocks.mul_(_untiled(scale, *blocks.shape[:2])[..., None])
    elif scale is not None:
        values.mul_(scale.float().reshape(-1, *[1] * (values.ndim - 1)))
    if kind == INT8 and stored.rotation:
        values = (values.unflatten(1, (-1, stored.rotation)) @ _hadamard(stored.rotation)).flatten(1)
    # One factor for the whole weight, and one for each input.
    for name in ("weight_scale_2", "pre_quant_scale"):
        if (factor := beside(name)) is not None:
            values.mul_(factor.float().flatten())
    return values
