"""The frozen VAE, between pixels and latents."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...store.keys import digest
from ...store.packs import Arrays
from ..context import WorkerContext
from ..device import free_memory, is_out_of_memory
from ..families.base import Batch
from ..loaded import VAE
from ..sizing import GIB
from .base import Encoder

_BUSY_PIXELS = 4 * 1024**2
_MOST_KEPT = 64
_TILES = (None, 512, 256)  # pixels


def _signed(pixels: Tensor) -> Tensor:
    return pixels.movedim(-1, -3).contiguous() / 127.5 - 1


def _name_of(pixels: np.ndarray) -> str:
    return f"{pixels.shape} {digest(pixels.tobytes())}"


def image_tensor(pixels: np.ndarray) -> Tensor:
    """Convert uint8 [H, W, 3] to [3, H, W] in [-1, 1]."""
    return _signed(torch.from_numpy(pixels))


class Vae(Encoder):
    def __init__(self, context: WorkerContext) -> None:
        super().__init__(context, ["vae"], VAE)

    def _on_device(self) -> Any:
        vae = self._components["vae"]
        return vae if vae.device.type == self._runtime.device.type else vae.to(self._runtime.device)

    def max_batch_size(self, pixels: np.ndarray) -> int:
        return self._runtime.max_batch_size(pixels[..., 0].size / _BUSY_PIXELS)

    def encode(self, images: Sequence[np.ndarray]) -> list[Arrays]:
        """Encode images of one size to their posteriors, under the names that the cache has."""

        def compute(batch: Sequence[np.ndarray]) -> Batch:
            # As bytes, a quarter as much to upload; the arithmetic is the GPU's.
            pixels = torch.stack([torch.from_numpy(image).to(self._runtime.device) for image in batch])
            mean, std = self._family.vae.encode(self._on_device(), _signed(pixels).to(self._dtype))
            return {"mean": mean, "deviation": std}

        return self._each(compute, images)

    def reference_latents(self, image: np.ndarray) -> Tensor:
        """The posterior's mode, normalised."""
        return self._family.vae.normalize(torch.from_numpy(self.encode([image])[0]["mean"]))

    @property
    def _kept(self) -> dict[str, Arrays]:
        return self._context.loaded.get(f"{VAE}'s outputs", self._components["vae"], dict)

    def encode_and_keep(self, images: Sequence[np.ndarray]) -> list[Arrays]:
        """Keeps some that were encoded alone, which is how the check of the cache would encode them again."""
        encoded = self.encode(images)
        if len(images) == 1 and len(self._kept) < _MOST_KEPT:
            self._kept[_name_of(images[0])] = encoded[0]
        return encoded

    def recall(self, image: np.ndarray) -> Arrays:
        """Its posterior, as this VAE has just given it, or else encoded now."""
        return self._kept.get(_name_of(image)) or self.encode([image])[0]

    def decode(self, latents: Tensor) -> np.ndarray:
        """In tiles on a small GPU, and in smaller ones if the denoiser leaves no room for those."""
        memory = self._runtime.memory
        is_small = memory and memory < 16 * GIB * latents[0, 0].numel() / 128**2
        *larger, smallest = _TILES[1:] if is_small else _TILES
        for tile in larger:
            try:
                return self._decoded(latents, tile)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
            free_memory()
        return self._decoded(latents, smallest)

    def _decoded(self, latents: Tensor, tile: int | None) -> np.ndarray:
        def compute() -> Batch:
            vae, adapter = self._on_device(), self._family.vae
            try:
                if tile:
                    adapter.enable_tiling(vae, tile)
                return {
                    "image": adapter.decode(vae, adapter.denormalize(latents).to(vae.device, self._dtype))
                }
            finally:
                vae.disable_tiling()  # or it would encode in tiles too

        image = self._finite(compute)[0]["image"].transpose(1, 2, 0)
        return ((image / 2 + 0.5).clip(0, 1) * 255).round().astype(np.uint8)
