"""A LoKr's file, with LyCORIS' keys. Both factors are whole and hold all of the scale, so it has no alpha."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ...methods.lokr import LoKr
from .base import Format, Weights
from .lora import model_hash


class LoKrFormat(Format):
    part = "lokr"
    kind = "/lora"

    def write(self, weights: Weights, path: Path) -> None:
        tensors = {}
        for name, factor in self._cast(weights).items():
            component, _, layer = name.partition(".")
            layer, _, leaf = layer.rpartition(".")
            tensors[f"{self.family.lokr_name(component, layer)}.{leaf}"] = factor
        self._save(tensors, path, sshs_model_hash=model_hash(tensors))

    def apply(self, pipeline: Any, path: Path) -> None:
        """Stock diffusers reads a LoKr for few families."""
        names = [self.family.denoiser, *self.family.encoders]
        LoKr(self.family, {name: found for name in names if (found := getattr(pipeline, name))}).load_file(
            path
        )
