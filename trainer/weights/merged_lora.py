"""Turning off a LoRA that has been merged into a network's weights, without loading them again."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import conv2d, linear

from .lora_files import LoraLayer


def _subtract(down: Tensor, up: Tensor, layer: Any, inputs: tuple[Tensor, ...], outputs: Tensor) -> Tensor:
    if isinstance(layer, nn.Conv2d):
        narrow = conv2d(inputs[0], down.view(-1, *layer.weight.shape[1:]), None, layer.stride, layer.padding)
        return outputs - conv2d(narrow, up[:, :, None, None])
    return outputs - linear(linear(inputs[0], down), up)


class MergedLora:
    def __init__(self, network: Any, layers: Mapping[str, LoraLayer], device: Any, dtype: Any) -> None:
        """`layers` are by the names of the weights that they are merged into."""
        self.layers = {
            network.get_submodule(name.removesuffix(".weight")): own for name, own in layers.items()
        }
        self._place = device, dtype

    @functools.cached_property
    def _halves(self) -> dict[nn.Module, list[Tensor]]:
        return {
            layer: [half.flatten(1).to(*self._place) for half in (lora.down, lora.up.float() * lora.scale)]
            for layer, lora in self.layers.items()
        }

    @contextlib.contextmanager
    def subtracted(self) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for layer, (down, up) in self._halves.items():
                hooks.enter_context(layer.register_forward_hook(functools.partial(_subtract, down, up)))
            yield
