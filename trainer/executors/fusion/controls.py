"""LLLite's modules: all their embeddings of the control at once, and no casts or additions."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...methods.base import Slot
from ...methods.lllite import Controlled
from .base import Fusion, fill


class _Embedded(Controlled):
    """Its slot holds the control's embedding, and not the control."""

    def embedding(self) -> Tensor:
        return self.slot.value


def _patches(control: Tensor, kernels: Sequence[int]) -> Tensor:
    """Flat, in an order in which each convolution's patches are runs of its predecessor's outputs."""
    batch, channels, count = *control.shape[:2], len(kernels)
    nested = control.unflatten(3, (-1, *reversed(kernels))).unflatten(2, (-1, *reversed(kernels)))
    rows_and_columns = [axis for level in range(count + 1) for axis in (2 + level, 3 + count + level)]
    return nested.permute(0, *rows_and_columns, 1).reshape(1, batch, -1, channels)


def _embed_at_once(fusion: Fusion, network: nn.Module, layers: Sequence[Controlled]) -> list[Slot]:
    """Each convolution's stride is its kernel, so it is a product, and one batched product does them all."""
    count, slots, steps = len(layers), fusion.slots(len(layers)), []
    for convs in zip(*(layer.module.convolutions for layer in layers), strict=True):
        outputs, inputs, side, _ = convs[0].weight.shape
        (weight,) = fusion.shadow_weights(
            [conv.weight for conv in convs],
            (1, count, side, side, inputs, outputs),
            window=lambda buffer: buffer.permute(0, 1, 5, 4, 2, 3),
        )
        (bias,) = fusion.shadow_weights([conv.bias for conv in convs], (1, count, 1, outputs))
        steps.append((weight, bias))

    def compute(_: dict[str, Any]) -> None:
        control = layers[0].slot.value.to(fusion.dtype)
        hidden = _patches(control, [weight.shape[1] for weight, _ in steps])
        for index, (weight, bias) in enumerate(steps):
            rows = hidden.reshape(len(hidden), -1, weight.shape[1:4].numel()).expand(count, -1, -1)
            hidden = torch.baddbmm(bias, rows, weight.flatten(1, 3))
            if index < len(steps) - 1:
                hidden.relu_()
        fill(slots, hidden.unflatten(1, (len(control), -1)))

    fusion.before(network, compute)
    return slots


def _stand_ins(fusion: Fusion, network: nn.Module, layers: Mapping[str, Controlled]) -> None:
    """Fuse layers whose modules have one shape."""
    modules = [layer.module for layer in layers.values()]
    copies: dict[int, nn.Parameter] = {}
    for name, weight in modules[0].named_parameters():
        weights = [module.get_parameter(name) for module in modules]
        if name.startswith("conditioning1."):  # the stand-ins never use these
            copies.update(zip(map(id, weights), weights, strict=True))
        else:
            parts = fusion.shadow_weights(weights, (len(weights), *weight.shape))
            copies.update(zip(map(id, weights), parts, strict=True))
    slots = _embed_at_once(fusion, network, list(layers.values()))
    for (path, layer), slot in zip(layers.items(), slots, strict=True):
        fusion.swap(network, path, _Embedded(layer.layer, copy.deepcopy(layer.module, dict(copies)), slot))


def fuse_controls(fusion: Fusion, network: nn.Module) -> None:
    by_shape: dict[tuple, dict[str, Controlled]] = defaultdict(dict)
    for path, layer in network.named_modules():
        if isinstance(layer, Controlled):
            by_shape[tuple(weight.shape for weight in layer.module.parameters())][path] = layer
    for layers in by_shape.values():
        _stand_ins(fusion, network, layers)
