"""FLUX.1: a transformer on packed latents and T5 text, predicting the flow from image to noise."""

from __future__ import annotations

import re

import torch
from torch import Tensor
from torch.nn.functional import pixel_shuffle, pixel_unshuffle

from ...models.families.flux import DOUBLE_BLOCK, OUTSIDE_BLOCKS, SINGLE_BLOCK, FluxSpec
from .base import Batch, Components, KohyaPlace
from .flow import FlowFamily, patch_positions

_TRAINING_GUIDANCE = 1.0


class Flux(FlowFamily):
    @property
    def _width(self) -> int:
        return FluxSpec.width(self.model.components["transformer"].config)

    @property
    def stock_reads_kohya(self) -> bool:
        return self._width == 3072  # its converter has the real model's width written into it

    def encode_text(self, components: Components, ids: Tensor, eos_positions: Tensor) -> Batch:
        prompt_embeds = components["text_encoder_2"](
            ids[:, 1, 0, : self.recipe.captions.max_tokens]
        ).last_hidden_state
        return {
            "prompt_embeds": prompt_embeds,
            "pooled": components["text_encoder"](ids[:, 0, 0, :77]).pooler_output,
        }

    def predict(self, components: Components, noisy: Tensor, timesteps: Tensor, conditions: Batch) -> Tensor:
        packed, prompt_embeds = pixel_unshuffle(noisy, 2), conditions["prompt_embeds"]
        in_training = torch.full((len(noisy),), _TRAINING_GUIDANCE, device=noisy.device)
        guidance = conditions.get("guidance", in_training)
        flow = components["transformer"](
            hidden_states=packed.flatten(2).transpose(1, 2),
            timestep=timesteps,
            guidance=guidance if self.model.takes_guidance else None,
            encoder_hidden_states=prompt_embeds,
            pooled_projections=conditions["pooled"],
            img_ids=patch_positions(packed),
            txt_ids=torch.zeros(prompt_embeds.shape[1], 3, device=noisy.device),
        ).sample
        return pixel_shuffle(flow.transpose(1, 2).reshape(packed.shape), 2)

    def lokr_name(self, component: str, path: str) -> str:
        """The original layers join q, k and v, whose Kronecker products do not make one."""
        return f"{component}.{path}"

    def original_name(self, name: str) -> str:
        path, _, leaf = name.rpartition(".")
        layer = (
            "final_layer.adaLN_modulation.1" if path == "norm_out.linear" else self.original_place(path).name
        )
        return f"{layer}.{'scale' if layer.endswith('_norm') else leaf}"

    def original_place(self, path: str) -> KohyaPlace:
        if not (inside := re.fullmatch(r"(single_)?transformer_blocks\.(\d+)\.(.+)", path)):
            return KohyaPlace(next((name for name, ours in OUTSIDE_BLOCKS.items() if ours == path), path))
        single, block, layer = inside.groups()
        originals = SINGLE_BLOCK if single else DOUBLE_BLOCK
        name, members = next(item for item in originals.items() if layer in item[1])
        widths = tuple(self._width * (4 if member == "proj_mlp" else 1) for member in members)
        stem = f"{single or 'double_'}blocks.{block}.{name}"
        return KohyaPlace(stem, members.index(layer), widths if len(members) > 1 else ())
