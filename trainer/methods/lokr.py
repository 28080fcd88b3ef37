"""LoKr (Yeh et al. 2024): a layer's change is the Kronecker product of a small and a large matrix."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn

from ...configs.errors import UserError
from ...store.keys import seed_of
from ..families.base import Components, Family
from ..weights.lora_files import LoKrFile
from .adapter import Adapter
from .base import probes


def factorization(size: int, factor: int) -> tuple[int, int]:
    """Two numbers whose product is `size`. The smaller comes first, and is as near `factor` as it can be."""
    small = next(n for n in range(min(factor, math.isqrt(size)), 0, -1) if size % n == 0)
    return small, size // small


def add_kronecker(outputs: Tensor, rows: Tensor, w1: Tensor, w2: Tensor) -> Tensor:
    """outputs + rows @ (w1 ⊗ w2)ᵀ, as w1 X w2ᵀ for each row X. The narrower side is mixed and kept."""
    count, (a, b), (c, d) = len(rows), w1.shape, w2.shape
    mixers = w1.expand(count, a, b)
    if a * d <= b * c:
        mixed = torch.bmm(mixers, rows.reshape(count, b, d))
        return outputs.reshape(-1, c).addmm(mixed.view(-1, d), w2.T).view(count, -1)
    narrowed = (rows.reshape(-1, d) @ w2.T).view(count, b, c)
    return outputs.reshape(count, a, c).baddbmm(mixers, narrowed).view(count, -1)


class LoKrLayer(nn.Module):
    """Around a linear layer or a 1×1 convolution. PEFT's would build the dense change at every pass."""

    def __init__(self, base_layer: Any, factor: int) -> None:
        super().__init__()
        self.base_layer, self.strength = base_layer, 1.0
        self.is_conv = isinstance(base_layer, nn.Conv2d)
        sizes = (
            base_layer.weight.shape[:2] if self.is_conv else (base_layer.out_features, base_layer.in_features)
        )
        small, large = zip(*(factorization(size, factor) for size in sizes), strict=True)
        device = base_layer.weight.device
        # As LyCORIS starts them, so that its learning rates carry over.
        self.lokr_w1 = nn.Parameter(nn.init.kaiming_uniform_(torch.empty(small), math.sqrt(5)).to(device))
        self.lokr_w2 = nn.Parameter(torch.zeros(large, device=device))

    @property
    def weight(self) -> Tensor:
        """Some models go by its dtype."""
        return self.base_layer.weight

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = self.base_layer(inputs)
        if self.is_conv:
            inputs, outputs = inputs.movedim(1, -1), outputs.movedim(1, -1)
        small = self.lokr_w1 if self.strength == 1 else self.strength * self.lokr_w1
        operands = (t.to(outputs.dtype) for t in (inputs.reshape(-1, inputs.shape[-1]), small, self.lokr_w2))
        changed = add_kronecker(outputs.reshape(-1, outputs.shape[-1]), *operands).view(outputs.shape)
        # Left channels-last, it would make every later convolution copy its weight into that layout.
        return changed.movedim(-1, 1).contiguous() if self.is_conv else changed


class LoKr(Adapter):
    file_class = LoKrFile

    def __init__(self, family: Family, components: Components) -> None:
        super().__init__(family, components)
        self._layers = {}
        for name, param_group in self._trained_networks():
            network, group = components[name], self.groups.setdefault(param_group, {})
            torch.manual_seed(seed_of(family.recipe.seed, "lokr", name))
            for path in self._targets(name, network):
                if getattr(base := network.get_submodule(path), "kernel_size", (1, 1)) != (1, 1):
                    setting = "method.targets" if self.settings.targets else "method.init"
                    raise UserError(
                        f"{setting}: it has {path}, but a LoKr adapts no 3×3 convolution. Leave those out."
                    )
                layer = self._layers[name, path] = LoKrLayer(base, self.settings.factor or 0)
                network.set_submodule(path, layer)
                group |= dict(layer.named_parameters(f"{name}.{path}", recurse=False))

    def set_strength(self, strength: float) -> None:
        for layer in self._layers.values():
            layer.strength = strength

    def _load_layer(self, file: LoKrFile, name: str, path: str) -> None:
        layer = self._layers[name, path]
        shape = [small * large for small, large in zip(layer.lokr_w1.shape, layer.lokr_w2.shape, strict=True)]
        if found := file.take(name, self.family.lora_places(name, path), shape):
            small, large = found
            if small.shape != layer.lokr_w1.shape:
                factor = max(small.shape)
                raise UserError(
                    f"method.init: {file.path} has a {len(small)}×{small.shape[1]} factor for {path}. "
                    f"Set method.factor to that of the file: {factor}, or 1024 if it was trained with -1."
                )
            layer.lokr_w1.copy_(small)
            layer.lokr_w2.copy_(large)

    @staticmethod
    def layer_deltas(components: Components) -> dict[str, Tensor]:
        found = {}
        for name, network in components.items():
            for path, layer in network.named_modules():
                if isinstance(layer, LoKrLayer):
                    small, large = (factor.cpu().double() for factor in (layer.lokr_w1, layer.lokr_w2))
                    vectors = probes(small.shape[1] * large.shape[1]).unflatten(0, (small.shape[1], -1))
                    found[f"{name}.{path}"] = torch.einsum("cd,bdn,ab->acn", large, vectors, small).float()
        return found
