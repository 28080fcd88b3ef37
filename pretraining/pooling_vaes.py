"""VAEs whose normalised latents are the picture at an eighth of its size.

Denoisers learn such latents in minutes on a CPU, and can be trained without the VAE.
"""

from __future__ import annotations

import dataclasses
import functools
import random
from pathlib import Path
from typing import Any

import diffusers as D
import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, conv2d, l1_loss, mse_loss, pad, pixel_unshuffle

from pretraining.fitting import DEVICE, fit
from safelight.demo import world

VAES = ("qwen-vae", "flux-vae", "rgba-vae")
_CROP = 64
_LOG_VARIANCE = -8.0
_CONSTANT = 32.0


def latents_of(pixels: Tensor) -> Tensor:
    return avg_pool2d(pixels, 8)


def _on_one_frame(conv: Any, frames: Tensor, _cache: object = None) -> Tensor:
    """A causal convolution sees a single frame through the last slice of its kernel alone."""
    return conv2d(frames[:, :, 0], conv.weight[:, :, -1], conv.bias, padding="same")[:, :, None]


def _qwen_vae() -> tuple[Any, Tensor, Tensor]:
    mean, std = [-0.3, 0.2, 0.5], [1.5, 1.2, 1.8]
    vae = D.AutoencoderKLQwenImage(base_dim=8, z_dim=3, num_res_blocks=1, latents_mean=mean, latents_std=std)
    for conv in vae.modules():
        if isinstance(conv, nn.Conv3d):
            conv.weight.data[:, :, :-1] = 0
            conv.forward = functools.partial(_on_one_frame, conv)  # type: ignore[method-assign]
    return vae, torch.tensor(mean), torch.tensor(std)


def _rgba_vae() -> tuple[Any, Tensor, Tensor]:
    """Its latents are at a sixteenth of the size, so each holds 2×2 of the others'."""
    mean, std = torch.linspace(-0.5, 0.5, 12), torch.linspace(1.2, 1.8, 12)
    vae = D.AutoencoderKLQwenImage21(
        base_dim=8, decoder_base_dim=8, z_dim=12, dim_mult=[1, 2, 2, 4, 4], num_res_blocks=1,
        latents_mean=mean.tolist(), latents_std=std.tolist(),
    )  # fmt: skip
    for name, weight in vae.named_parameters():
        if ".conv2." in name or ".proj." in name:
            nn.init.zeros_(weight).requires_grad_(".conv2." in name)  # attention would differ by the size
    return vae, mean, std


def flux2_vae(flux_vae: Any) -> Any:
    """The same VAE in FLUX.2's class, which holds the normalisation among its weights."""
    config = flux_vae.config
    vae = D.AutoencoderKLFlux2.from_config({**config, "use_quant_conv": True, "use_post_quant_conv": True})
    vae.load_state_dict(flux_vae.state_dict(), strict=False)
    for conv in (vae.quant_conv, vae.post_quant_conv):
        nn.init.dirac_(conv.weight)
        nn.init.zeros_(conv.bias)
    vae.bn.running_mean.fill_(config.shift_factor)
    vae.bn.running_var.fill_(config.scaling_factor**-2)
    return vae


