"""The VAE adapter: how a family's VAE encodes and decodes, and how its latents are normalised."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...models.info import BaseModelInfo


class VaeAdapter:
    """The adapter of `AutoencoderKL`. The cache holds the posterior as `encode` gives it, unnormalised."""

    def __init__(self, model: BaseModelInfo) -> None:
        config = model.components["vae"].config
        self._scale = model.family.vae_setting(config, "scaling_factor")
        self._shift = config.get("shift_factor") or 0  # diffusers writes null for a VAE without one
        self._scale_factor = model.vae_scale_factor

    def encode(self, vae: Any, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """The posterior's mean and std, each [B, C, h, w], of pixels in [-1, 1]."""
        posterior = vae.encode(pixels).latent_dist
        return posterior.mean, posterior.std

    def decode(self, vae: Any, latents: Tensor) -> Tensor:
        return vae.decode(latents).sample

    def enable_tiling(self, vae: Any, side: int) -> None:
        vae.enable_tiling()
        vae.tile_sample_min_size, vae.tile_latent_min_size = side, side // self._scale_factor

    def normalize(self, latents: Tensor) -> Tensor:
        return (latents - self._shift) * self._scale

    def denormalize(self, latents: Tensor) -> Tensor:
        return latents / self._scale + self._shift


class QwenVaeAdapter(VaeAdapter):
    """The adapter of `AutoencoderKLQwenImage`, which has a frame axis and statistics for each channel."""

    def __init__(self, model: BaseModelInfo) -> None:
        config = model.components["vae"].config
        self._mean, self._std = (
            torch.tensor(model.family.vae_setting(config, name))[:, None, None]
            for name in ("latents_mean", "latents_std")
        )

    def encode(self, vae: Any, pixels: Tensor) -> tuple[Tensor, Tensor]:
        mean, std = super().encode(vae, pixels[:, :, None])
        return mean[:, :, 0], std[:, :, 0]

    def decode(self, vae: Any, latents: Tensor) -> Tensor:
        return super().decode(vae, latents[:, :, None])[:, :, 0]

    def enable_tiling(self, vae: Any, side: int) -> None:
        vae.enable_tiling(side, side, side * 3 // 4, side * 3 // 4)

    def normalize(self, latents: Tensor) -> Tensor:
        return (latents - self._mean.to(latents.device)) / self._std.to(latents.device)

    def denormalize(self, latents: Tensor) -> Tensor:
        return latents * self._std.to(latents.device) + self._mean.to(latents.device)


class RgbaQwenVaeAdapter(QwenVaeAdapter):
    """The adapter of `AutoencoderKLQwenImage21`. Images go in opaque, and come out over white."""

    def encode(self, vae: Any, pixels: Tensor) -> tuple[Tensor, Tensor]:
        return super().encode(vae, torch.cat([pixels, torch.ones_like(pixels[:, :1])], 1))

    def decode(self, vae: Any, latents: Tensor) -> Tensor:
        colors, alpha = super().decode(vae, latents).split(3, 1)
        return 1 + (colors - 1) * (alpha + 1) / 2


class Flux2VaeAdapter(VaeAdapter):
    """The adapter of `AutoencoderKLFlux2`. Its weights hold its statistics, so the cache is normalised."""

    def __init__(self, model: BaseModelInfo) -> None:
        self._scale, self._shift, self._scale_factor = 1, 0, model.vae_scale_factor

    @staticmethod
    def _moments(vae: Any, latents: Tensor) -> list[Tensor]:
        """The mean and std of each latent, which differ by its place in a 2×2 patch."""
        moments = vae.bn.running_mean.float(), (vae.bn.running_var.float() + vae.config.batch_norm_eps).sqrt()
        patches = [side // 2 for side in latents.shape[2:]]
        return [moment.view(-1, 2, 2).repeat(1, *patches) for moment in moments]

    def encode(self, vae: Any, pixels: Tensor) -> tuple[Tensor, Tensor]:
        latents, spread = super().encode(vae, pixels)
        mean, std = self._moments(vae, latents)
        return (latents - mean) / std, spread / std

    def decode(self, vae: Any, latents: Tensor) -> Tensor:
        mean, std = self._moments(vae, latents)
        return super().decode(vae, (latents * std + mean).to(latents.dtype))
