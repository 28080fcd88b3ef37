"""A fully fine-tuned model, as a diffusers folder and as a single file."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import diffusers
import torch

from ...families import family_of
from ...families.base import Components
from ...methods import Trainable
from .base import Format, Weights


class _FullModel(Format):
    part = "full"

    def _components(self, weights: Weights) -> Components:
        self._cast({"largest": torch.stack([weight.abs().max() for weight in weights.values()])})
        family = family_of(self.family.model, self.recipe, torch.device("cpu"))
        components = family.load(family.model.components, self.dtype)
        Trainable(family, components).load(weights)
        return components

    def loaded_weights(self, pipeline: Any, weights: Weights) -> Weights:
        places = {name: name.partition(".") for name in weights}
        return {name: getattr(pipeline, part).get_parameter(path) for name, (part, _, path) in places.items()}


class Pipeline(_FullModel):
    def write(self, weights: Weights, path: Path) -> None:
        self.family.pipeline(self._components(weights)).save_pretrained(path)

    def open(self, path: Path, dtype: torch.dtype) -> Any:
        return diffusers.DiffusionPipeline.from_pretrained(path, torch_dtype=dtype).to(self.family.device)


class Checkpoint(_FullModel):
    def write(self, weights: Weights, path: Path) -> None:
        self._save(self._cast(self.family.single_file_tensors(self._components(weights))), path)

    def open(self, path: Path, dtype: torch.dtype) -> Any:
        return self.family.pipeline_from_single_file(str(path), dtype).to(self.family.device)
