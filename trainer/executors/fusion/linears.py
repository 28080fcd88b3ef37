"""Linear layers and their LoRAs: one product for all that read one input, and no casts or additions."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import peft
import torch
from torch import Tensor, nn

from ...methods.base import Slot
from ...weights.layout import FusedLinear, fused_linears_of
from .base import Fusion, fill


class _Adapter(NamedTuple):
    down: nn.Parameter
    up: nn.Parameter
    scale: float


def _adapter(layer: Any) -> _Adapter:
    return _Adapter(layer.lora_A["default"].weight, layer.lora_B["default"].weight, layer.scaling["default"])


class _Pointwise(nn.Module):
    """A 1×1 convolution as the linear layer that it is."""

    def __init__(self, conv: Any) -> None:
        super().__init__()
        self.conv = conv

    def forward(self, rows: Tensor) -> Tensor:
        return nn.functional.linear(rows, self.conv.weight.flatten(1), self.conv.bias)


class _Stack(nn.Module):
    """Stands in for the first layer of a qkv group, and leaves the others' outputs in their slots."""

    def __init__(self, base: nn.Module, others: list[Slot], dtype: torch.dtype) -> None:
        super().__init__()
        self.base, self.others, self.dtype = base, others, dtype
        self.down: nn.Parameter | None = None
        self.up: nn.Parameter | None = None

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs.flatten(0, -2).to(self.dtype)
        outputs = self.base(rows)
        if self.down is not None and self.up is not None:
            outputs.addmm_(rows @ self.down.T, self.up.T)
        outputs = outputs.unflatten(0, inputs.shape[:-1])
        if not self.others:
            return outputs
        own, *rest = outputs.chunk(len(self.others) + 1, -1)
        for slot, part in zip(self.others, rest, strict=True):
            slot.value = part
        return own


class _Given(nn.Module):
    """Stands in for a layer whose output has been computed already."""

    def __init__(self, slot: Slot, *, once: bool) -> None:
        super().__init__()
        self.slot, self.once = slot, once

    def forward(self, _: Tensor) -> Tensor:
        outputs = self.slot.value
        if self.once:  # or it would stay in memory, which is what checkpointing is there to prevent
            self.slot.value = None
        return outputs


def _diagonal(count: int, buffer: Tensor) -> Tensor:
    """From [stacks, count × outputs, count × rank], the blocks [stacks, count, outputs, rank]."""
    blocks = buffer.unflatten(2, (count, -1)).unflatten(1, (count, -1))
    return blocks.diagonal(dim1=1, dim2=3).permute(0, 3, 1, 2)


def _adapt(fusion: Fusion, stacks: Sequence[tuple[_Stack, list[_Adapter]]]) -> None:
    """Stacks of one shape get their adapters: the downs above each other, and the ups along a diagonal."""
    adapters = [adapter for _, own in stacks for adapter in own]
    count, first = len(stacks[0][1]), adapters[0]
    (rank, inputs), outputs = first.down.shape[:2], len(first.up)
    downs = fusion.shadow_weights([adapter.down for adapter in adapters], (len(stacks), count * rank, inputs))
    ups = fusion.shadow_weights(
        [adapter.up for adapter in adapters],
        (len(stacks), count * outputs, count * rank),
        window=functools.partial(_diagonal, count),
        scale=first.scale,
    )
    for (stack, _), down, up in zip(stacks, downs, ups, strict=True):
        stack.down, stack.up = down, up


def _read_text_at_once(
    fusion: Fusion, network: nn.Module, fused: FusedLinear, adapters: list[_Adapter]
) -> None:
    """The keys and values of cross-attention depend on the text alone, so they need not wait for a block."""
    count, slots = len(fused.paths), fusion.slots(len(fused.paths))
    for path, slot in zip(fused.paths, slots, strict=True):
        fusion.swap(network, path, _Given(slot, once=False))
    if adapters:
        (rank, inputs), scale = adapters[0].down.shape, adapters[0].scale
        (down,) = fusion.shadow_weights([adapter.down for adapter in adapters], (1, count * rank, inputs))
        (up,) = fusion.shadow_weights(
            [a.up for a in adapters], (1, count, *adapters[0].up.shape), scale=scale
        )

    def compute(arguments: dict[str, Any]) -> None:
        text = arguments["encoder_hidden_states"]
        rows = text.flatten(0, 1).to(fusion.dtype)
        outputs = fused.linear(rows).unflatten(1, (count, -1)).transpose(0, 1)
        if adapters:
            outputs = outputs.baddbmm((rows @ down.T).unflatten(1, (count, -1)).transpose(0, 1), up.mT)
        fill(slots, outputs.contiguous().unflatten(1, text.shape[:2]))

    fusion.before(network, compute)


def fuse_linears(fusion: Fusion, network: nn.Module) -> None:
    layers = dict(network.named_modules())
    lone = {
        path: _adapter(layer) for path, layer in layers.items() if isinstance(layer, peft.tuners.lora.Linear)
    }
    by_shape = defaultdict(list)

    def stack(paths: Sequence[str], base: nn.Module, adapters: list[_Adapter]) -> None:
        first = _Stack(base, fusion.slots(len(paths) - 1), fusion.dtype)
        fusion.swap(network, paths[0], first)
        for path, slot in zip(paths[1:], first.others, strict=True):
            fusion.swap(network, path, _Given(slot, once=True))
        if adapters:
            by_shape[len(paths), adapters[0].down.shape, adapters[0].up.shape].append((first, adapters))

    for fused in fused_linears_of(network):
        if all(path in lone for path in fused.paths):
            adapters = [lone.pop(path) for path in fused.paths]
        elif all(isinstance(layers[path], nn.Linear) for path in fused.paths):
            adapters = []
        else:
            continue  # only some are adapted, or each has an input of its own
        if fused.reads_text:
            _read_text_at_once(fusion, network, fused, adapters)
        else:
            stack(fused.paths, fused.linear, adapters)
    for path, adapter in lone.items():
        stack([path], layers[path].get_submodule("base_layer"), [adapter])
    for path, layer in layers.items():
        # SD1.5 projects into and out of its transformers by convolutions. This makes it do so as SDXL does.
        ends: dict[str, Any] = {end: layers.get(end) for end in (f"{path}.proj_in", f"{path}.proj_out")}
        if all(isinstance(conv, peft.tuners.lora.Conv2d) for conv in ends.values()):
            fusion.override(layer, "use_linear_projection", True)
            for end, conv in ends.items():
                stack([end], _Pointwise(conv.base_layer), [_adapter(conv)])
    for stacks in by_shape.values():
        _adapt(fusion, stacks)
