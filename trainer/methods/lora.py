"""LoRA (Hu et al. 2021), through PEFT."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import peft
import torch
from torch import nn

from ...configs.errors import UserError, some
from ...models.files.weights import on_this_machine
from ...store.keys import seed_of
from ..families.base import Components, Family
from ..weights.lora_files import LoraFile
from .base import Part

_CONDITIONER = r"llm_adapter|text_conditioner"  # Anima's, whose output is cached


def adapted_layers(network: nn.Module) -> Iterator[tuple[str, peft.tuners.lora.LoraLayer]]:
    return ((path, m) for path, m in network.named_modules() if isinstance(m, peft.tuners.lora.LoraLayer))


def targets(family: Family, name: str, network: nn.Module) -> list[str]:
    """By default, the family's layers and any others that the starting file adapts."""
    method = family.recipe.method
    chosen, usual = method.targets, list(family.lora_layers(network))
    if name != family.denoiser or not (chosen or method.init):
        return usual
    every = [path for path, layer in network.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    # Only layers inside the blocks have a name in kohya's format.
    layers = [path for path in every if re.search(f"block|{family.spec.blocks}", path)]
    if method.init and not chosen:
        file = LoraFile(on_this_machine(method.init, "method.init"), "method.init")
        exportable = every if family.spec.lora_prefix else layers
        return usual + [p for p in exportable if p not in usual and file.find(family.lora_places(name, p))]
    if unknown := [end for end in chosen if not any(f".{path}".endswith(f".{end}") for path in layers)]:
        raise UserError(
            f"method.targets: no layer's name ends in {some(unknown)}. Try to_q, to_k, to_v, to_out.0."
        )
    convs = {path for path in family.lora_layers(network) if not re.search(family.spec.lora_targets, path)}
    return [path for path in layers if path in convs or any(f".{path}".endswith(f".{end}") for end in chosen)]


class Lora(Part):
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
                target_modules=targets(family, name, network),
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

    def start_from_files(self) -> None:
        if self.settings.init:
            self.load_file(on_this_machine(self.settings.init, "method.init"))

    @torch.no_grad()
    def load_file(self, path: Path) -> list[str]:
        """A kohya or diffusers file. A narrower LoRA fills the first rows; the others have no effect yet.

        Returns the layers of a frozen conditioner that the file changes, and that are left as they are.
        """
        file = LoraFile(path, "method.init")
        for (name, layer_path), layer in self._layers.items():
            a, b = layer.lora_A["default"].weight, layer.lora_B["default"].weight
            if found := file.take(name, self.family.lora_places(name, layer_path), (len(b), *a.shape[1:])):
                down, up, scale = found
                if len(down) > len(a):
                    raise UserError(
                        f"method.init: {path} has rank {len(down)}. Set method.rank to at least that."
                    )
                a[: len(down)] = down.reshape(len(down), *a.shape[1:])
                up = up.float().reshape(len(b), len(down), *b.shape[2:])
                b[:, : len(down)] = up * (scale / layer.scaling["default"])
        passed_over = file.pass_over(_CONDITIONER)
        if file.unused:
            raise UserError(
                f"method.init: {path} has tensors that this recipe would drop, such as "
                f"{some(sorted(file.unused), 2)}. {self._remedy(file.unused)}"
            )
        return passed_over

    def _remedy(self, unused: Iterable[str]) -> str:
        spec = self.family.spec
        if not self.settings.text_encoders and any(
            re.match(r"lora_te|text_encoder", name) for name in unused
        ):
            if spec.text.is_trainable:
                return "They are the text encoders': set method.text_encoders = true."
            return (
                f"They are the text encoders', which stay frozen for {spec.title}. Use a file without them."
            )
        if self.settings.targets:
            return "Remove method.targets, and all of its layers are trained."
        if spec.lora_prefix:
            return f"This {spec.title} has no such layers. Use a LoRA that was made for it."
        return (
            f"They are of another model, or of layers outside {spec.title}'s blocks, which are not adapted. "
            "Use a LoRA of its blocks alone."
        )
