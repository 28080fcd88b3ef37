"""A fully fine-tuned model, as a diffusers folder and as a single file."""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import Any

import diffusers
import torch

from ....configs.locations import PICKLES
from ...families import family_of
from ...families.base import Components, Family
from ...methods import Trainable
from ...weights.reader import empty_network
from .base import Format, Weights


class _FullModel(Format):
    part = "full"

    @property
    def _on_host(self) -> Family:
        return family_of(self.family.model, self.recipe, torch.device("cpu"))

    def _components(self, weights: Weights) -> Components:
        """A flow model's denoiser alone: its text encoders are large, and never change."""
        family = self._on_host
        if family.spec.is_flow:
            denoiser = empty_network(family.model, family.denoiser)
            own = {name.partition(".")[2]: weight for name, weight in self._cast(weights).items()}
            denoiser.load_state_dict(own, assign=True)
            return {family.denoiser: denoiser}
        self._cast({"largest": torch.stack([weight.abs().max() for weight in weights.values()])})
        components = family.load(family.model.components, self.dtype)
        Trainable(family, components).load(weights)
        return components

    def loaded_weights(self, pipeline: Any, weights: Weights) -> Weights:
        places = {name: name.partition(".") for name in weights}
        return {name: getattr(pipeline, part).get_parameter(path) for name, (part, _, path) in places.items()}


class Pipeline(_FullModel):
    def write(self, weights: Weights, path: Path) -> None:
        family, components = self.family, self._components(weights)
        if family.spec.is_flow:
            self._copy_frozen_parts(path)
            components[family.denoiser].save_pretrained(path / family.denoiser)
        else:
            family.pipeline(components).save_pretrained(path)

    def _copy_frozen_parts(self, path: Path) -> None:
        """As they are: a loaded text encoder lacks the layers that training has no use for."""
        model, base = self.family.model, Path(self.family.model.folder)
        frozen = [component for name, component in model.components.items() if name != self.family.denoiser]
        folders = [
            *(component.folder for component in frozen),
            *model.tokenizers.values(),
            f"{base}/scheduler",
        ]
        files = [file for folder in folders for file in Path(folder).glob("*.*")]
        files = [file for file in files if not file.name.endswith((".safetensors", *PICKLES))]
        files += [Path(file) for component in frozen for file in component.files]
        for file in (*base.glob("*model_index.json"), *files):
            (copy := path / file.relative_to(base)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)

    def open(self, path: Path, dtype: torch.dtype) -> Any:
        family, name = self.family, self.family.denoiser
        if not family.spec.is_flow:
            return diffusers.DiffusionPipeline.from_pretrained(path, torch_dtype=dtype).to(family.device)
        denoiser = diffusers.AutoModel.from_pretrained(str(path), subfolder=name, torch_dtype=dtype)
        return family.pipeline({name: family.placed(name, denoiser, fused=False)})


class Checkpoint(_FullModel):
    def write(self, weights: Weights, path: Path) -> None:
        self._save(self._cast(self._on_host.single_file_tensors(self._components(weights))), path)

    def open(self, path: Path, dtype: torch.dtype) -> Any:
        return self.family.pipeline_from_single_file(str(path), dtype).to(self.family.device)
