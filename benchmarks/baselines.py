"""The plain diffusers + PEFT loops that the stages are timed against."""

from __future__ import annotations

import itertools
import re
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import torch
from peft import LoraConfig
from PIL import Image
from safetensors.torch import save_file
from torch import Tensor, nn

from safelight.models.families import FAMILIES
from safelight.trainer.methods.base import Slot
from safelight.trainer.methods.lllite import Controlled, ControlModule, patched_layers

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPE = torch.bfloat16 if DEVICE == "cuda" else torch.float32
TARGETS = ["to_q", "to_k", "to_v", "to_out.0", "ff.net.0.proj", "ff.net.2", "proj_in", "proj_out"]
_FLUX_TARGETS = (
    r".*transformer_blocks\.\d+\.(attn\.(to_([qkv]|out\.0|add_out)|add_[qkv]_proj)"
    r"|ff(_context)?\.net\.(0\.proj|2)|proj_(mlp|out))"
)
Size = tuple[int, int]


def median_step(ends: Sequence[float]) -> float:
    """Of the later half, once every shape has been seen."""
    return statistics.median(np.diff(ends[len(ends) // 2 :]))


def _frozen(kind: Any, folder: Path) -> Any:
    return kind.from_pretrained(folder, torch_dtype=DTYPE).to(DEVICE).requires_grad_(False)


def _timed(network: nn.Module, loss_at: Callable[..., Tensor], sizes: Sequence[Size], steps: int) -> float:
    trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
    for parameter in trained:
        parameter.data = parameter.data.float()
    optimizer, ends = torch.optim.AdamW(trained, 1e-4, fused=True), []
    for size in itertools.islice(itertools.cycle(sizes), steps):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
            loss = loss_at(*size)
        loss.backward()
        nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        ends.append(time.perf_counter())
    return median_step(ends)


def unet_step(model: Path, kind: str, sizes: Sequence[Size], batch: int, steps: int) -> float:
    """Seconds, for a rank-16 LoRA or for LLLite at its default widths."""
    unet, control = _frozen(diffusers.UNet2DConditionModel, model / "unet"), Slot()
    if kind == "lllite":
        for path, layer, depth in patched_layers(unet, unet.config):
            module = ControlModule(layer.in_features, depth, 32, 64).to(DEVICE)
            unet.set_submodule(path, Controlled(layer, module, control))
    else:
        unet.add_adapter(LoraConfig(r=16, lora_alpha=16, target_modules=TARGETS))
    scheduler = diffusers.DDPMScheduler.from_pretrained(model / "scheduler")
    text, added = torch.randn(batch, 77, unet.config.cross_attention_dim, device=DEVICE), None
    if unet.config.addition_embed_type:
        pooled = unet.config.projection_class_embeddings_input_dim - 6 * unet.config.addition_time_embed_dim
        added = {
            "text_embeds": torch.randn(batch, pooled, device=DEVICE),
            "time_ids": torch.ones(batch, 6, device=DEVICE),
        }

    def loss_at(width: int, height: int) -> Tensor:
        latents, noise = torch.randn(2, batch, 4, height // 8, width // 8, device=DEVICE)
        timesteps = torch.randint(1000, (batch,), device=DEVICE)
        if kind == "lllite":
            control.value = torch.rand(batch, 3, height, width, device=DEVICE)
        noisy = scheduler.add_noise(latents, noise, timesteps)
        predicted = unet(noisy, timesteps, text, added_cond_kwargs=added).sample
        return nn.functional.mse_loss(predicted.float(), noise)

    return _timed(unet, loss_at, sizes, steps)


def flux_step(model: Path, tokens: int, sizes: Sequence[Size], batch: int, steps: int) -> float:
    transformer = _frozen(diffusers.FluxTransformer2DModel, model / "transformer")
    transformer.add_adapter(LoraConfig(r=16, lora_alpha=16, target_modules=_FLUX_TARGETS))
    config = transformer.config
    with torch.device(DEVICE):
        conditions = {
            "encoder_hidden_states": torch.randn(batch, tokens, config.joint_attention_dim),
            "pooled_projections": torch.randn(batch, config.pooled_projection_dim),
            "guidance": torch.ones(batch) if config.guidance_embeds else None,
            "txt_ids": torch.zeros(tokens, 3),
        }

    def loss_at(width: int, height: int) -> Tensor:
        with torch.device(DEVICE):
            latents, noise = torch.randn(2, batch, width * height // 256, config.in_channels)
            sigma, places = torch.rand(batch), torch.rand(latents.shape[1], 3)
        noisy = latents.lerp(noise, sigma[:, None, None])
        predicted = transformer(noisy, timestep=sigma, img_ids=places, **conditions).sample
        return nn.functional.mse_loss(predicted.float(), noise - latents)

    return _timed(transformer, loss_at, sizes, steps)


def krea2_step(model: Path, tokens: int, sizes: Sequence[Size], batch: int, steps: int) -> float:
    transformer = _frozen(diffusers.Krea2Transformer2DModel, model / "transformer")
    targets = [
        path
        for path, layer in transformer.named_modules()
        if isinstance(layer, nn.Linear) and re.search(FAMILIES["krea2"].lora_targets, path)
    ]
    transformer.add_adapter(LoraConfig(r=16, lora_alpha=16, target_modules=targets))
    config = transformer.config
    text = torch.randn(batch, tokens, config.num_text_layers, config.text_hidden_dim, device=DEVICE)

    def loss_at(width: int, height: int) -> Tensor:
        with torch.device(DEVICE):
            latents, noise = torch.randn(2, batch, width * height // 256, config.in_channels)
            sigma, places = torch.rand(batch), torch.rand(tokens + latents.shape[1], 3)
        noisy = latents.lerp(noise, sigma[:, None, None])
        predicted = transformer(
            hidden_states=noisy, encoder_hidden_states=text, timestep=sigma, position_ids=places
        ).sample
        return nn.functional.mse_loss(predicted.float(), noise - latents)

    return _timed(transformer, loss_at, sizes, steps)


@torch.no_grad()
def encode_image(model: Path, photos: Path, side: int, out: Path) -> float:
    """Seconds, when each is decoded, encoded and written before the next is opened."""
    vae, ends = _frozen(diffusers.AutoencoderKL, model / "vae"), []
    for path in sorted(photos.iterdir()):
        image = Image.open(path).convert("RGB").resize((side, side), Image.Resampling.LANCZOS)
        pixels = torch.from_numpy(np.array(image)).to(DEVICE).permute(2, 0, 1)[None] / 127.5 - 1
        posterior = vae.encode(pixels.to(DTYPE)).latent_dist
        latents = {"mean": posterior.mean.float().cpu(), "deviation": posterior.std.float().cpu()}
        save_file({name: tensor.contiguous() for name, tensor in latents.items()}, out / path.stem)
        ends.append(time.perf_counter())
    return mean_item(ends)


def mean_item(ends: Sequence[float]) -> float:
    """After the first quarter. Not a median, as batched items end together."""
    later = ends[len(ends) // 4 - 1 :]
    return (later[-1] - later[0]) / (len(later) - 1)
