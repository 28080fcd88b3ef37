"""What the loop, the sampler and the exporter ask of a family of models."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from ...configs.recipe import Recipe
from ...data.models.description import BaseModelInfo
from ..pictures import Picture
from .components import load_component

Networks = dict[str, Any]
"""Loaded components by name. Only those that the work at hand needs are present."""
Batch = dict[str, Tensor]


class KohyaPlace(NamedTuple):
    """Where a layer's LoRA lies in a kohya file."""

    name: str
    position: int = 0
    rows: tuple[int, ...] = ()
    """If several layers are fused under that name, the outputs of each."""

    @property
    def own_rows(self) -> slice:
        return slice(sum(self.rows[: self.position]), sum(self.rows[: self.position + 1]) or None)


class Family(ABC):
    """A batch holds `latents`, `noise`, `level` and `placement`; the text as `states` and `pooled`, or as
    `ids` and `ends`; and perhaps `mask`. Nothing here may read a tensor back to the host or draw a random
    number, since it runs inside CUDA graphs.
    """

    classes: ClassVar[dict[str, Any]]
    """Of each component."""

    def __init__(self, model: BaseModelInfo, recipe: Recipe, device: torch.device) -> None:
        self.model, self.recipe, self.device = model, recipe, device
        self.denoiser, self.encoders = model.family.denoiser, model.family.encoders

    def load(self, names: Iterable[str], dtype: torch.dtype) -> Networks:
        """Frozen, on the device."""
        return {name: self._load(name, dtype).requires_grad_(False).eval().to(self.device) for name in names}

    def _load(self, name: str, dtype: torch.dtype) -> nn.Module:
        return load_component(self.classes[name], name, self.model.components[name], dtype, self.device)

    def starting_noise(self, picture: Picture) -> Tensor:
        """What a stock pipeline draws from a CPU generator with the picture's seed."""
        size = (picture.height // self.model.downscale, picture.width // self.model.downscale)
        generator = torch.Generator().manual_seed(picture.seed)
        return torch.randn((1, self.model.latent_channels, *size), generator=generator).to(self.device)

    @abstractmethod
    def encode_text(self, networks: Networks, ids: Tensor, ends: Tensor) -> Batch:
        """From ids [B, encoders, chunks, 77] and the ends of their first chunks [B, encoders]."""

    @abstractmethod
    def predict(self, networks: Networks, noisy: Tensor, timesteps: Tensor, conditions: Batch) -> Tensor: ...

    @abstractmethod
    def loss(self, networks: Networks, batch: Batch, *, weighted: bool = True) -> Tensor:
        """For each sample."""

    @abstractmethod
    def sample(self, networks: Networks, picture: Picture, conditions: Batch) -> Tensor:
        """The picture's latents. `conditions` hold the negative prompt's row, then the prompt's."""

    @abstractmethod
    def pipeline(self, networks: Networks) -> Any:
        """The stock diffusers pipeline around these components."""

    @abstractmethod
    def lora_layers(self, name: str, network: nn.Module) -> Iterator[str]:
        """The layers of a component that a LoRA adapts unless the recipe says otherwise."""

    @abstractmethod
    def kohya_place(self, component: str, path: str) -> KohyaPlace: ...

    @abstractmethod
    def metadata(self) -> dict[str, str]:
        """`ss_*` and `modelspec.*` entries that tell a UI which base model a file is for."""

    @property
    def stock_reads_kohya(self) -> bool:
        return True

    def stock_conditions(self, pipeline: Any, prompt: str) -> Batch:
        """What the stock pipeline makes of a prompt. Needed by families whose text encoding can be
        trained.
        """
        raise NotImplementedError

    def stock_sample(self, pipeline: Any, picture: Picture) -> Tensor:
        raise NotImplementedError

    def single_file_tensors(self, networks: Networks) -> dict[str, Tensor]:
        """The whole model under its original names. Needed by families that allow full fine-tuning."""
        raise NotImplementedError

    def pipeline_from_single_file(self, path: str, dtype: torch.dtype) -> Any:
        raise NotImplementedError

    def scaled(self, latents: Tensor) -> Tensor:
        config = self.model.components["vae"].config
        return (latents - (config.get("shift_factor") or 0)) * config.get("scaling_factor", 0.18215)

    def unscaled(self, latents: Tensor) -> Tensor:
        config = self.model.components["vae"].config
        return latents / config.get("scaling_factor", 0.18215) + (config.get("shift_factor") or 0)
