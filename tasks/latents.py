"""The latents stage. It also caches controls and masks, cropped as their images are."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

from ..data.entries import LatentKeys
from ..store.packs import ItemCache
from .bucket import bucket_inputs
from .cached import CacheStage


class LatentsStage(CacheStage):
    name = "latents"
    after = ("bucket",)

    @functools.cached_property
    def _keys(self) -> LatentKeys:
        return LatentKeys(self.recipe, self.run.digests)

    @property
    def cache(self) -> ItemCache:
        return ItemCache(self.store, self.name, self._keys.space)

    def inputs(self) -> dict[str, Any]:
        pictures = {"images": self.run.summary["pictures"], "flip": self.recipe.buckets.flip}
        return {**self._keys.rules, **pictures, "buckets": bucket_inputs(self.run)}

    def wanted(self) -> Iterator[dict[str, int]]:
        cell, channels = self.run.model.downscale**2, self.run.model.latent_channels
        per_pixel = {
            "image": 8 * channels / cell if self.recipe.cache.latents else 3,
            "control": 3,
            "mask": 4 / cell,
        }
        for example in self.run.corpus:
            area = example.geometry.width * example.geometry.height
            for flip in self._keys.flips:
                yield {key: int(area * per_pixel[role]) for role, key in self._keys.of(example, flip).items()}

    def fill(self, missing: list[str]) -> None:
        wanted = set(missing)

        def entries() -> Iterator[tuple[str, Any]]:
            for example in self.run.corpus:
                for flip in self._keys.flips:
                    for role, key in self._keys.of(example, flip).items():
                        if key in wanted:
                            wanted.remove(key)  # a duplicate image is encoded once
                            yield key, (role, *example, flip)

        self.run.encode(self._keys.space, entries(), len(missing))
