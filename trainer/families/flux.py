"""FLUX.1: a transformer on packed latents and T5 text, predicting the flow from picture to noise."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import diffusers
import numpy as np
import torch
import transformers
from torch import Tensor, nn
from torch.nn.functional import pixel_shuffle, pixel_unshuffle

from ...data.models.flux import DOUBLE_BLOCK, SINGLE_BLOCK
from .. import objectives
from ..pictures import Picture
from .base import Batch, Family, KohyaPlace, Networks

_TRAINING_GUIDANCE = 1.0


class Flux(Family):
    classes: ClassVar[dict[str, Any]] = {
        "transformer": diffusers.FluxTransformer2DModel,
        "vae": diffusers.AutoencoderKL,
        "text_encoder": transformers.CLIPTextModel,
        "text_encoder_2": transformers.T5EncoderModel,
    }
    siblings = (DOUBLE_BLOCK["img_attn.qkv"], DOUBLE_BLOCK["txt_attn.qkv"])
    kohya_module = "networks.lora_flux"

    @property
    def _width(self) -> int:
        config = self.model.components["transformer"].config
        return config["attention_head_dim"] * config["num_attention_heads"]

    @property
    def stock_reads_kohya(self) -> bool:
        return self._width == 3072  # its converter has the real model's width written into it

    def encode_text(self, networks: Networks, ids: Tensor, ends: Tensor) -> Batch:
        states = networks["text_encoder_2"](ids[:, 1, 0, : self.recipe.captions.max_tokens]).last_hidden_state
        return {"states": states, "pooled": networks["text_encoder"](ids[:, 0, 0, :77]).pooler_output}

    def predict(self, networks: Networks, noisy: Tensor, timesteps: Tensor, conditions: Batch) -> Tensor:
        packed, states = pixel_unshuffle(noisy, 2), conditions["states"]
        axes = [torch.arange(side, device=noisy.device) for side in packed.shape[2:]]
        rows, columns = torch.meshgrid(*axes, indexing="ij")
        in_training = torch.full((len(noisy),), _TRAINING_GUIDANCE, device=noisy.device)
        guidance = conditions.get("guidance", in_training)
        flow = networks["transformer"](
            hidden_states=packed.flatten(2).transpose(1, 2),
            timestep=timesteps / 1000,
            guidance=guidance if self.model.takes_guidance else None,
            encoder_hidden_states=states,
            pooled_projections=conditions["pooled"],
            img_ids=torch.stack([torch.zeros_like(rows), rows, columns], -1).flatten(0, 1).float(),
            txt_ids=torch.zeros(states.shape[1], 3, device=noisy.device),
        ).sample
        return pixel_shuffle(flow.transpose(1, 2).reshape(packed.shape), 2)

    def _shift(self, latents: Tensor) -> float:
        """Larger pictures need more noise to hide as much."""
        config = self.model.scheduler
        if not config.get("use_dynamic_shifting"):
            return config.get("shift", 1.0)
        tokens = config.get("base_image_seq_len", 256), config.get("max_image_seq_len", 4096)
        exponents = config.get("base_shift", 0.5), config.get("max_shift", 1.15)
        return objectives.flow_shift(latents[0, 0].numel() // 4, tokens, exponents)

    def prediction(self, networks: Networks, batch: Batch) -> Tensor:
        latents, limits = batch["latents"], self.recipe.train.timestep_range
        sigma = objectives.flow_sigma(batch["level"], self._shift(latents), limits)
        noisy = torch.lerp(latents, batch["noise"], sigma[:, None, None, None])
        return self.predict(networks, noisy, 1000 * sigma, batch)

    def loss(self, networks: Networks, batch: Batch, *, weighted: bool = True) -> Tensor:
        predicted = self.prediction(networks, batch)
        return objectives.squared_error(predicted, batch["noise"] - batch["latents"], batch.get("mask"))

    def sample(self, networks: Networks, pictures: Sequence[Picture], conditions: Batch) -> Tensor:
        latents, scheduler = self.starting_noise(pictures), self._scheduler()
        count, steps, guidance = len(pictures), pictures[0].steps, pictures[0].guidance
        sigmas = np.linspace(1, 1 / steps, steps)
        scheduler.set_timesteps(sigmas=sigmas, mu=math.log(self._shift(latents)), device=self.device)
        # dev was distilled to take guidance as an input; the others need a second pass to have any.
        passes = 1 if self.model.takes_guidance or guidance <= 1 else 2
        conditions = {name: tensor[-passes * count :] for name, tensor in conditions.items()}
        conditions["guidance"] = torch.full((passes * count,), guidance, device=self.device)
        for timestep in scheduler.timesteps:
            noisy = latents.repeat(passes, 1, 1, 1)
            flow = self.predict(networks, noisy, timestep.expand(len(noisy)), conditions).float()
            guided = flow[:count] + guidance * (flow[-count:] - flow[:count])
            latents = scheduler.step(guided, timestep, latents).prev_sample
        return latents

    def _scheduler(self) -> Any:
        return diffusers.FlowMatchEulerDiscreteScheduler.from_config(self.model.scheduler)

    def pipeline(self, networks: Networks) -> Any:
        parts = {name: networks.get(name) for name in self.model.components}
        return diffusers.FluxPipeline(**parts, scheduler=self._scheduler(), tokenizer=None, tokenizer_2=None)

    def lora_layers(self, name: str, network: nn.Module) -> Iterator[str]:
        linears = (path for path, module in network.named_modules() if isinstance(module, nn.Linear))
        return (path for path in linears if "transformer_blocks." in path and ".norm" not in path)

    def kohya_place(self, component: str, path: str) -> KohyaPlace:
        single, block, layer = re.findall(r"(single_)?transformer_blocks\.(\d+)\.(.+)", path)[0]
        originals = SINGLE_BLOCK if single else DOUBLE_BLOCK
        name, members = next(item for item in originals.items() if layer in item[1])
        widths = tuple(self._width * (4 if member == "proj_mlp" else 1) for member in members)
        stem = f"lora_unet_{single or 'double_'}blocks_{block}_{name}".replace(".", "_")
        return KohyaPlace(stem, members.index(layer), widths if len(members) > 1 else ())

    def metadata(self) -> dict[str, str]:
        version = "dev" if self.model.takes_guidance else "schnell"
        return {"ss_base_model_version": "flux1", "modelspec.architecture": f"flux-1-{version}"}
