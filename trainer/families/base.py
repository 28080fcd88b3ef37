"""What the loop, the sampler and the exporter ask of a family of models."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ...configs.recipe import Recipe
from ...data.models.description import BaseModelInfo
from ..pictures import Picture
from .components import ComponentReader, empty_network
from .layout import arrange

Networks = dict[str, Any]
"""Loaded components by name. Only those that the work at hand needs are present."""
Batch = dict[str, Tensor]


def split(batch: Batch, size: int) -> list[Batch]:
    starts = range(0, len(batch["latents"]), size)
    return [{name: tensor[start : start + size] for name, tensor in batch.items()} for start in starts]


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
    """Nothing here may read a tensor back to the host or draw a random number: it runs inside CUDA graphs.

    A batch holds `latents`, `noise`, `level` and `placement`; the text as `states` and `pooled`,
    or as `ids` and `ends`; and perhaps `mask`.
    """

    classes: ClassVar[dict[str, Any]]
    """Of each component."""
    siblings: ClassVar[tuple[tuple[str, ...], ...]] = ()
    """The ends of the paths of layers that read one input, in the order in which they are called."""
    text_readers: ClassVar[tuple[str, ...]] = ()
    """The ends of the paths of all layers that read the denoiser's `encoder_hidden_states` unchanged."""
    kohya_module = "networks.lora"
    """The module of sd-scripts that reads this family's LoRA files."""

    def __init__(self, model: BaseModelInfo, recipe: Recipe, device: torch.device) -> None:
        self.model, self.recipe, self.device = model, recipe, device
        self.denoiser, self.encoders = model.family.denoiser, model.family.encoders

    def load(self, names: Iterable[str], dtype: torch.dtype, *, joined: bool = False) -> Networks:
        """Frozen, on the device. `joined` lays the layers out for fusion."""
        return {name: self._load(name, dtype, joined) for name in names}

    def _load(self, name: str, dtype: torch.dtype, joined: bool) -> nn.Module:
        float8 = self.recipe.train.float8 and name == self.denoiser
        component = self.model.components[name]
        network = empty_network(self.classes[name], name, component)
        with ComponentReader(network, name, component) as reader:
            self._arrange(network, joined, float8, lambda path: reader.load(path, dtype, torch.device("cpu")))
            reader.load("", dtype, self.device)
        return network.eval().to(self.device)

    def placed(self, network: nn.Module, *, joined: bool, float8: bool) -> nn.Module:
        """Lay out a network that has its weights, as `load` would."""
        self._arrange(network, joined, float8, lambda path: None)
        return network.eval().to(self.device)

    def _arrange(self, network: nn.Module, joined: bool, float8: bool, read: Callable[[str], None]) -> None:
        network.requires_grad_(False)
        if joined or float8:
            groups = (self.siblings, self.text_readers) if joined else ((), ())
            arrange(network, self.device, *groups, float8=float8, read=read)

    def starting_noise(self, pictures: Sequence[Picture]) -> Tensor:
        """What a stock pipeline draws from a CPU generator with each picture's seed."""
        height, width = (side // self.model.downscale for side in (pictures[0].height, pictures[0].width))
        generators = (torch.Generator().manual_seed(picture.seed) for picture in pictures)
        shape = (self.model.latent_channels, height, width)
        noise = [torch.randn(shape, generator=generator) for generator in generators]
        return torch.stack(noise).to(self.device)

    def encode_tokens(self, networks: Networks, tokens: Sequence[tuple[np.ndarray, np.ndarray]]) -> Batch:
        """Of texts with as many chunks, as `Tokenizers.encode` gives them."""
        ids, ends = (torch.from_numpy(np.stack(arrays)) for arrays in zip(*tokens, strict=True))
        return self.encode_text(networks, ids.to(self.device), ends.to(self.device))

    @abstractmethod
    def encode_text(self, networks: Networks, ids: Tensor, ends: Tensor) -> Batch:
        """From ids [B, encoders, chunks, 77] and the ends of their first chunks [B, encoders]."""

    @abstractmethod
    def predict(self, networks: Networks, noisy: Tensor, timesteps: Tensor, conditions: Batch) -> Tensor: ...

    @abstractmethod
    def prediction(self, networks: Networks, batch: Batch) -> Tensor:
        """The denoiser's output for the batch's latents, noised to its level."""

    @abstractmethod
    def loss(self, networks: Networks, batch: Batch, *, weighted: bool = True) -> Tensor:
        """For each sample."""

    @abstractmethod
    def sample(self, networks: Networks, pictures: Sequence[Picture], conditions: Batch) -> Tensor:
        """The latents of pictures with one size, guidance and number of steps.

        `conditions` hold the negative prompts' rows, then the prompts'.
        """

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
        """What the stock pipeline makes of a prompt. Needed by families whose text encoding can train."""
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
