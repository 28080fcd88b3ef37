"""LoRA (Hu et al. 2021), through PEFT."""

from __future__ import annotations

from collections.abc import Iterator

import peft
import torch
from torch import Tensor, nn

from ...configs.errors import UserError
from ...store.keys import seed_of
from ..families.base import Components, Family
from ..weights.lora_files import LoraFile
from .adapter import Adapter
from .base import probes


def adapted_layers(network: nn.Module) -> Iterator[tuple[str, peft.tuners.lora.LoraLayer]]:
    return ((path, m) for path, m in network.named_modules() if isinstance(m, peft.tuners.lora.LoraLayer))


class Lora(Adapter):
    file_class = LoraFile

    def __init__(self, family: Family, components: Components) -> None:
        super().__init__(family, components)
        self._layers = {}
        settings = self.settings
        for name, param_group in self._trained_networks():
            network, group = components[name], self.groups.setdefault(param_group, {})
            torch.manual_seed(seed_of(family.recipe.seed, "lora", name))
            config = peft.LoraConfig(
                r=settings.rank,
                lora_alpha=settings.alpha,
                lora_dropout=settings.dropout,
                target_modules=self._targets(name, network),
            )
            peft.inject_adapter_in_model(config, network)
            for path, layer in adapted_layers(network):
                self._layers[name, path] = layer
                layer.cast_input_dtype_enabled = False  # PEFT would copy each input to float32
                for half in ("lora_A", "lora_B"):
                    group[f"{name}.{path}.{half}.weight"] = getattr(layer, half)["default"].float().weight
        self.regularise(False)

    def regularise(self, on: bool) -> bool:
        for layer in self._layers.values():
            layer.lora_dropout.train(on)
        return on and self.settings.dropout > 0

    def set_strength(self, strength: float) -> None:
        for layer in self._layers.values():
            layer.set_scale("default", strength)

    def _load_layer(self, file: LoraFile, name: str, path: str) -> None:
        """A narrower LoRA fills the first rows; the others have no effect yet."""
        layer = self._layers[name, path]
        a, b = layer.lora_A["default"].weight, layer.lora_B["default"].weight
        if found := file.take(name, self.family.lora_places(name, path), (len(b), *a.shape[1:])):
            down, up, scale = found
            if len(down) > len(a):
                raise UserError(
                    f"method.init: {file.path} has rank {len(down)}. Set method.rank to at least that."
                )
            a[: len(down)] = down.reshape(len(down), *a.shape[1:])
            up = up.float().reshape(len(b), len(down), *b.shape[2:])
            b[:, : len(down)] = up * (scale / layer.scaling["default"])

    @staticmethod
    def layer_deltas(components: Components) -> dict[str, Tensor]:
        found = {}
        for name, network in components.items():
            for path, layer in adapted_layers(network):
                (adapter,) = layer.lora_A
                down = layer.lora_A[adapter].weight.cpu().double().flatten(1)
                up = layer.lora_B[adapter].weight.cpu().double().flatten(1)
                found[f"{name}.{path}"] = (
                    layer.scaling[adapter] * up @ (down @ probes(down.shape[1]))
                ).float()
        return found