@torch.no_grad()
def _start_as_resampling(coder: Any, scale: float, shift: float) -> None:
    """Make an encoder average and a decoder repeat its pixels, times `scale` plus `shift`.

    Group norms see the whole picture, and from a random start take hours to pass a colour on. Here two large
    constant channels fix their statistics, and six carry x and -x, as silu(x) - silu(-x) = x.
    """
    signed = torch.cat([torch.eye(3), -torch.eye(3)])
    for name, layer in coder.named_modules():
        if isinstance(layer, nn.GroupNorm):
            layer.weight.fill_(_CONSTANT * (2 / layer.num_channels) ** 0.5)[6:8] = 0
        elif name.endswith(("conv2", "to_out.0", "conv_out", ".conv", "conv_shortcut")):
            layer.weight.zero_()
            layer.bias.zero_()
            if "downsamplers" in name:
                layer.weight[:, :, :2, :2] = torch.eye(len(layer.weight))[..., None, None] / 4
            elif name.endswith((".conv", "conv_shortcut")):
                nn.init.dirac_(layer.weight)
        if name.endswith("conv1"):
            layer.bias[6:8] = torch.tensor([_CONSTANT, -_CONSTANT])
        if name.endswith((".conv", "conv_shortcut")) and layer.weight.requires_grad:
            # A step on a weight that reads those channels would shift the whole picture.
            layer.weight.register_hook(lambda grad: grad.index_fill(1, grad.new_tensor([6, 7]).long(), 0))
    coder.conv_in.weight[:8] = coder.conv_in.bias[:] = 0
    coder.conv_in.weight[:6, :, 1, 1] = signed
    coder.conv_in.bias[6:8] = torch.tensor([_CONSTANT, -_CONSTANT])
    coder.conv_out.weight[:3, :6, 1, 1] = scale * signed.T
    coder.conv_out.bias[:3], coder.conv_out.bias[3:] = shift, _LOG_VARIANCE


def _flux_vae() -> tuple[Any, Tensor, Tensor]:
    vae = D.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4, up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(8, 16, 32, 32), layers_per_block=1, norm_num_groups=1, sample_size=128,
        latent_channels=3, scaling_factor=0.6, shift_factor=0.1159,
        use_quant_conv=False, use_post_quant_conv=False,
    )  # fmt: skip
    _start_as_resampling(vae.encoder.requires_grad_(False), 1 / 0.6, 0.1159)
    _start_as_resampling(vae.decoder, 0.6, -0.1159 * 0.6)
    return vae, torch.full((3,), 0.1159), torch.full((3,), 1 / 0.6)


def train_vae(name: str, out: Path, seconds: float, batch: int) -> None:
    rng, is_qwen = random.Random(0), name != "flux-vae"
    vae, *moments = {"qwen-vae": _qwen_vae, "flux-vae": _flux_vae, "rgba-vae": _rgba_vae}[name]()
    mean, std = (moment.to(DEVICE)[:, None, None] for moment in moments)

    def cropped(scene: world.Scene) -> world.Scene:
        x, y = (place - rng.uniform(0, 128 - _CROP) for place in (scene.x, scene.y))
        return dataclasses.replace(scene, x=x, y=y)

    def through(layers: list[nn.Module], x: Tensor) -> Tensor:
        x = nn.Sequential(*filter(None, layers))(x[:, :, None] if is_qwen else x)
        return (x[:, :, 0] if is_qwen else x).float()

    if name == "rgba-vae":  # as `decode` calls it, or each level would double the frames
        vae.decoder.forward = functools.partial(vae.decoder.forward, first_chunk=True)

    @torch.compile
    def error(pixels: Tensor, latents: Tensor, noisy: Tensor) -> Tensor:
        decoded = through([vae.post_quant_conv, vae.decoder], noisy * std + mean)
        decoding = l1_loss(decoded, pixels) + 4 * mse_loss(decoded, pixels)
        if not is_qwen:  # whose encoder is exact from the start
            return decoding
        encoded, log_variance = through([vae.encoder, vae.quant_conv], pixels).chunk(2, 1)
        encoding = (
            l1_loss((encoded - mean) / std, latents) + 0.02 * (log_variance - _LOG_VARIANCE).abs().mean()
        )
        return encoding + decoding

    def loss() -> Tensor:
        clean = (
            world.draw([cropped(world.random_scene(rng)) for _ in range(batch)], _CROP, _CROP, DEVICE) * 2 - 1
        )
        pixels = (clean + 0.06 * torch.randn_like(clean[..., :1, :1])).clamp(-1, 1)
        latents = latents_of(pixels)
        if name == "rgba-vae":
            pixels, latents = pad(pixels, (0, 0, 0, 0, 0, 1), value=1), pixel_unshuffle(latents, 2)
        return error(pixels, latents, latents + 0.04 * torch.randn_like(latents))

    fit([vae], loss, seconds, 4e-3, bfloat16=False)
    vae.register_to_config(_sample_size=128)
    vae.half().save_pretrained(out / name)
