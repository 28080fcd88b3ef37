"""Anima: a video transformer on one frame, with cross-attention to the conditioner's rows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import diffusers
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ...models.families.anima import QwenAndT5
from .base import Batch, Components
from .flow import FlowFamily
from .vae import QwenVaeAdapter


def _widened(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    return output.float() if output.dtype == torch.float16 else output


def text_bias(is_real: Tensor, min_length: int) -> Tensor:
    """What cross-attention adds to its scores for a caption's rows, and for two rows of zeros after them.

    The model was trained with zeros up to `min_length`. n equal rows weigh as much as one with a bias of
    log n, which spares most of the work on the text. The first bias is exact in bfloat16, and the second
    makes up the rest.
    """
    zeros = (min_length - is_real.sum(1, keepdim=True)).clamp(min=0).float()
    most = (16 * zeros.log()).floor() / 16
    return torch.cat([is_real.float().log(), most, (zeros - most.exp()).clamp(min=0).log()], 1)


class Anima(FlowFamily):
    vae_adapter = QwenVaeAdapter
    text: QwenAndT5

    def _arrange(self, name: str, network: Any, fused: bool, read: Callable[[str], None]) -> None:
        """The residual stream outgrows float16, so all that is added to it is widened, as ComfyUI does."""
        super()._arrange(name, network, fused, read)
        if name == self.denoiser:
            branches = (
                getattr(b, part) for b in network.transformer_blocks for part in ("attn1", "attn2", "ff")
            )
            for branch in branches:
                branch.register_forward_hook(_widened)

    def encode_text(self, components: Components, ids: Tensor, eos_positions: Tensor) -> Batch:
        longest, rows = (eos_positions.amax(0).clamp(min=0) + 1).tolist()
        places, ends = torch.arange(longest, device=ids.device), eos_positions[:, :1]
        # Padding lies on the right, where a causal model's real tokens do not see it.
        states = components["text_encoder"](ids[:, 0, 0, :longest], use_cache=False).last_hidden_state
        # An empty caption is one row of zeros. Attending to it adds nothing, and masking all can give NaN.
        embeds = components["text_conditioner"](
            states * (places <= ends)[..., None],
            ids[:, 1, 0, :rows],
            source_attention_mask=places <= ends.clamp(min=0),
        )
        return {"prompt_embeds": embeds[:, :rows]}

    def predict(self, components: Components, noisy: Tensor, timesteps: Tensor, conditions: Batch) -> Tensor:
        transformer, frames = components["transformer"], noisy[:, :, None]
        # The model resizes its padding mask with torchvision. Ours is all zeros, and goes in as a channel.
        has_channel = transformer.config.concat_padding_mask
        transformer.register_to_config(concat_padding_mask=False)
        try:
            return transformer(
                hidden_states=frames,
                timestep=timesteps,
                encoder_hidden_states=pad(conditions["prompt_embeds"], (0, 0, 0, 2)),
                attention_mask=text_bias(conditions["prompt_mask"], self.text.min_length),
                condition_mask=torch.zeros_like(frames[:, :1]) if has_channel else None,
            ).sample[:, :, 0]
        finally:
            transformer.register_to_config(concat_padding_mask=has_channel)

    def single_file_tensors(self, components: Components) -> dict[str, Tensor]:
        """ComfyUI takes the frozen conditioner from the denoiser's file."""
        conditioner = self.load(["text_conditioner"], components[self.denoiser].dtype)["text_conditioner"]
        prefix = self.spec.prefixes["text_conditioner"].format(denoiser=self.spec.denoiser_prefix)
        return super().single_file_tensors(components) | conditioner.state_dict(prefix=prefix)

    def pipeline(self, components: Components) -> Any:
        pipeline = diffusers.AnimaAutoBlocks().init_pipeline()
        pipeline.update_components(**components, scheduler=self._scheduler())
        return pipeline
