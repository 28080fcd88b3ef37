"""FLUX.3 klein: text, target and references each have blocks of their own, and then share a sequence."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import diffusers
import torch
from torch import Tensor, nn
from torch.nn.functional import pad, pixel_shuffle, pixel_unshuffle

from ...models.families.flux3 import QKV, Flux3Text
from ..protocol.samples import SampleRequest
from .base import Batch, Components, KohyaPlace, Predict, references_in
from .flow import FlowFamily, patch_positions
from .vae import Flux2VaeAdapter


def _tokens(latents: Tensor, number: int) -> tuple[Tensor, Tensor]:
    """An image's tokens and their positions. The target's number is 0, and the references count from 1."""
    packed = pixel_unshuffle(latents, 2)
    return packed.flatten(2).mT, pad(patch_positions(packed) / 2, (0, 1), value=-number)


def velocity(transformer: Any, noisy: Tensor, timesteps: Tensor, conditions: Batch) -> Tensor:
    (tokens, ids), text, extras = _tokens(noisy, 0), conditions["prompt_embeds"], {}
    if references := [_tokens(each, number) for number, each in enumerate(references_in(conditions), 1)]:
        extras["image_cond_hidden_states"] = torch.cat([own for own, _ in references], 1)
        extras["image_cond_ids"] = torch.cat([own for _, own in references])
    if transformer.config.flow_map:
        extras["target_timestep"] = conditions.get("next_timesteps", timesteps)
    text_ids = pad(torch.arange(text.shape[1], device=text.device)[:, None].float(), (3, 0))
    flow = transformer(tokens, text, timesteps, ids, text_ids, **extras).sample
    return pixel_shuffle(flow.mT.unflatten(2, (noisy.shape[2] // 2, -1)), 2)


class Flux3(FlowFamily):
    vae_adapter = Flux2VaeAdapter
    text: Flux3Text

    def encode_text(self, components: Components, ids: Tensor, eos_positions: Tensor) -> Batch:
        places = torch.arange(ids.shape[-1], device=ids.device)
        is_real = places <= eos_positions
        states = components["text_encoder"](
            ids[:, 0, 0],
            attention_mask=is_real,
            position_ids=torch.where(is_real, places, 1),  # as transformers 4 had it, when it was trained
            output_hidden_states=True,
            use_cache=False,
        ).hidden_states
        return {"prompt_embeds": torch.cat([states[layer] for layer in self.text.layers], 2)}

    def predict(self, components: Components, noisy: Tensor, timesteps: Tensor, conditions: Batch) -> Tensor:
        return velocity(components["transformer"], noisy, timesteps, conditions)

    def starting_noise(self, requests: Sequence[SampleRequest]) -> Tensor:
        """The stock pipeline draws it packed."""
        noise = super().starting_noise(requests)
        return pixel_shuffle(noise.view_as(pixel_unshuffle(noise, 2)), 2)

    def denoise(self, predict: Predict, requests: Sequence[SampleRequest], conditions: Batch) -> Tensor:
        lengths = conditions["prompt_mask"].sum(1).tolist()

        def by_length(noisy: Tensor, timesteps: Tensor, given: Batch) -> Tensor:
            """The model takes no mask, so a negative prompt of another length gets a pass of its own."""
            flows, end = [], 0
            for length, rows in itertools.groupby(lengths[-len(noisy) :]):
                own = slice(end, end := end + len(list(rows)))
                part = {name: tensor[own] for name, tensor in given.items()}
                part["prompt_embeds"] = part["prompt_embeds"][:, :length].contiguous()
                flows.append(predict(noisy[own], timesteps[own], part).clone())  # a graph reuses its output
            return torch.cat(flows)

        return super().denoise(by_length, requests, conditions)

    def lora_layers(self, network: nn.Module) -> Iterator[str]:
        """Without references, their blocks never run."""
        edits = self.recipe.conditioning == "references"
        return (path for path in super().lora_layers(network) if edits or ".image_cond." not in path)

    def lora_places(self, component: str, path: str) -> Iterator[KohyaPlace]:
        yield from super().lora_places(component, path)
        for position, layer in enumerate(QKV):
            if path.endswith(layer):  # ComfyUI's own files join the three
                config = self.model.components["transformer"].config
                rows = (config["num_attention_heads"] * config["attention_head_dim"],) * len(QKV)
                block = self.shared_name(component, path).rpartition(".")[0]
                yield KohyaPlace(f"{block}.qkv", position, rows)

    def pipeline(self, components: Components) -> Any:
        kind, rewriting = self.spec.blocks_without_rewriting
        del (blocks := getattr(diffusers, kind)()).sub_blocks[rewriting]
        pipeline = blocks.init_pipeline()
        pipeline.update_components(**components)
        return pipeline
