"""What the loop, the sampler and the exporter ask of a family of models."""

from __future__ import annotations

import functools
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from ...configs.errors import UserError, some
from ...configs.recipe import Recipe
from ...models.families.spec import renamed_back
from ...models.info import BaseModelInfo
from ..protocol.samples import SampleRequest
from ..timeline import timed
from ..weights.layout import arrange
from ..weights.lora_files import KohyaPlace, LoraFile, LoraLayer
from ..weights.quantized import LAYERS, Int8WeightLinear, QuantizedLinear
from ..weights.reader import BlankReader, ComponentReader, empty_network
from .vae import VaeAdapter

Components = dict[str, Any]
"""Loaded components by name. Only those that the work at hand needs are present."""
Batch = dict[str, Tensor]
Predict = Callable[[Tensor, Tensor, Batch], Tensor]
"""`Family.predict` on some components."""


def named_references(latents: Iterable[Tensor]) -> Batch:
    return {f"reference_{number}": each for number, each in enumerate(latents)}


def references_in(batch: Batch) -> list[Tensor]:
    return [batch[name] for number in range(len(batch)) if (name := f"reference_{number}") in batch]


def conditioning_in(batch: Batch) -> Batch:
    """The images that guide it: its control, or its references."""
    return {"control": batch["control"]} if "control" in batch else named_references(references_in(batch))


def split(batch: Batch, size: int) -> list[Batch]:
    starts = range(0, len(batch["latents"]), size)
    return [{name: tensor[start : start + size] for name, tensor in batch.items()} for start in starts]


