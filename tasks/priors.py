"""The priors stage: class images, drawn by the base model."""

from __future__ import annotations

import functools
from typing import Any

from ..data.images import png_bytes
from ..store.keys import key_of, seed_of
from ..store.packs import ItemCache
from ..store.results import Draft
from ..trainer.pictures import Picture, drawing_inputs
from .cached import CacheStage
from .scan import check_data
from .stage import Work


class PriorsStage(CacheStage):
    name = "priors"

    def reason_to_skip(self) -> str | None:
        is_given = self.recipe.prior and self.recipe.prior.path
        return "the class images come from prior.path" if is_given else None

    @functools.cached_property
    def _drawing(self) -> dict[str, Any]:
        digests = self.run.digests  # first, as it may fetch the model
        return drawing_inputs(self.recipe, self.run.model, digests)

    @functools.cached_property
    def _pictures(self) -> dict[str, Picture]:
        prior = self.recipe.prior
        assert prior
        width, height = self.recipe.buckets.size
        space = key_of(self._drawing)
        settings = prior.model_dump(include={"prompt", "negative", "guidance", "steps"})
        seeds = (seed_of(self.recipe.seed, "prior", index) for index in range(prior.images))
        pictures = (Picture(**settings, width=width, height=height, seed=seed) for seed in seeds)
        return {picture.key(space, None): picture for picture in pictures}

    @property
    def cache(self) -> ItemCache:
        return ItemCache(self.store, self.name, key_of(self._drawing))

    def inputs(self) -> dict[str, Any]:
        assert self.recipe.prior
        settings = self.recipe.prior.keyed("weight")
        return {**self._drawing, **settings, "resolution": self.recipe.buckets.size, "seed": self.recipe.seed}

    def wanted(self) -> list[dict[str, int]]:
        # The pixels in a pack, and at most as much again as a PNG.
        return [{key: 6 * picture.width * picture.height} for key, picture in self._pictures.items()]

    def fill(self, missing: list[str]) -> None:
        check_data(self.run)  # a fault in the subject's images should not wait for hours of drawing
        pictures = {key: self._pictures[key].model_dump() for key in missing}
        order = {"tuned": False, "checkpoint": None, "pictures": pictures}
        self.run.in_child("sampling.draw", kind=self.name, space=key_of(self._drawing), orders=[order])

    def build(self, draft: Draft) -> Work:
        work, reader = self.need.reader(self.fill, draft)
        for number, key in enumerate(self._pictures):
            (draft.folder / f"class-{number:05d}.png").write_bytes(png_bytes(reader.read(key)["image"]))
        self.run.forget_data()  # the datasets now have one more among them
        return work
