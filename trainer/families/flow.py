"""The loss and the sampler of every flow-matching model."""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import diffusers
import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ...models.families.spec import renamed_back
from ...models.files.components import Component
from .. import objectives
from ..protocol.samples import SampleRequest
from .base import Batch, Components, Family, Predict


def patch_positions(packed: Tensor) -> Tensor:
    """(0, row, column) of each patch of packed latents, as [patches, 3]."""
    axes = [torch.arange(side, device=packed.device) for side in packed.shape[2:]]
    rows, columns = torch.meshgrid(*axes, indexing="ij")
    return torch.stack([torch.zeros_like(rows), rows, columns], -1).flatten(0, 1).float()


def rotations(positions: Tensor, widths: Sequence[int], theta: float) -> Tensor:
    """RoPE's complex factors for positions [..., axes]. The models' own tables are made on the host."""
    rates = (theta ** -(torch.arange(0, width, 2, device=positions.device) / width) for width in widths)
    angles = torch.cat([positions[..., axis, None] * own for axis, own in enumerate(rates)], -1)
    return torch.polar(torch.ones_like(angles), angles)


def through_blocks(model: Any, blocks: Any, tokens: Tensor, *arguments: object) -> Tensor:
    """For a forward pass of our own, with the model's gradient checkpointing."""
    recomputes = model.gradient_checkpointing and torch.is_grad_enabled()
    for block in blocks:
        tokens = (
            model._gradient_checkpointing_func(block, tokens, *arguments)
            if recomputes
            else block(tokens, *arguments)
        )
    return tokens


class FlowFamily(Family):
    """A subclass gives `encode_text` and `predict`, and overrides the conventions in which it differs."""

    velocity_sign = 1
    """1 if the denoiser predicts noise − latents, and -1 for latents − noise."""

    def model_time(self, timesteps: Tensor) -> Tensor:
        """The time argument that `predict` gets, for the scheduler's timesteps of 1000σ."""
        return timesteps / 1000

    def shift(self, latents: Tensor) -> float:
        """Sampling's shift of σ toward noise, as larger images need more of it to hide as much."""
        config = self.model.scheduler
        if not config.get("use_dynamic_shifting"):
            return config.get("shift", 1.0)
        tokens = config.get("base_image_seq_len", 256), config.get("max_image_seq_len", 4096)
        exponents = config.get("base_shift", 0.5), config.get("max_shift", 1.15)
        return objectives.flow_shift(latents[0, 0].numel() // self.spec.patch**2, tokens, exponents)

    def _velocity(self, predict: Predict, noisy: Tensor, timesteps: Tensor, conditions: Batch) -> Tensor:
        predicted = predict(noisy, self.model_time(timesteps), conditions)
        return predicted if self.velocity_sign > 0 else -predicted

    def prediction(self, components: Components, batch: Batch) -> Tensor:
        latents, train = batch["latents"], self.recipe.train
        sigma = objectives.flow_sigma(
            batch["quantile"],
            train.shift or self.shift(latents),
            train.timestep_range,
            train.timestep_distribution,
        )
        noisy = torch.lerp(latents, batch["noise"], sigma[:, None, None, None])
        return self._velocity(functools.partial(self.predict, components), noisy, 1000 * sigma, batch)

    def loss(self, components: Components, batch: Batch, *, weighted: bool = True) -> Tensor:
        predicted = self.prediction(components, batch)
        target = batch["target"] if "target" in batch else batch["noise"] - batch["latents"]
        return objectives.squared_error(predicted, target, batch.get("mask"))

    def denoise(self, predict: Predict, requests: Sequence[SampleRequest], conditions: Batch) -> Tensor:
        latents, scheduler = self.starting_noise(requests), self._scheduler()
        count, steps, guidance = len(requests), requests[0].steps, requests[0].guidance
        sigmas = np.linspace(1, 1 / steps, steps)
        if steps == 1:  # stretching its one noise level to the terminal one gives NaN
            scheduler.register_to_config(shift_terminal=None)
        scheduler.set_timesteps(sigmas=sigmas, mu=math.log(self.shift(latents)), device=self.device)
        passes = self.model.guidance_passes(guidance)
        conditions = self.marked_if_all_attended({n: t[-passes * count :] for n, t in conditions.items()})
        conditions["guidance"] = torch.full((passes * count,), guidance, device=self.device)
        for timestep, next_timestep in itertools.pairwise(pad(scheduler.timesteps, (0, 1))):
            noisy = latents.repeat(passes, 1, 1, 1)
            conditions["next_timesteps"] = self.model_time(next_timestep).repeat(len(noisy))
            flow = self._velocity(predict, noisy, timestep.expand(len(noisy)), conditions).float()
            guided = flow[:count] + guidance * (flow[-count:] - flow[:count])
            latents = scheduler.step(guided, timestep, latents).prev_sample
        return latents

    def _scheduler(self) -> Any:
        return diffusers.FlowMatchEulerDiscreteScheduler.from_config(self.model.scheduler)

    def original_name(self, name: str) -> str:
        """The name of the original tensor that holds a parameter of the denoiser."""
        path, _, leaf = name.rpartition(".")
        place = self.original_place(path)
        return f"{place.name}.{leaf}" if place.rows else renamed_back(name, self.spec.original_names)

    def single_file_tensors(self, components: Components) -> dict[str, Tensor]:
        """The denoiser alone. Its tensors are joined by the table that reading them cuts them by."""
        denoiser = components[self.denoiser]
        runs: dict[str, dict[int, Tensor]] = defaultdict(dict)
        weights = dict(denoiser.named_parameters())
        places = self.spec.denoiser_tensors(set(map(self.original_name, weights)), denoiser.config)
        assert places
        for name, weight in weights.items():
            rows = places[name].rows or (slice(None),)
            for own, part in zip(rows, weight.detach().chunk(len(rows)), strict=True):
                runs[self.spec.denoiser_prefix + places[name].name][own.start or 0] = part
        return {
            name: torch.cat([parts[start] for start in sorted(parts)]) if len(parts) > 1 else parts[0]
            for name, parts in runs.items()
        }

    def pipeline_from_single_file(self, path: str, dtype: torch.dtype) -> Any:
        """With Safelight's own reader, as diffusers' converters know only the real models' sizes."""
        config = self.model.components[self.denoiser].config
        denoiser = Component(folder="", config=config, files=(path,), prefix=self.spec.denoiser_prefix)
        model = self.model.model_copy(
            update={"components": self.model.components | {self.denoiser: denoiser}}
        )
        return self.pipeline(type(self)(model, self.recipe, self.device).load([self.denoiser], dtype))

    def pipeline(self, components: Components) -> Any:
        parts = {name: components.get(name) for name in self.model.components}
        tokenizers = dict.fromkeys(map(self.spec.tokenizer_subfolder, self.encoders))
        return getattr(diffusers, self.spec.pipeline)(**parts, **tokenizers, scheduler=self._scheduler())
