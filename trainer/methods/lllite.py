"""ControlNet-LLLite: small modules that add a control image to the inputs of SDXL's attention layers."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ...store.keys import seed_of
from ..families.base import Batch, Components, Family
from ..schedule import DENOISER
from ..weights.original_names import unet_path
from .base import Part, Slot

_PATCHED = re.compile(r"(down_blocks\.(\d+)|mid_block)\..*\.(attn1\.to_[qkv]|attn2\.to_q)")
_KERNELS = {1: (4, 2), 2: (4, 4), 3: (4, 4, 2)}  # by depth: to an eighth, a sixteenth, a thirty-second


class ControlModule(nn.Module):
    """Its attribute names are those of the file format."""

    def __init__(self, width: int, depth: int, control_dim: int, rank: int) -> None:
        super().__init__()
        kernels = _KERNELS[depth]
        channels = itertools.pairwise([3, *[control_dim // 2] * (len(kernels) - 1), control_dim])
        convs = [nn.Conv2d(a, b, kernel, kernel) for (a, b), kernel in zip(channels, kernels, strict=True)]
        self.conditioning1 = nn.Sequential(*[layer for conv in convs for layer in (conv, nn.ReLU())][:-1])
        self.down = nn.Sequential(nn.Linear(width, rank), nn.ReLU())
        self.mid = nn.Sequential(nn.Linear(control_dim + rank, rank), nn.ReLU())
        self.up = nn.Sequential(nn.Linear(rank, width))
        self.strength = 1.0
        for parameter in self.up.parameters():  # the bias too, or step 0 would not be the base model
            nn.init.zeros_(parameter)

    @property
    def convolutions(self) -> list[Any]:
        return list(self.conditioning1)[::2]

    def forward(self, hidden: Tensor, embedded: Tensor) -> Tensor:
        if len(embedded) != len(hidden):  # one control serves both halves of guidance
            embedded = embedded.repeat(len(hidden) // len(embedded), 1, 1)
        change = self.up(self.mid(torch.cat([embedded, self.down(hidden)], -1)))
        return torch.add(hidden, change, alpha=self.strength)


class Controlled(nn.Module):
    """A layer with a module in front. Not a hook, which a compiled block would not notice."""

    def __init__(self, layer: nn.Module, module: ControlModule, slot: Slot) -> None:
        super().__init__()
        self.layer, self.module, self.slot = layer, module, slot

    def embedding(self) -> Tensor:
        return self.module.conditioning1(self.slot.value).flatten(2).transpose(1, 2)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.layer(self.module(hidden, self.embedding()))


def patched_layers(unet: nn.Module, config: dict) -> Iterator[tuple[str, nn.Linear, int]]:
    for path, layer in list(unet.named_modules()):
        if (match := _PATCHED.fullmatch(path)) and isinstance(layer, nn.Linear):
            yield path, layer, int(match[2]) + 1 if match[2] else len(config["block_out_channels"])


class LLLite(Part):
    def __init__(self, family: Family, components: Components) -> None:
        super().__init__(family, components)
        self._control, self._modules = Slot(), list[ControlModule]()
        if "unet" not in components:
            return
        torch.manual_seed(seed_of(family.recipe.seed, "lllite"))
        group = self.groups.setdefault(DENOISER, {})
        unet, config = components["unet"], family.model.components["unet"].config
        control_dim, rank = self.settings.control_dim, self.settings.rank or 64
        for path, layer, depth in patched_layers(unet, config):
            module = ControlModule(layer.in_features, depth, control_dim, rank).to(layer.weight.device)
            unet.set_submodule(path, Controlled(layer, module, self._control))
            self._modules.append(module)
            stem = f"lllite_unet_{unet_path(path, config)}".replace(".", "_")
            group.update({f"{stem}.{name}": weight for name, weight in module.named_parameters()})

    def set_strength(self, strength: float) -> None:
        for module in self._modules:
            module.strength = strength

    def receive(self, batch: Batch) -> None:
        self._control.value = batch["control"]
