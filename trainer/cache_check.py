"""Proof that the loader hands over what a fresh encode of the same items gives."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from ..configs.errors import SafelightError, Stale
from ..data.order import Visit
from .batches import Loader, View
from .encoders import Encoder, ImageCoder, TextCoder, image_tensor, tensors_of
from .families.base import Batch
from .job import Workspace
from .runtime import free_memory

_ITEMS = 3
_MARGIN = 3  # both encodes are rounded, and the rounding is measured once
_FLOOR = 0.02  # a difference below it needs no measurement
_CEILING = 0.5  # another item's entry is near 1


class Comparison(NamedTuple):
    difference: float
    limit: float


def _difference(found: Tensor, fresh: Tensor) -> float:
    """The relative error that nine rows in ten stay under."""
    if found.shape != fresh.shape or not found.isfinite().all():
        return float("inf")
    return float(((found - fresh).norm(dim=-1) / fresh.norm(dim=-1).clamp(min=1e-6)).quantile(0.9))


def compare(cached: Batch, encode: Callable[[], Batch], encoder: Encoder) -> list[Comparison]:
    """Compare each tensor of one item. Rounding alone can move T5-XXL's states by 20%."""
    fresh = encode()

    @functools.cache
    def rounded() -> Batch:
        with encoder.rounded_otherwise():
            return encode()

    def comparison(name: str) -> Comparison:
        difference = _difference(cached[name], fresh[name])
        rounding = _difference(rounded()[name], fresh[name]) if difference > _FLOOR else 0
        return Comparison(difference, min(max(_MARGIN * rounding, _FLOOR), _CEILING))

    return list(map(comparison, fresh))


def text_rows(text: Batch, tokens: int) -> Batch:
    """A row for each token, as the start token's state is large enough to hide the rest.

    The caption's own tokens are judged apart, or hundreds of rows of padding would outvote them.
    """
    rows = {**text, "states": text["states"][:tokens], "rest": text["states"][tokens:]}
    return {name: tensor for name, tensor in rows.items() if len(tensor)}


def _pictures(
    workspace: Workspace, loader: Loader, rows: list[tuple[View, Batch]]
) -> Iterator[list[Comparison]]:
    coder = ImageCoder(workspace)

    def encode(view: View, pixels: dict) -> Batch:
        fresh = {"latents": loader.noisy_inputs(view, coder.encode([pixels["image"]])[0])["latents"]}
        if "control" in pixels:
            fresh["control"] = image_tensor(pixels["control"])
        if "mask" in pixels:
            fresh["mask"] = torch.from_numpy(pixels["mask"])
        return {name: tensor.flatten() for name, tensor in fresh.items()}

    for view, row in rows:
        roles = workspace.latent_keys.of(view.example, view.flip)
        try:
            pixels = {role: workspace.pixels.of(view.example, role, view.flip) for role in roles}
        except Stale:
            continue  # training needs the store alone, so a dataset that has moved on is no fault
        cached = {name: tensor.flatten() for name, tensor in row.items()}
        yield compare(cached, functools.partial(encode, view, pixels), coder)


def _texts(workspace: Workspace, rows: list[tuple[View, Batch]]) -> Iterator[list[Comparison]]:
    coder = TextCoder(workspace)

    def encode(text: str, tokens: int) -> Batch:
        return text_rows(tensors_of(coder.encode([text])[0]), tokens)

    for view, row in rows:
        tokens = int(workspace.tokenizers.encode(view.text).ends[-1]) + 1
        cached = text_rows({name: row[name] for name in ("states", "pooled") if name in row}, tokens)
        yield compare(cached, functools.partial(encode, view.text, tokens), coder)


def check_caches(workspace: Workspace, loader: Loader) -> dict[str, dict[str, float]]:
    """For each cache in use, how many items were compared and the largest relative difference."""
    visits = [Visit(row, seed) for seed, row in enumerate(workspace.corpus.training_rows[:_ITEMS].tolist())]
    rows = [(view, {n: t[0] for n, t in loader.batch([view]).items()}) for view in loader.views(visits)]
    comparisons = {"latents": list(_pictures(workspace, loader, rows))}
    free_memory()
    if workspace.recipe.caches_text:
        comparisons["text"] = list(_texts(workspace, rows))
        free_memory()
    for cache, found in comparisons.items():
        for difference, limit in chain(*found):
            if difference > limit:
                raise SafelightError(
                    f"The {cache} cache differs from a fresh encode of the same items by {difference:.0%}, "
                    f"where rounding explains at most {limit:.0%}, so nothing was trained on it. "
                    f'Run with --force {cache}; if it recurs, set cache.precision = "float32".'
                )
    return {
        cache: {
            "items": len(found),
            "difference": max((each.difference for each in chain(*found)), default=0),
        }
        for cache, found in comparisons.items()
    }
