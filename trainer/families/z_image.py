"""Z-Image: time runs from noise to image, and sequences are rounded up with learned tokens."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad, pixel_shuffle, pixel_unshuffle

from ...models.families.z_image import QKV
from .base import Batch, Components, KohyaPlace
from .flow import FlowFamily, patch_positions, rotations, through_blocks

_MULTIPLE = 32


class ZImage(FlowFamily):
    velocity_sign = -1

    def model_time(self, timesteps: Tensor) -> Tensor:
        return (1000 - timesteps) / 1000

    def encode_text(self, components: Components, ids: Tensor, eos_positions: Tensor) -> Batch:
        states = components["text_encoder"](ids[:, 0, 0], output_hidden_states=True, use_cache=False)
        return {"prompt_embeds": states.hidden_states[-2]}

    def predict(self, components: Components, noisy: Tensor, timesteps: Tensor, conditions: Batch) -> Tensor:
        """The stock forward pass, batched. That one takes lists, so each caption length has other shapes."""
        model, is_real = components["transformer"], conditions["prompt_mask"]
        time = model.t_embedder(timesteps * model.t_scale)
        axes = model.config.axes_dims, model.config.rope_theta

        # A caption is attended up to its own length rounded up, and the image's positions follow that.
        places = torch.arange(is_real.shape[1], device=noisy.device)
        rounded = (is_real.sum(1, keepdim=True) + _MULTIPLE - 1) // _MULTIPLE * _MULTIPLE
        text_mask = None if "all_attended" in conditions else places < rounded
        text = model.cap_embedder(conditions["prompt_embeds"])
        text = torch.where(is_real[..., None], text, model.cap_pad_token.to(text.dtype))
        text_rope = rotations(pad(1 + places[:, None], (0, 2)), *axes).expand(len(text), -1, -1)
        text = through_blocks(model, model.context_refiner, text, text_mask, text_rope)

        packed = pixel_unshuffle(noisy, 2)
        patches = packed.flatten(2).unflatten(1, (-1, 4)).permute(0, 3, 2, 1).flatten(2)  # channels last
        count, spare = patches.shape[1], -patches.shape[1] % _MULTIPLE
        image = model.all_x_embedder["2-1"](patches)
        image = torch.cat([image, model.x_pad_token.to(image.dtype).expand(len(image), spare, -1)], 1)
        positions = patch_positions(packed) + pad(rounded + 1, (0, 2))[:, None]
        image_rope = rotations(pad(positions, (0, 0, 0, spare)), *axes)
        image = through_blocks(model, model.noise_refiner, image, None, image_rope, time)

        mask = None if text_mask is None else pad(text_mask, (count + spare, 0), value=True)
        tokens, rope = torch.cat([image, text], 1), torch.cat([image_rope, text_rope], 1)
        tokens = through_blocks(model, model.layers, tokens, mask, rope, time)
        flow = model.all_final_layer["2-1"](tokens[:, :count], c=time)
        return pixel_shuffle(flow.unflatten(2, (4, -1)).permute(0, 3, 2, 1).reshape(packed.shape), 2)

    def original_place(self, path: str) -> KohyaPlace:
        for position, layer in enumerate(QKV):
            if path.endswith(layer):
                width = self.model.components["transformer"].config["dim"]
                return KohyaPlace(path.replace(layer, "attention.qkv"), position, (width,) * len(QKV))
        return super().original_place(path)

    def sd_scripts_name(self, path: str) -> str:
        """musubi-tuner's model has diffusers' layers, with q, k and v apart."""
        return f"lora_unet_{path}".replace(".", "_")
