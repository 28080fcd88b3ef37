"""Krea 2: a transformer on packed latents and masked text in one sequence."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, pixel_shuffle, pixel_unshuffle

from ...models.families.krea2 import Krea2Text
from .base import Batch, Components
from .flow import FlowFamily, patch_positions
from .vae import QwenVaeAdapter


def _checkpointed(transformer: Any, forward: Callable[[Tensor], Tensor], states: Tensor) -> Tensor:
    """diffusers leaves these blocks out, though they keep 1.6 GiB for a long caption."""
    if torch.is_grad_enabled() and transformer.gradient_checkpointing:
        return transformer._gradient_checkpointing_func(forward, states)
    return forward(states)


class Krea2(FlowFamily):
    vae_adapter = QwenVaeAdapter
    text: Krea2Text

    def _arrange(self, name: str, network: Any, fused: bool, read: Callable[[str], None]) -> None:
        super()._arrange(name, network, fused, read)
        if name == self.denoiser:
            for block in network.text_fusion.layerwise_blocks:
                block.forward = functools.partial(_checkpointed, network, block.forward)

    def encode_text(self, components: Components, ids: Tensor, eos_positions: Tensor) -> Batch:
        """The stock pipeline pads before the closing tokens, but masks that and gives it no positions."""
        states = components["text_encoder"](ids[:, 0, 0], output_hidden_states=True, use_cache=False)
        stacked = torch.stack([states.hidden_states[layer] for layer in self.text.layers], 2)
        return {"prompt_embeds": stacked[:, self.text.dropped :]}

    def predict(self, components: Components, noisy: Tensor, timesteps: Tensor, conditions: Batch) -> Tensor:
        packed, prompt_embeds = pixel_unshuffle(noisy, 2), conditions["prompt_embeds"]
        flow = components["transformer"](
            hidden_states=packed.flatten(2).transpose(1, 2),
            encoder_hidden_states=prompt_embeds,
            timestep=timesteps,
            position_ids=pad(patch_positions(packed), (0, 0, prompt_embeds.shape[1], 0)),
            encoder_attention_mask=None if "all_attended" in conditions else conditions["prompt_mask"],
        ).sample
        return pixel_shuffle(flow.transpose(1, 2).reshape(packed.shape), 2)

    def single_file_tensors(self, components: Components) -> dict[str, Tensor]:
        """The original has each block's modulation table flat."""
        tensors = super().single_file_tensors(components)
        return {name: each.flatten() if name.endswith(".mod.lin") else each for name, each in tensors.items()}
