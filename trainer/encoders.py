"""The frozen VAE and text encoders, for the caches and for drawing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..configs.errors import UserError
from ..store.packs import Arrays, all_finite
from .families import family_of
from .families.base import Batch, Networks
from .jitter import jittered
from .job import Workspace
from .portions import Portions
from .runtime import GIB, Runtime, free_memory

_BUSY_PIXELS = 4 * 1024**2
_BUSY_TOKENS = 2048


def _signed(pixels: Tensor) -> Tensor:
    return pixels.movedim(-1, -3).contiguous() / 127.5 - 1


def image_tensor(pixels: np.ndarray) -> Tensor:
    """From uint8 [H, W, 3] to [3, H, W] in [-1, 1]."""
    return _signed(torch.from_numpy(pixels))


def tensors_of(arrays: Arrays) -> Batch:
    return {name: torch.from_numpy(array).float() for name, array in arrays.items()}


def padded(text: Batch, length: int, empty: Callable[[], Tensor]) -> Batch:
    """With the empty text's states added until it is as long as its neighbours."""
    states = text["states"]
    while len(states) < length:
        states = torch.cat([states, empty()])
    return {**text, "states": states}


class Encoder:
    """Networks that go over to float32 when half precision overflows."""

    def __init__(self, workspace: Workspace, names: list[str], title: str) -> None:
        self._workspace, self._names, self._title = workspace, names, title
        self._runtime = Runtime.of(workspace.recipe)
        self._family = family_of(workspace.model, workspace.recipe, self._runtime.device)
        self._dtype = self._runtime.cache_dtype
        self._networks: Networks = self._family.load(names, self._dtype)
        self._portions = Portions()

    def rounded_otherwise(self) -> AbstractContextManager[None]:
        """Meanwhile it rounds as another machine might have: "auto" is bfloat16 on most GPUs."""
        precision = self._workspace.recipe.cache.precision
        # A GPU convolves float32 in TF32, which has float16's digits.
        dtype = torch.bfloat16 if precision in ("auto", "bfloat16") else torch.float16
        return jittered(self._networks.values(), torch.finfo(dtype).eps)

    def _each(self, compute: Callable[[Sequence[Any]], Batch], items: Sequence[Any]) -> list[Arrays]:
        return self._portions.map(lambda portion: self._finite(lambda: compute(portion)), items)

    @torch.no_grad()
    def _finite(self, compute: Callable[[], Batch]) -> list[Arrays]:
        """One for each row."""
        arrays = {name: tensor.float().cpu().numpy() for name, tensor in compute().items()}
        if all_finite(arrays):
            return [dict(zip(arrays, row, strict=True)) for row in zip(*arrays.values(), strict=True)]
        if self._dtype == torch.float32:
            raise UserError(
                f"model: the {self._title} gives values that are not finite. "
                "Its weights are broken; replace them."
            )
        self._workspace.note(f"The {self._title} overflows in half precision, so it runs in float32.")
        self._networks.clear()
        free_memory()
        self._dtype = torch.float32
        self._networks = self._family.load(self._names, self._dtype)
        return self._finite(compute)


class ImageCoder(Encoder):
    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace, ["vae"], "VAE")

    def at_once(self, pixels: np.ndarray) -> int:
        return self._runtime.at_once(pixels[..., 0].size / _BUSY_PIXELS)

    def encode(self, images: Sequence[np.ndarray]) -> list[Arrays]:
        """Images of one size."""

        def compute(portion: Sequence[np.ndarray]) -> Batch:
            # As bytes, a quarter as much to upload; the arithmetic is the card's.
            pixels = torch.stack([torch.from_numpy(image).to(self._runtime.device) for image in portion])
            posterior = self._networks["vae"].encode(_signed(pixels).to(self._dtype)).latent_dist
            return {"mean": posterior.mean, "deviation": posterior.std}

        return self._each(compute, images)

    def decode(self, latents: Tensor) -> np.ndarray:
        def compute() -> Batch:
            vae, memory = self._networks["vae"], self._runtime.memory
            if memory and memory < 16 * GIB * latents[0, 0].numel() / 128**2:
                vae.enable_tiling()
                vae.tile_sample_min_size = 512
                vae.tile_latent_min_size = 512 // self._workspace.model.downscale
            return {"image": vae.decode(self._family.unscaled(latents).to(vae.device, self._dtype)).sample}

        image = self._finite(compute)[0]["image"].transpose(1, 2, 0)
        return ((image / 2 + 0.5).clip(0, 1) * 255).round().astype(np.uint8)


class TextCoder(Encoder):
    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace, workspace.model.family.encoders, "text encoder")

    def at_once(self, text: str) -> int:
        tokens = self._workspace.tokenizers.length * self._workspace.text_keys.chunks(text)
        return self._runtime.at_once(tokens / _BUSY_TOKENS)

    def encode(self, texts: Sequence[str]) -> list[Arrays]:
        """Texts with as many chunks."""
        tokens = [self._workspace.tokenizers.encode(text) for text in texts]
        encoded = self._each(lambda portion: self._family.encode_tokens(self._networks, portion), tokens)
        return list(map(self._narrowed, encoded))

    def _narrowed(self, arrays: Arrays) -> Arrays:
        # What half precision computed loses next to nothing in float16, at half the bytes.
        fits = self._dtype != torch.float32 and all(abs(array).max() < 6e4 for array in arrays.values())
        return {name: array.astype(np.float16) for name, array in arrays.items()} if fits else arrays
