"""The frozen VAE and text encoders, on one item at a time, so that no item depends on its neighbours."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ..configs.errors import UserError
from ..store.packs import Arrays, all_finite
from .families import family_of
from .families.base import Networks
from .job import Workspace
from .runtime import GIB, Runtime, free_memory


def image_tensor(pixels: np.ndarray) -> Tensor:
    """From uint8 [H, W, 3] to [3, H, W] in [-1, 1]."""
    return torch.from_numpy(pixels).permute(2, 0, 1).contiguous() / 127.5 - 1


class _Frozen:
    """Networks that go over to float32 when half precision overflows."""

    def __init__(self, workspace: Workspace, names: list[str], title: str) -> None:
        self._workspace, self._names, self._title = workspace, names, title
        self._runtime = Runtime.of(workspace.recipe)
        self._family = family_of(workspace.model, workspace.recipe, self._runtime.device)
        self._dtype = self._runtime.cache_dtype
        self._networks: Networks = self._family.load(names, self._dtype)

    @torch.no_grad()
    def _finite(self, compute: Callable[[], dict[str, Tensor]]) -> Arrays:
        arrays = {name: tensor[0].float().cpu().numpy() for name, tensor in compute().items()}
        if all_finite(arrays):
            return arrays
        if self._dtype == torch.float32:
            raise UserError(
                f"model: the {self._title} gives values that are not finite. Its weights are "
                f"broken; replace them."
            )
        self._workspace.note(f"The {self._title} overflows in half precision, so it runs in float32.")
        self._networks.clear()
        free_memory()
        self._dtype = torch.float32
        self._networks = self._family.load(self._names, self._dtype)
        return self._finite(compute)


class ImageCoder(_Frozen):
    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace, ["vae"], "VAE")

    def encode(self, pixels: np.ndarray) -> Arrays:
        def compute() -> dict[str, Tensor]:
            image = image_tensor(pixels)[None].to(self._runtime.device, self._dtype)
            posterior = self._networks["vae"].encode(image).latent_dist
            return {"mean": posterior.mean, "deviation": posterior.std}

        return self._finite(compute)

    def decode(self, latents: Tensor) -> np.ndarray:
        def compute() -> dict[str, Tensor]:
            vae, memory = self._networks["vae"], self._runtime.memory
            if memory and memory < 16 * GIB * latents[0, 0].numel() / 128**2:
                vae.enable_tiling()
                vae.tile_sample_min_size, vae.tile_latent_min_size = (
                    512,
                    512 // self._workspace.model.downscale,
                )
            return {"image": vae.decode(self._family.unscaled(latents).to(vae.device, self._dtype)).sample}

        image = self._finite(compute)["image"].transpose(1, 2, 0)
        return ((image / 2 + 0.5).clip(0, 1) * 255).round().astype(np.uint8)


class TextCoder(_Frozen):
    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace, workspace.model.family.encoders, "text encoder")

    def encode(self, text: str) -> Arrays:
        tokens = self._workspace.tokenizers.encode(text)
        ids, ends = (torch.from_numpy(array)[None].to(self._runtime.device) for array in tokens)
        arrays = self._finite(lambda: self._family.encode_text(self._networks, ids, ends))
        # What half precision computed loses next to nothing in float16, at half the bytes.
        fits = self._dtype != torch.float32 and all(abs(array).max() < 6e4 for array in arrays.values())
        return {name: array.astype(np.float16) for name, array in arrays.items()} if fits else arrays
