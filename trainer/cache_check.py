"""Proof that the loader hands over what a fresh encode of the same items gives."""

from __future__ import annotations

import torch
from torch import Tensor

from ..configs.errors import SafelightError, Stale
from ..data.order import Visit
from .batches import Loader, View
from .encoders import ImageCoder, TextCoder, image_tensor, tensors_of
from .job import Workspace
from .runtime import free_memory

_ITEMS = 3
_TOLERANCE = 0.1  # a cache may have been made on another device in bfloat16; another item's entry is near 1


def _difference(cached: Tensor, fresh: Tensor, by_row: bool = False) -> float:
    """Relative error. Text goes by token, as the start mark's state is so large that it hides the rest."""
    if cached.shape != fresh.shape:
        return float("inf")
    dim = -1 if by_row else None
    return float(((cached - fresh).norm(dim=dim) / fresh.norm(dim=dim).clamp(min=1e-6)).quantile(0.9))


def _picture_differences(
    workspace: Workspace, loader: Loader, views: list[View], batches: list[dict[str, Tensor]]
) -> list[float]:
    coder, found = ImageCoder(workspace), []
    for view, batch in zip(views, batches, strict=True):
        try:
            pixels = {
                role: workspace.pixels.of(view.example, role, view.flip)
                for role in workspace.latent_keys.of(view.example, view.flip)
            }
        except Stale:
            continue  # training needs the store alone, so a dataset that has moved on is no fault
        fresh = {"latents": loader.noisy_inputs(view, coder.encode([pixels["image"]])[0])["latents"]}
        if "control" in pixels:
            fresh["control"] = image_tensor(pixels["control"])
        if "mask" in pixels:
            fresh["mask"] = torch.from_numpy(pixels["mask"])
        found.append(max(_difference(batch[name][0], tensor) for name, tensor in fresh.items()))
    return found


def _text_differences(
    workspace: Workspace, views: list[View], batches: list[dict[str, Tensor]]
) -> list[float]:
    coder = TextCoder(workspace)
    return [
        max(
            _difference(batch[name][0], fresh, by_row=True)
            for name, fresh in tensors_of(coder.encode([view.text])[0]).items()
        )
        for view, batch in zip(views, batches, strict=True)
    ]


def check_caches(workspace: Workspace, loader: Loader) -> dict[str, dict[str, float]]:
    """For each cache in use, how many items were compared and the largest relative difference."""
    rows = workspace.corpus.training_rows[:_ITEMS].tolist()
    views = loader.views([Visit(row, seed) for seed, row in enumerate(rows)])
    batches = [loader.batch([view]) for view in views]
    differences = {"latents": _picture_differences(workspace, loader, views, batches)}
    free_memory()
    if workspace.recipe.caches_text:
        differences["text"] = _text_differences(workspace, views, batches)
        free_memory()
    for cache, found in differences.items():
        if not all(difference <= _TOLERANCE for difference in found):
            raise SafelightError(
                f"The {cache} cache differs from a fresh encode of the same items by {max(found):.0%}, "
                "so nothing was trained on it. "
                f'Run with --force {cache}; if it recurs, set cache.precision = "float32".'
            )
    return {
        cache: {"items": len(found), "difference": max(found, default=0)}
        for cache, found in differences.items()
    }