class Family(ABC):
    """A family's side in torch. `loss` runs inside CUDA graphs: it may neither read back nor draw numbers.

    A batch holds `latents`, `noise`, the timestep's `quantile` and SDXL's `time_ids`; perhaps a loss `mask`,
    a `control`, the latents `reference_0` and so on, or a `target` in place of the usual one; and the text as
    `prompt_embeds`, with `pooled` or `prompt_mask`, or else as `ids` and `eos_positions`. It has an entry
    `all_attended` if attention needs no mask.
    """

    vae_adapter: ClassVar[type[VaeAdapter]] = VaeAdapter

    def __init__(self, model: BaseModelInfo, recipe: Recipe, device: torch.device) -> None:
        self.model, self.recipe, self.device, self.spec = model, recipe, device, model.family
        self.denoiser, self.encoders = self.spec.denoiser, self.spec.encoders
        self.text = self.spec.text(model, recipe)
        self.vae = self.vae_adapter(model)

    def load(
        self, names: Iterable[str], dtype: torch.dtype, *, fused: bool = False, training: bool = False
    ) -> Components:
        """Load components, frozen and on the device.

        `fused` lays their layers out for fusion, and `training` merges the training adapter in.
        """
        return {name: self._load(name, dtype, fused, training) for name in names}

    @timed("loading")
    def _load(self, name: str, dtype: torch.dtype, fused: bool, training: bool) -> nn.Module:
        network = empty_network(self.model, name)
        merged = self.training_adapter(network) if training and name == self.denoiser else {}
        reader = (
            BlankReader(network)
            if self.model.is_blank
            else ComponentReader(network, self.model, name, merged)
        )
        with reader:
            self._arrange(name, network, fused, lambda path: reader.load(path, dtype, torch.device("cpu")))
            reader.load("", dtype, self.device)
        return network.eval().to(self.device)

    def training_adapter(self, denoiser: nn.Module) -> dict[str, LoraLayer]:
        """The training adapter's layers, by the names of the weights that they change."""
        if not (adapter := self.model.training_adapter):
            return {}
        file, found = LoraFile(adapter.files[0], "model.training_adapter"), {}
        for path, module in denoiser.named_modules():
            if isinstance(module, nn.Linear | nn.Conv2d):
                found[f"{path}.weight"] = file.take(
                    self.denoiser, self.lora_places(self.denoiser, path), module.weight.shape
                )
        if file.unused:
            raise UserError(
                f"model.training_adapter: {adapter.files[0]} has tensors that this {self.spec.title} has no "
                f"layer for, such as {some(sorted(file.unused), 2)}. Use a LoRA of its denoiser alone."
            )
        return {name: layer for name, layer in found.items() if layer}

    def placed(self, name: str, network: nn.Module, *, fused: bool) -> nn.Module:
        """Lay out a component that has its weights, as `load` would."""
        self._arrange(name, network, fused, lambda path: None)
        return network.eval().to(self.device)

    def _arrange(self, name: str, network: nn.Module, fused: bool, read: Callable[[str], None]) -> None:
        network.requires_grad_(False)
        kind: type[QuantizedLinear] | None = None
        if name == self.denoiser:  # the few layers outside its blocks are small, and all passes through them
            kind, paths = LAYERS.get(self.recipe.train.quantization or ""), self.spec.quantized_layers
        elif name in self.spec.quantized_encoders(self.recipe):
            kind, paths = Int8WeightLinear, ""

        def quantized(path: str) -> type[QuantizedLinear] | None:
            return kind if kind and re.search(paths, path) else None

        if fused or kind:
            arrange(network, self.device, self.spec, fuse=fused, quantized=quantized, read=read)

    def blocks(self, denoiser: Any) -> list[nn.Module]:
        """Its repeated blocks, which are compiled one by one, and sharded one by one."""
        kinds = denoiser._repeated_blocks or denoiser._no_split_modules  # Cosmos declares only the second
        return [block for block in denoiser.modules() if type(block).__name__ in kinds]

    def starting_noise(self, requests: Sequence[SampleRequest]) -> Tensor:
        """What a stock pipeline draws from a CPU generator with each request's seed."""
        height, width = (
            side // self.model.vae_scale_factor for side in (requests[0].height, requests[0].width)
        )
        generators = (torch.Generator().manual_seed(request.seed) for request in requests)
        shape = (self.model.latent_channels, height, width)
        noise = [torch.randn(shape, generator=generator) for generator in generators]
        return torch.stack(noise).to(self.device)

    def encode_tokens(self, components: Components, tokens: Sequence[tuple[np.ndarray, np.ndarray]]) -> Batch:
        """Run the text encoders on captions of one length, as `TextSpec.encode` gives them."""
        ids, eos_positions = (torch.from_numpy(np.stack(arrays)) for arrays in zip(*tokens, strict=True))
        return self.encode_text(components, ids.to(self.device), eos_positions.to(self.device))

    @abstractmethod
    def encode_text(self, components: Components, ids: Tensor, eos_positions: Tensor) -> Batch:
        """Encode ids [B, encoders, chunks, length], whose first chunks end at [B, encoders]."""

    def encode_with_images(self, components: Components, text: str, images: Sequence[np.ndarray]) -> Batch:
        """A batch of one. Needed by families whose text encoder sees the references."""
        raise NotImplementedError

    @abstractmethod
    def predict(
        self, components: Components, noisy: Tensor, timesteps: Tensor, conditions: Batch
    ) -> Tensor: ...

    @abstractmethod
    def prediction(self, components: Components, batch: Batch) -> Tensor:
        """The denoiser's output for the batch's latents, noised to its timesteps."""

    def marked_if_all_attended(self, batch: Batch) -> Batch:
        """Even a mask that hides nothing rules out flash attention, and a pass may not read it."""
        if (mask := batch.get("prompt_mask")) is None:
            return batch
        needs_mask = self.text.attended_length(int(mask.sum(1).min())) < mask.shape[1]
        return batch if needs_mask else batch | {"all_attended": mask.new_ones(len(mask))}

    def with_text(self, components: Components, batch: Batch) -> Batch:
        """The batch with its `ids`, if it has any, encoded."""
        if "ids" not in batch:
            return batch
        return batch | self.encode_text(components, batch["ids"], batch["eos_positions"])

    @abstractmethod
    def loss(self, components: Components, batch: Batch, *, weighted: bool = True) -> Tensor:
        """The training loss of each sample."""

    @abstractmethod
    def denoise(self, predict: Predict, requests: Sequence[SampleRequest], conditions: Batch) -> Tensor:
        """Sample the latents of requests with one size, guidance and number of steps.

        `conditions` hold the negative prompts' rows, then the prompts'.
        """

    def sample(self, components: Components, requests: Sequence[SampleRequest], conditions: Batch) -> Tensor:
        """`denoise`, with eager passes."""
        return self.denoise(functools.partial(self.predict, components), requests, conditions)

    @abstractmethod
    def pipeline(self, components: Components) -> Any:
        """The stock diffusers pipeline around these components."""

    def lora_layers(self, network: nn.Module) -> Iterator[str]:
        """The layers of a component that a LoRA adapts unless the recipe says otherwise."""
        patterns = [self.spec.lora_targets]
        if self.recipe.method.conv:
            patterns.append(self.spec.conv_targets)
        for path, module in network.named_modules():
            if isinstance(module, nn.Linear | nn.Conv2d) and re.search("|".join(patterns), path):
                yield path

    def kohya_place(self, component: str, path: str) -> KohyaPlace:
        place = self.original_place(path)
        return place._replace(name=f"lora_unet_{place.name}".replace(".", "_"))

    def shared_name(self, component: str, path: str) -> str:
        """For a family with a `lora_prefix`: the name of a layer that both ComfyUI and diffusers read."""
        prefix = self.spec.lora_prefix
        return prefix + (path if prefix == f"{component}." else self.original_place(path).name)

    def lokr_name(self, component: str, path: str) -> str:
        """The name under which ComfyUI applies a change to that layer alone."""
        if self.spec.lora_prefix:
            return self.shared_name(component, path)
        return self.kohya_place(component, path).name

    def sd_scripts_name(self, path: str) -> str:
        """The name of a layer of the denoiser in the LoRA files of sd-scripts and musubi-tuner."""
        return self.kohya_place(self.denoiser, path).name

    def original_place(self, path: str) -> KohyaPlace:
        """The name of a layer of the denoiser in the original code, which is ComfyUI's too."""
        return KohyaPlace(renamed_back(path, self.spec.original_names))

    def lora_places(self, component: str, path: str) -> Iterator[KohyaPlace]:
        """Every name under which a LoRA file may have a layer."""
        yield self.kohya_place(component, path)
        yield KohyaPlace(f"lora_{component}_{path}".replace(".", "_"))
        yield from (KohyaPlace(f"{component}.{inner}{path}") for inner in ("", "text_model."))
        if component == self.denoiser:
            yield KohyaPlace(f"lora_unet_{path}".replace(".", "_"))
            for place in (self.original_place(path), KohyaPlace(path)):
                for prefix in ("diffusion_model.", "net.", f"{component}.", ""):
                    yield place._replace(name=prefix + place.name)

    @property
    def stock_reads_kohya(self) -> bool:
        return True

    def stock_conditions(self, pipeline: Any, prompt: str) -> Batch:
        """What the stock pipeline makes of a prompt. Needed by families whose text encoding can train."""
        raise NotImplementedError

    def stock_sample(self, pipeline: Any, request: SampleRequest) -> Tensor:
        raise NotImplementedError

    @abstractmethod
    def single_file_tensors(self, components: Components) -> dict[str, Tensor]:
        """The model as the UIs load it from one file, under its original names."""

    @abstractmethod
    def pipeline_from_single_file(self, path: str, dtype: torch.dtype) -> Any: ...
