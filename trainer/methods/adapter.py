"""What LoRA and LoKr share: which layers they change, and starting from a file."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import nn

from ...configs.errors import UserError, some
from ...models.files.weights import on_this_machine
from ..weights.lora_files import AdapterFile
from .base import Part

_CONDITIONER = r"llm_adapter|text_conditioner"  # Anima's, whose output is cached


class Adapter(Part):
    file_class: ClassVar[type[AdapterFile]]
    _layers: dict[tuple[str, str], Any]
    """By component and path."""

    def _targets(self, name: str, network: nn.Module) -> list[str]:
        """By default, the family's layers and any others that the starting file adapts."""
        family, method = self.family, self.settings
        chosen, usual = method.targets, list(family.lora_layers(network))
        if name != family.denoiser or not (chosen or method.init):
            return usual
        every = [path for path, layer in network.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
        # Only layers inside the blocks have a name in kohya's format.
        layers = [path for path in every if re.search(f"block|{family.spec.quantized_layers}", path)]
        if method.init and not chosen:
            file = self.file_class(on_this_machine(method.init, "method.init"), "method.init")
            exportable = every if family.spec.lora_prefix else layers
            return usual + [
                p for p in exportable if p not in usual and file.find(family.lora_places(name, p))
            ]
        if unknown := [end for end in chosen if not any(f".{path}".endswith(f".{end}") for path in layers)]:
            raise UserError(
                f"method.targets: no layer's name ends in {some(unknown)}. Try to_q, to_k, to_v, to_out.0."
            )
        convs = {
            path for path in family.lora_layers(network) if not re.search(family.spec.lora_targets, path)
        }
        return [
            path for path in layers if path in convs or any(f".{path}".endswith(f".{end}") for end in chosen)
        ]

    def start_from_files(self) -> None:
        if self.settings.init:
            self.load_file(on_this_machine(self.settings.init, "method.init"))

    @torch.no_grad()
    def load_file(self, path: Path) -> list[str]:
        """Returns the layers of a frozen conditioner that the file changes, and that are left as they are."""
        file = self.file_class(path, "method.init")
        for name, layer_path in self._layers:
            self._load_layer(file, name, layer_path)
        passed_over = file.pass_over(_CONDITIONER)
        if file.unused:
            raise UserError(
                f"method.init: {path} has tensors that this recipe would drop, such as "
                f"{some(sorted(file.unused), 2)}. {self._remedy(file.unused)}"
            )
        return passed_over

    def _load_layer(self, file: Any, name: str, path: str) -> None:
        raise NotImplementedError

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
            return f"This {spec.title} has no such layers. Use a {self.file_class.kind} that was made for it."
        return (
            f"They are of another model, or of layers outside {spec.title}'s blocks, which are not adapted. "
            f"Use a {self.file_class.kind} of its blocks alone."
        )
