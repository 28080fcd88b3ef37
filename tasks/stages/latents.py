"""The latents stage. It also caches references, and controls and masks, cropped as their images are."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

from ...data.cache_entries import LatentKeys
from ...data.dataset import Example
from ...store.packs import ItemCache
from ...trainer.protocol.requests import CacheLatents, LatentEntry
from ..engine.caching import CacheStage
from .bucket import bucket_inputs, geometry_inputs
from .text import TextStage


class LatentsStage(CacheStage):
    name, task = "latents", "cache_latents"
    reads = ("scan", "bucket")

    @functools.cached_property
    def _keys(self) -> LatentKeys:
        return LatentKeys(self.recipe, self.context.digests)

    @property
    def cache(self) -> ItemCache:
        return ItemCache(self.store, self.name, self._keys.namespace)

    def inputs(self) -> dict[str, Any]:
        samples = {"images": self.context.summary["pictures"], "flip": self.recipe.buckets.flip}
        return {**self._keys.rules, **samples, "buckets": geometry_inputs(self.context)}

    def spelled_inputs(self) -> dict[str, Any]:
        return {**self.inputs(), "buckets": bucket_inputs(self.context)}

    def _examples(self) -> Iterator[Example]:
        """A reference is cached as any image is, so one that several pairs have is encoded once."""
        return (each for example in self.context.dataset() for each in (example, *example.references()))

    @property
    def _bytes_per_pixel(self) -> dict[str, float]:
        cell, channels = self.context.model.vae_scale_factor**2, self.context.model.latent_channels
        return {
            "image": 8 * channels / cell if self.recipe.cache.latents else 3,
            "control": 3,
            "mask": 4 / cell,
        }

    def keyless_details(self) -> dict[str, Any]:
        """Before the model is downloaded: the size of all the images' latents."""
        if self.context.model.is_fetched:
            return {}
        dataset, flips = self.context.dataset(), 1 + self.recipe.buckets.flip
        pixels = (dataset.column("width").astype(int) * dataset.column("height")).sum()
        return {
            "bytes": int(pixels * flips * (1 + self.context.reference_count) * self._bytes_per_pixel["image"])
        }

    def wanted(self) -> Iterator[dict[str, int]]:
        per_pixel = self._bytes_per_pixel
        for example in self._examples():
            area = example.geometry.width * example.geometry.height
            for flip in self._keys.flips:
                yield {key: int(area * per_pixel[role]) for role, key in self._keys.of(example, flip).items()}

    def least_bytes(self) -> int:
        """With the text's, which would otherwise find the disk full only after hours of encoding images."""
        text = TextStage(dataclasses.replace(self.context, min_generation=""))
        return self.estimate().details["bytes"] + (0 if text.skip_reason() else text.least_bytes())

    def fill(self, missing: list[str]) -> None:
        wanted = set(missing)

        def entries() -> Iterator[tuple[str, Any]]:
            for example in self._examples():
                for flip in self._keys.flips:
                    for role, key in self._keys.of(example, flip).items():
                        if key in wanted:
                            wanted.remove(key)  # a duplicate image is encoded once
                            yield key, LatentEntry(role, *example, flip)

        self.context.encode(CacheLatents, self.cache, entries(), len(missing))
