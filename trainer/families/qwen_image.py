"""Qwen-Image 2.1: one causal sequence, with the references inside the text and the target last."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import diffusers
import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import Qwen2VLImageProcessorPil

from ...models.families.qwen_image import GATE_UP, QwenImageSpec, QwenImageText
from .base import Batch, Components, KohyaPlace, references_in
from .flow import FlowFamily, patch_positions, rotations, through_blocks
from .vae import RgbaQwenVaeAdapter

Segment = tuple[int, int, bool]
"""Its first token, the one after its last, and whether it is text."""


class AttentionBySegments:
    """The stock processor, but with positions for each sample, so that padding does not move the target."""

    def __call__(
        self,
        attention: Any,
        states: Tensor,
        rotary_emb: Tensor,
        segments: Sequence[Segment],
        key_valid: Tensor | None,
        **_: object,
    ) -> Tensor:
        def rotated(heads: Tensor) -> Tensor:
            pairs = torch.view_as_complex(heads.float().unflatten(-1, (-1, 2)))
            return torch.view_as_real(pairs * rotary_emb[:, :, None]).flatten(3).to(value.dtype)

        layers = attention.to_q, attention.to_k, attention.to_v
        query, key, value = (layer(states).unflatten(-1, (attention.heads, -1)) for layer in layers)
        query, key = rotated(attention.norm_q(query)), rotated(attention.norm_k(key))
        outputs = []
        for start, end, is_text in segments:
            mask = None
            if is_text:
                mask = torch.ones(end - start, end, dtype=torch.bool, device=states.device).tril(start)
            elif key_valid is not None and end == states.shape[1]:  # only the target follows the padding
                mask = key_valid[:, None, None]
            q, k, v = (each.transpose(1, 2) for each in (query[:, start:end], key[:, :end], value[:, :end]))
            outputs.append(scaled_dot_product_attention(q, k, v, mask).transpose(1, 2))
        return attention.to_out[0](torch.cat(outputs, 1).flatten(2))


def velocity(model: Any, noisy: Tensor, timesteps: Tensor, conditions: Batch, slots: Sequence[int]) -> Tensor:
    """The stock forward pass, which reads its layout back from the device. It needs `AttentionBySegments`."""
    text, is_real = model.txt_in(conditions["prompt_embeds"]), conditions["prompt_mask"]
    texts = text.tensor_split(list(slots), 1)
    parts, positions, first = [], [], 0
    for words, image in zip(texts, [*references_in(conditions), noisy], strict=True):
        places = torch.arange(first, first := first + words.shape[1], device=noisy.device)
        grid, (height, width) = patch_positions(image), image.shape[2:]
        grid = torch.stack([grid[:, 0] + first, grid[:, 1] + -height // 2, grid[:, 2] + -width // 2], 1)
        parts += [words, model.img_in(image.flatten(2).mT)]
        positions += [places[:, None].expand(-1, 3), grid]
        first += max(height, width)
    ends = list(itertools.accumulate(part.shape[1] for part in parts))
    segments = list(zip([0, *ends], ends, itertools.cycle([True, False]), strict=False))
    is_target = torch.arange(ends[-1], device=noisy.device) >= ends[-2]
    padding = (~is_real).sum(1, keepdim=True) * is_target
    rope = rotations(torch.cat(positions) - pad(padding[..., None], (0, 2)), model.config.axes_dims_rope, 1e4)
    key_valid = None
    if "all_attended" not in conditions:
        key_valid = pad(is_real, (ends[-2] - text.shape[1], ends[-1] - ends[-2]), value=True)

    # All but the target is at time 0, which is the last row.
    is_causal, tokens = model.config.causal_condition, torch.cat(parts, 1)
    time = model.time_text_embed(pad(timesteps, (0, int(is_causal))), tokens)
    arguments = model.modulation(time), rope, None, is_target if is_causal else None, None, None, None
    tokens = through_blocks(model, model.transformer_blocks, tokens, *arguments, segments, key_valid)
    flow = model.proj_out(model.norm_out(tokens[:, ends[-2] :], time[: len(noisy)]))
    return flow.mT.reshape(noisy.shape)


class _NoProcessor:
    """The pipeline's constructor tokenizes its system prompt, and the real processor needs torchvision."""

    @property
    def tokenizer(self) -> _NoProcessor:
        return self

    def encode(self, *_: object, **__: object) -> list[list[int]]:
        return [[]]

    apply_chat_template = encode


class QwenImage(FlowFamily):
    vae_adapter = RgbaQwenVaeAdapter
    text: QwenImageText

    def _arrange(self, name: str, network: Any, fused: bool, read: Callable[[str], None]) -> None:
        super()._arrange(name, network, fused, read)
        if name == self.denoiser:
            for block in network.transformer_blocks:
                block.attn.set_processor(AttentionBySegments())
        elif name == "text_encoder":  # the denoiser was trained on the states before this norm
            network.language_model.norm.register_forward_hook(lambda _, inputs, __: inputs[0])

    def _rows(self, ids: Tensor, states: Tensor) -> Batch:
        dropped = len(self.text.system_ids)
        kept = states[:, dropped:][ids[:, dropped:] != self.text.image_id]
        return {"prompt_embeds": kept.unflatten(0, (len(ids), -1))}

    def encode_text(self, components: Components, ids: Tensor, eos_positions: Tensor) -> Batch:
        model = components["text_encoder"].language_model
        return self._rows(ids[:, 0, 0], model(ids[:, 0, 0], use_cache=False).last_hidden_state)

    def encode_with_images(self, components: Components, text: str, images: Sequence[np.ndarray]) -> Batch:
        encoder = components["text_encoder"]
        vision = encoder.config.vision_config
        # Not resized: the processor would enlarge a small image, which then has more rows than latents.
        processor = Qwen2VLImageProcessorPil(
            do_resize=False, patch_size=vision.patch_size, image_mean=[0.5] * 3, image_std=[0.5] * 3
        )
        seen = processor(images=list(images), return_tensors="pt")
        ids = torch.from_numpy(self.text.encode(text).ids[0, 0])
        rows = seen["image_grid_thw"].prod(1) // vision.spatial_merge_size**2
        repeats = torch.ones_like(ids).masked_scatter(ids == self.text.image_id, rows)
        ids = ids.repeat_interleave(repeats)[None].to(self.device)
        kinds = (ids == self.text.image_id).int()
        states = encoder(ids, **seen.to(self.device), mm_token_type_ids=kinds, use_cache=False)
        return self._rows(ids, states.last_hidden_state)

    def predict(self, components: Components, noisy: Tensor, timesteps: Tensor, conditions: Batch) -> Tensor:
        slots = self.text.slots(len(references_in(conditions)))
        return velocity(components["transformer"], noisy, timesteps, conditions, slots)

    def original_place(self, path: str) -> KohyaPlace:
        for position, layer in enumerate(GATE_UP):
            if path.endswith(layer):
                rows = QwenImageSpec.mlp_width(self.model.components["transformer"].config)
                return KohyaPlace(path.replace(layer, "img_mlp.gate_up"), position, (rows, rows))
        return super().original_place(path)

    def pipeline(self, components: Components) -> Any:
        parts = {name: components.get(name) for name in self.model.components}
        return diffusers.QwenImage21Pipeline(**parts, processor=_NoProcessor(), scheduler=self._scheduler())
