"""LoRA (Hu et al. 2021), through PEFT."""

from __future__ import annotations

import json
from collections.abc import Iterator

import peft
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from ...configs.errors import UserError, some
from ...data.models.weights import on_this_machine, read_header
from ...store.keys import seed_of
from ..families.base import Family, Networks
from .base import Part


def adapted_layers(network: nn.Module) -> Iterator[tuple[str, peft.tuners.lora.LoraLayer]]:
    return ((path, m) for path, m in network.named_modules() if isinstance(m, peft.tuners.lora.LoraLayer))


def targets(family: Family, name: str, network: nn.Module) -> list[str]:
    chosen = family.recipe.method.targets
    if not chosen or name != family.denoiser:
        return list(family.lora_layers(name, network))
    # Only layers inside the blocks have a name in kohya's format.
    layers = [p for p, m in network.named_modules() if isinstance(m, nn.Linear | nn.Conv2d) and "block" in p]
    if unknown := [end for end in chosen if not any(f".{path}".endswith(f".{end}") for path in layers)]:
        raise UserError(
            f"method.targets: no layer's name ends in {some(unknown)}. Try to_q, to_k, to_v, to_out.0."
        )
    convs = {path for path in family.lora_layers(name, network) if "samplers." in path or ".resnets." in path}
    return [path for path in layers if path in convs or any(f".{path}".endswith(f".{end}") for end in chosen)]


class Lora(Part):
    def __init__(self, family: Family, networks: Networks) -> None:
        super().__init__(family, networks)
        self._layers = {}
        settings = self.settings
        for name, role in self._trained_networks():
            network, group = networks[name], self.groups.setdefault(role, {})
            torch.manual_seed(seed_of(family.recipe.seed, "lora", name))
            config = peft.LoraConfig(
                r=settings.rank,
                lora_alpha=settings.alpha,
                lora_dropout=settings.dropout,
                target_modules=targets(family, name, network),
            )
            peft.inject_adapter_in_model(config, network)
            for path, layer in adapted_layers(network):
                self._layers[name, path] = layer
                layer.cast_input_dtype_enabled = (
                    False  # autocast does it; PEFT would copy each input to float32
                )
                for half in ("lora_A", "lora_B"):
                    group[f"{name}.{path}.{half}.weight"] = getattr(layer, half)["default"].float().weight
        self.regularise(False)

    def regularise(self, on: bool) -> bool:
        for layer in self._layers.values():
            layer.lora_dropout.train(on)
        return on and self.settings.dropout > 0

    @torch.no_grad()
    def start_from_files(self) -> None:
        if not self.settings.init:
            return
        path = on_this_machine(self.settings.init, "method.init")
        tensors = {name: t for name, t in load_file(path).items() if not name.startswith("bundle_emb.")}
        saved = json.loads(read_header(path).metadata.get("lora_adapter_metadata", "{}"))
        for (name, layer_path), layer in self._layers.items():
            if found := self._take(tensors, saved, name, layer_path):
                down, up, scale = found
                a, b = layer.lora_A["default"].weight, layer.lora_B["default"].weight
                if down[0].numel() != a[0].numel() or len(up) != len(b):
                    raise UserError(
                        f"method.init: {path} was made for a model of other shapes. Check model.source."
                    )
                # A narrower LoRA fills the first rows; the others start as in a new one, at no effect.
                a[: len(down)] = down.reshape(-1, *a.shape[1:])
                b[:, : len(down)] = up.float().reshape(len(b), -1, *b.shape[2:]) * (
                    scale / layer.scaling["default"]
                )
        if tensors:
            raise UserError(
                f"method.init: {path} has tensors that this recipe would drop, such as "
                f"{some(sorted(tensors), 2)}. "
                "Set method.conv, method.text_encoders or method.targets to cover them."
            )

    def _take(
        self, tensors: dict[str, Tensor], saved: dict, name: str, path: str
    ) -> tuple[Tensor, Tensor, float] | None:
        """Remove one layer's down and up from a file's tensors, whichever format it has, with their scale."""
        for stem in (self.family.kohya_name(name, path), f"lora_{name}_{path}".replace(".", "_")):
            if f"{stem}.lora_down.weight" in tensors:
                down, up = tensors.pop(f"{stem}.lora_down.weight"), tensors.pop(f"{stem}.lora_up.weight")
                return down, up, float(tensors.pop(f"{stem}.alpha", len(down))) / len(down)
        for stem in (f"{name}.{path}", f"{name}.text_model.{path}"):
            if f"{stem}.lora_A.weight" in tensors:
                down, up = tensors.pop(f"{stem}.lora_A.weight"), tensors.pop(f"{stem}.lora_B.weight")
                root = 0.5 if saved.get(f"{name}.use_rslora") else 1
                return down, up, saved.get(f"{name}.lora_alpha", len(down)) / len(down) ** root
        return None
