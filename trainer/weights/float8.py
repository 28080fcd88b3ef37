"""Frozen linear layers kept in eight bits, and widened for each product."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

_FORMAT = torch.float8_e4m3fn


def _widened(weight: Tensor, scale: Tensor) -> Tensor:
    return weight.view(_FORMAT).to(scale.dtype) * scale


class _Product(torch.autograd.Function):
    """Left to itself, autograd would keep each widened weight until the backward pass."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(weight, scale)
        return nn.functional.linear(inputs, _widened(weight, scale), bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        # Transposed, or the compiler would see the forward pass's widening again, and keep its result.
        weight, scale = ctx.saved_tensors
        return gradient @ _widened(weight.T, scale.T).T, None, None, None


class Float8Linear(nn.Linear):
    """Each row has a scale of its own. Nothing is computed in eight bits, so any GPU will do."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__(layer.in_features, layer.out_features, bias=False, device="meta")
        weight, limit = layer.weight.detach(), torch.finfo(_FORMAT).max
        scale = (weight.abs().amax(1, keepdim=True) / limit).clamp(min=torch.finfo(weight.dtype).tiny)
        narrow = (weight.float() / scale).clamp(-limit, limit).to(_FORMAT)
        # As bytes, which libraries neither cast nor take for the type that an adapter should have.
        self.weight = nn.Parameter(narrow.view(torch.uint8), requires_grad=False)
        self.scale = nn.Parameter(scale, requires_grad=False)
        self.bias = layer.bias

    def forward(self, inputs: Tensor) -> Tensor:
        return _Product.apply(inputs.to(self.scale.dtype), self.weight, self.scale, self.bias)
