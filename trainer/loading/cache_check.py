"""Proof that the loader hands over what a fresh encode of the same items gives."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...configs.errors import SafelightError, Stale
from ...data.sampler import SampleIndex
from ...store.packs import Arrays
from ..context import WorkerContext
from ..device import free_memory
from ..encoding.base import Encoder
from ..encoding.text import PromptEncoder, tensors_of
from ..encoding.vae import Vae, image_tensor
from ..families.base import Batch, references_in
from ..loaded import TEXT
from ..timeline import timed
from .collator import Collator, Sample

_ITEMS = 3
_MARGIN = 3  # both encodes are rounded, and the rounding is measured once
_FLOOR = 0.02  # a difference below it needs no measurement
_CEILING = 0.5  # another item's entry is near 1


class CacheComparison(NamedTuple):
    difference: float
    limit: float


def _difference(found: Tensor, fresh: Tensor) -> float:
    """The relative error that nine rows in ten stay under."""
    if found.shape != fresh.shape or not found.isfinite().all():
        return float("inf")
    return float(((found - fresh).norm(dim=-1) / fresh.norm(dim=-1).clamp(min=1e-6)).quantile(0.9))


def compare(
    cached: Batch, encode: Callable[[], Batch], encoder: Encoder, fresh: Batch | None = None
) -> list[CacheComparison]:
    """Compare each tensor of one item. Rounding alone can move T5-XXL's states by 20%."""
    fresh = fresh or encode()

    @functools.cache
    def rounded() -> Batch:
        with encoder.rounded_otherwise():
            return encode()

    def comparison(name: str) -> CacheComparison:
        difference = _difference(cached[name], fresh[name])
        rounding = _difference(rounded()[name], fresh[name]) if difference > _FLOOR else 0
        return CacheComparison(difference, min(max(_MARGIN * rounding, _FLOOR), _CEILING))

    return list(map(comparison, fresh))


def text_rows(text: Batch, tokens: int) -> Batch:
    """A row for each token, as the start token's state is large enough to hide the rest.

    The caption's own tokens are judged apart, or hundreds of rows of padding would outvote them.
    """
    rows = {**text, "prompt_embeds": text["prompt_embeds"][:tokens], "rest": text["prompt_embeds"][tokens:]}
    return {name: tensor for name, tensor in rows.items() if len(tensor)}


def _references(context: WorkerContext, sample: Sample) -> list[np.ndarray]:
    return [context.pixels.of(each, flip=sample.flip) for each in sample.example.references()]


def _images(
    context: WorkerContext, collator: Collator, rows: list[tuple[Sample, Batch]]
) -> Iterator[list[CacheComparison]]:
    encoder = Vae(context)

    def encode(sample: Sample, pixels: dict, known: Arrays | None = None) -> Batch:
        posterior = known or encoder.encode([pixels["image"]])[0]
        fresh = {"latents": collator.noisy_inputs(sample, posterior)["latents"]}
        if "control" in pixels:
            fresh["control"] = image_tensor(pixels["control"])
        if "mask" in pixels:
            fresh["mask"] = torch.from_numpy(pixels["mask"])
        return {name: tensor.flatten() for name, tensor in fresh.items()}

    def encode_reference(image: np.ndarray) -> Batch:
        return {"latents": encoder.reference_latents(image).flatten()}

    for sample, row in rows:
        roles = context.latent_keys.of(sample.example, sample.flip)
        try:
            pixels = {role: context.pixels.of(sample.example, role, sample.flip) for role in roles}
            references = _references(context, sample)
        except Stale:
            continue  # training needs the store alone, so a dataset that has moved on is no fault
        cached = {name: tensor.flatten() for name, tensor in row.items()}
        fresh = encode(sample, pixels, encoder.recall(pixels["image"]))
        found = compare(cached, functools.partial(encode, sample, pixels), encoder, fresh)
        for latents, image in zip(references_in(row), references, strict=True):
            found += compare(
                {"latents": latents.flatten()}, functools.partial(encode_reference, image), encoder
            )
        yield found


def _texts(
    context: WorkerContext, collator: Collator, rows: list[tuple[Sample, Batch]]
) -> Iterator[list[CacheComparison]]:
    encoder, spec = PromptEncoder(context), context.model.family.text(context.model, context.recipe)

    def encode(text: str, images: list[np.ndarray], tokens: int) -> Batch:
        return text_rows(tensors_of(encoder.encode_one(text, images)), tokens)

    for sample, row in rows:
        text, seen = collator.text_input(sample)
        try:
            images = _references(context, sample) if seen else []
        except Stale:
            continue
        tokens = int(spec.encode(text).eos_positions[-1]) + 1
        unpadded = {**row, "prompt_embeds": row["prompt_embeds"][: spec.length(text)]}
        cached = text_rows(
            {name: unpadded[name] for name in ("prompt_embeds", "pooled") if name in row}, tokens
        )
        yield compare(cached, functools.partial(encode, text, images, tokens), encoder)


@timed("checks")
def check_caches(context: WorkerContext, collator: Collator) -> dict[str, dict[str, float]]:
    """For each cache in use, how many items were compared and the largest relative difference."""
    indices = [
        SampleIndex(row, seed) for seed, row in enumerate(context.dataset.training_rows[:_ITEMS].tolist())
    ]
    rows = [
        (sample, {n: t[0] for n, t in collator.batch([sample]).items()})
        for sample in collator.samples(indices)
    ]
    # The text first: its encoders may still be loaded, and the VAE may not fit beside them.
    texts = {"text": list(_texts(context, collator, rows))} if context.recipe.caches_text else {}
    context.loaded.drop(TEXT)
    free_memory()
    comparisons = {"latents": list(_images(context, collator, rows)), **texts}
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
