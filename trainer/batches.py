"""The training loader: from visits of examples to tensors, with every random number already drawn."""

from __future__ import annotations

import functools
import random
import threading
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..configs.errors import Stale
from ..data import captions
from ..data.corpus import Example
from ..data.order import Visit
from ..store.keys import seed_of
from ..store.packs import Arrays
from . import objectives
from .encoders import ImageCoder, TextCoder, image_tensor, padded, tensors_of
from .families.base import Batch, Family
from .job import Workspace


class View(NamedTuple):
    """An example as one visit shows it."""

    example: Example
    text: str
    flip: bool
    level: float
    seed: int


class Loader:
    def __init__(self, workspace: Workspace, family: Family) -> None:
        self._workspace, self._family, self._recipe = workspace, family, workspace.recipe
        self._latents = workspace.reader("latents")
        self._texts = workspace.reader("text") if self._recipe.caches_text else None
        self._counting = threading.Lock()
        self.reads: Counter[str] = Counter()
        """How many entries have come from each cache."""

    def _count(self, cache: str) -> None:
        with self._counting:
            self.reads[cache] += 1

    @property
    def runs_models(self) -> bool:
        return not self._recipe.cache.latents or not (self._texts or self._recipe.method.changes_text)

    def views(self, visits: Sequence[Visit]) -> list[View]:
        examples = self._workspace.corpus.take([row for row, _ in visits])
        return [self._view(example, seed) for (_, seed), example in zip(visits, examples, strict=True)]

    def _view(self, example: Example, seed: int) -> View:
        recipe, item, rng = self._recipe, example.item, random.Random(seed)
        flip = rng.random() < 0.5 and recipe.buckets.flip
        level = objectives.noise_level(rng.random(), recipe.train.timestep_range, recipe.train.timestep_bias)
        text = captions.drawn(
            item.caption, recipe.captions, item.is_class, seed_of(seed, "caption"), cached=recipe.caches_text
        )
        return View(example, text, flip, level, seed)

    def plain_view(self, example: Example, level: float, seed: int) -> View:
        """Without dropout or a flip, for measuring."""
        text = captions.varied(example.item.caption, self._recipe.captions, example.item.is_class, 0)
        return View(example, text, False, level, seed)

    def shape_of(self, views: Sequence[View]) -> tuple[int, ...]:
        """Batches with the same answer have tensors of the same shapes. Nothing is read to find it."""
        chunks = max(self._workspace.tokenizers.chunks(view.text) for view in views)
        masked = any(view.example.item.mask for view in views)
        geometry = views[0].example.geometry
        return len(views), geometry.width, geometry.height, chunks, masked

    def batch(self, views: Sequence[View], *, regularised: bool = False, share: slice = slice(None)) -> Batch:
        """Of `share` of the views, padded as the whole of them would be."""
        _, _, _, chunks, masked = self.shape_of(views)
        views = views[share]
        pictures = [self._picture(view) for view in views]
        if masked:
            for picture in pictures:
                picture.setdefault("mask", torch.ones_like(picture["latents"][:1]))
        if self._recipe.method.changes_text:
            texts = self._token_ids(views, chunks, regularised)
        else:
            texts = self._states(views, chunks)
        rows = [picture | text for picture, text in zip(pictures, texts, strict=True)]
        return {name: torch.stack([row[name] for row in rows]) for name in rows[0]}

    def _entry(self, key: str, name: str, shape: tuple[int, ...], dtype: type) -> Arrays:
        arrays = self._latents.read(key)
        if name not in arrays or any(a.shape != shape or a.dtype != dtype for a in arrays.values()):
            raise Stale(f"the cached entry {key} has the wrong shape or type; run with --force latents", "")
        self._count("latents")
        return arrays

    def _picture(self, view: View) -> Batch:
        keys, geometry = self._workspace.latent_keys.of(view.example, view.flip), view.example.geometry
        downscale, channels = self._workspace.model.downscale, self._workspace.model.latent_channels
        full = geometry.height, geometry.width, 3
        small = geometry.height // downscale, geometry.width // downscale
        if self._recipe.cache.latents:
            posterior = self._entry(keys["image"], "mean", (channels, *small), np.float32)
        else:
            pixels = self._entry(keys["image"], "image", full, np.uint8)["image"]
            (posterior,) = self._workspace.kept(ImageCoder).encode([pixels])
        picture = self.noisy_inputs(view, posterior)
        if "control" in keys:
            control = self._entry(keys["control"], "control", full, np.uint8)["control"]
            picture["control"] = image_tensor(control)
        if "mask" in keys:
            mask = self._entry(keys["mask"], "mask", (1, *small), np.float32)["mask"]
            picture["mask"] = torch.from_numpy(mask)
        return picture

    def noisy_inputs(self, view: View, posterior: Arrays) -> Batch:
        mean, deviation = torch.from_numpy(posterior["mean"]), torch.from_numpy(posterior["deviation"])
        generator = torch.Generator().manual_seed(view.seed >> 1)
        spread, noise = torch.randn((2, *mean.shape), generator=generator)
        offsets = torch.randn(len(mean), generator=generator)
        return {
            "latents": self._family.scaled(mean + deviation * spread),
            "noise": objectives.offset_noise(noise, offsets, self._recipe.train.noise_offset),
            "level": torch.tensor(view.level),
            "placement": torch.tensor(view.example.placement(view.flip), dtype=torch.float32),
        }

    def _encoded(self, text: str) -> Batch:
        if self._texts:
            arrays = self._texts.read(self._workspace.text_keys.of(text))
            length = self._workspace.tokenizers.length * self._workspace.text_keys.chunks(text)
            if len(arrays["states"]) != length:
                raise Stale("a cached caption has the wrong shape; run with --force text", "")
            self._count("text")
        else:
            (arrays,) = self._workspace.kept(TextCoder).encode([text])
        return tensors_of(arrays)

    @functools.cached_property
    def _empty_states(self) -> Tensor:
        return self._encoded("")["states"]

    def _states(self, views: Sequence[View], chunks: int) -> list[Batch]:
        length = chunks * self._workspace.tokenizers.length
        return [padded(self._encoded(view.text), length, lambda: self._empty_states) for view in views]

    def _token_ids(self, views: Sequence[View], chunks: int, regularised: bool) -> list[Batch]:
        method, tokenizers = self._recipe.method, self._workspace.tokenizers

        def arrange(seed: int, token: str, rows: list[int]) -> list[int]:
            rng = random.Random(seed_of(seed, token))
            rows = sorted(rows, key=lambda _: rng.random()) if method.vector_shuffle else rows
            kept = [row for row in rows if rng.random() >= method.vector_dropout]
            return kept or [rows[int(rng.random() * len(rows))]]

        def encoded(view: View) -> Batch:
            arranger = functools.partial(arrange, view.seed) if regularised else None
            ids, ends = tokenizers.encode(view.text, arranger, chunks)
            return {"ids": torch.from_numpy(ids), "ends": torch.from_numpy(ends)}

        return [encoded(view) for view in views]
