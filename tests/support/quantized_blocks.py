"""One full-width block's LoRA gradients, with and without quantization."""

from __future__ import annotations

import re
from unittest import mock

import torch
from architectures import ARCHITECTURES, build
from full_size import batch_of, full_size_family

from safelight.trainer.methods import Trainable

# What leaves one block of each kind.
ONE_BLOCK = {
    "sdxl": {
        "block_out_channels": (1280,),
        "attention_head_dim": 20,
        "down_block_types": ("DownBlock2D",),
        "up_block_types": ("UpBlock2D",),
        "transformer_layers_per_block": 1,
        "layers_per_block": 1,
    },
    "flux": {"num_layers": 1, "num_single_layers": 1},
    "anima": {"num_layers": 1},
    "krea2": {"num_layers": 1},
    "z-image": {"n_layers": 1, "n_refiner_layers": 1},
}


def _gradients(name: str, quantize: str | None) -> torch.Tensor:
    family = full_size_family(
        name, torch.device("cpu"), method={"kind": "lora"}, train={"quantize": quantize}
    )
    torch.manual_seed(0)
    with mock.patch.dict(ARCHITECTURES[name][family.denoiser][1], ONE_BLOCK[name]):
        network = build(name, family.denoiser, "cpu").bfloat16()
    for key, weight in network.named_parameters():
        if key.endswith("pad_token") or not weight.any():  # left empty, or a gate that starts shut
            weight.data.normal_(std=0.02)
    components = {family.denoiser: family.placed(family.denoiser, network, fused=False)}
    weights = Trainable(family, components).weights
    torch.manual_seed(1)
    for weight in weights.values():
        weight.data.normal_(std=0.01)
    batch = batch_of(name, 128 if name == "sdxl" else 256) | {"quantile": torch.full((1,), 0.5)}
    batch |= {key: torch.randn_like(batch[key]) for key in ("latents", "noise", "prompt_embeds", "pooled")}
    with torch.autocast("cpu", torch.bfloat16):
        loss = family.loss(components, batch).sum()
    inside = [
        weight
        for key, weight in weights.items()
        if re.search(family.spec.quantized_layers, key.partition(".")[2])
    ]
    found = torch.autograd.grad(loss, inside, materialize_grads=True)
    return torch.cat([gradient.flatten() for gradient in found]).double()


def block_cosine(name: str, quantize: str) -> float:
    return float(torch.cosine_similarity(_gradients(name, None), _gradients(name, quantize), 0, eps=1e-30))
