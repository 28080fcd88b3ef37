"""A fully fine-tuned model, as a diffusers folder and as a single file."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import diffusers
import torch

from ..families import family_of
from ..families.base import Networks
from ..methods import Method
from .base import Format, Weights


class _Whole(Format):
    part = "full"

    def _networks(self, weights: Weights) -> Networks:
        self._cast({"largest": torch.stack([weight.abs().max() for weight in weights.values()])})
        family = family_of(self.family.model, self.recipe, torch.device("cpu"))
        networks = family.load(family.model.components, self.dtype)
        Method(family, networks).load(weights)
        return networks

    def loaded_weights(self, pipeline: Any, weights: Weights) -> Weights:
        places = {name: name.partition(".") for name in weights}
        return {name: getattr(pipeline, part).get_parameter(path) for name, (part, _, path) in places.items()}


class Pipeline(_Whole):
    def write(self, weights: Weights, path: Path) -> None:
        self.family.pipeline(self._networks(weights)).save_pretrained(path)

    def open(self, path: Path, dtype: torch.dtype) -> Any:
        return diffusers.DiffusionPipeline.from_pretrained(path, torch_dtype=dtype).to(self.family.device)


class Checkpoint(_Whole):
    def write(self, weights: Weights, path: Path) -> None:
        self._save(self._cast(self.family.single_file_tensors(self._networks(weights))), path)

    def open(self, path: Path, dtype: torch.dtype) -> Any:
        return self.family.pipeline_from_single_file(str(path), dtype).to(self.family.device)
