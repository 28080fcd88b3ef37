"""What an export format has to say."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import torch
from safetensors.torch import save_file
from torch import Tensor

from ....configs.errors import UserError
from ....configs.recipe import Recipe
from ...families.base import Family
from ...methods import Trainable

Weights = Mapping[str, Tensor]


class Format(ABC):
    part: ClassVar[str]
    """The part of a method whose weights it holds."""
    default_dtype = torch.float16
    kind = ""
    """What `modelspec.architecture` ends in."""

    def __init__(self, family: Family, metadata: Mapping[str, str]) -> None:
        self.family, self.recipe = family, family.recipe
        self.dtype = self.dtype_for(self.recipe)
        self.metadata = {**metadata, **family.spec.export_metadata(family.model)}
        self.metadata["modelspec.architecture"] += self.kind

    @classmethod
    def dtype_for(cls, recipe: Recipe) -> torch.dtype:
        return getattr(torch, recipe.export.precision) if recipe.export.precision else cls.default_dtype

    @abstractmethod
    def write(self, weights: Weights, path: Path) -> None: ...

    def open(self, path: Path, dtype: torch.dtype) -> Any:
        """A fresh stock pipeline for `apply` to load the file into. It lacks what the file leaves alone."""
        encoders = self.family.encoders if self.recipe.method.changes_text else []
        return self.family.pipeline(self.family.load([self.family.denoiser, *encoders], dtype))

    def apply(self, pipeline: Any, path: Path) -> Trainable | None:
        """Load the export as a user would. Returns a method if the pipeline cannot feed it its inputs."""
        return None

    def loaded_weights(self, pipeline: Any, weights: Weights) -> Weights:
        """The pipeline's tensors that should now equal those of `weights`, under their names there."""
        return {}

    def _cast(self, tensors: Weights) -> dict[str, Tensor]:
        cast = {name: t.to("cpu", self.dtype, copy=True).contiguous() for name, t in tensors.items()}
        if any(cast[name].isinf().any() and tensors[name].isfinite().all() for name in cast):
            raise UserError(
                "export.precision: the weights are too large for float16. "
                'Use "float32", or if training went astray, lower train.learning_rate.'
            )
        return cast

    def _save(self, tensors: Weights, path: Path, **metadata: str) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        save_file(dict(tensors), path, {**self.metadata, "format": "pt", **metadata})
