"""The collator: from sample indices to a batch of tensors, with every random number already drawn."""

from __future__ import annotations

import functools
import random
import threading
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...configs.errors import Stale
from ...data import captions
from ...data.dataset import Example
from ...data.sampler import SampleIndex
from ...models.text import TextInput
from ...store.keys import seed_of
from ...store.packs import Arrays
from .. import objectives
from ..context import WorkerContext
from ..encoding.text import PromptEncoder, padded, tensors_of
from ..encoding.vae import Vae, image_tensor
from ..families.base import Batch, Family, named_references


class Sample(NamedTuple):
    """An example with the caption, flip, timestep and seed of one draw."""

    example: Example
    text: str
    flip: bool
    quantile: float
    seed: int
    follows_base: bool = False
    """Whether its target is the base model's prediction."""


class Collator:
    def __init__(self, context: WorkerContext, family: Family) -> None:
        self._context, self._family, self._recipe = context, family, context.recipe
        self._latents = context.reader("latents")
        self._texts = context.reader("text") if self._recipe.caches_text else None
        self._counting = threading.Lock()
        self.reads: Counter[str] = Counter()
        """How many entries have come from each cache."""

    def _count(self, cache: str) -> None:
        with self._counting:
            self.reads[cache] += 1

    @property
    def runs_models(self) -> bool:
        return not self._recipe.cache.latents or not (self._texts or self._recipe.method.changes_text)

    def samples(self, indices: Sequence[SampleIndex]) -> list[Sample]:
        examples = self._context.dataset.take([row for row, _ in indices])
        return [self._sample(example, seed) for (_, seed), example in zip(indices, examples, strict=True)]

    def _sample(self, example: Example, seed: int) -> Sample:
        recipe, item, rng = self._recipe, example.item, random.Random(seed)
        flip = rng.random() < 0.5 and recipe.buckets.flip
        quantile = objectives.timestep_quantile(
            rng.random(), recipe.train.timestep_range, recipe.train.timestep_bias
        )
        text = captions.drawn(
            item.caption, recipe.captions, item.is_class, seed_of(seed, "caption"), cached=recipe.caches_text
        )
        return Sample(example, text, flip, quantile, seed)

    def plain_sample(self, example: Example, quantile: float, seed: int) -> Sample:
        """A sample without dropout or a flip, for measuring."""
        text = captions.varied(example.item.caption, self._recipe.captions, example.item.is_class, 0)
        return Sample(example, text, False, quantile, seed)

    def text_length(self, text: str) -> int:
        return self._family.text.length(text)

    def text_input(self, sample: Sample) -> TextInput:
        if not sample.example.item.references:
            return TextInput(sample.text)
        return self._context.text_keys.input_of(sample.text, sample.example, sample.flip)

    def _reference_sides(self, sample: Sample) -> tuple[int, ...]:
        return tuple(side for each in sample.example.references() for side in each.geometry[-2:])

    def in_passes(self, samples: Sequence[Sample]) -> list[list[Sample]]:
        """One bucket's samples, apart where the denoiser cannot take them together."""
        groups, spec = defaultdict(list), self._family.text
        for sample in samples:
            length = None if spec.mixes_lengths else spec.length(self.text_input(sample).text)
            groups[length, self._reference_sides(sample)].append(sample)
        return list(groups.values())

    def shape_of(self, samples: Sequence[Sample]) -> tuple[int, ...]:
        """Batches with the same answer have tensors of the same shapes. Nothing is read to find it."""
        spec = self._family.text
        lengths = [spec.length(self.text_input(sample).text) for sample in samples]
        length = spec.padded_length(max(lengths))
        has_loss_mask = any(sample.example.item.mask for sample in samples)
        width, height = samples[0].example.geometry.width, samples[0].example.geometry.height
        is_all_attended = spec.attended_length(min(lengths)) == length
        sizes = len(samples), width, height, *self._reference_sides(samples[0])
        return *sizes, is_all_attended, length, has_loss_mask, samples[0].follows_base

    def batch(
        self, samples: Sequence[Sample], *, regularised: bool = False, share: slice = slice(None)
    ) -> Batch:
        """Collate this rank's `share`, padded to the global batch's length."""
        *_, length, masked, follows_base = self.shape_of(samples)
        samples = samples[share]
        image_rows = [self._image_row(sample) for sample in samples]
        if masked:
            for image_row in image_rows:
                image_row.setdefault("mask", torch.ones_like(image_row["latents"][:1]))
        if self._recipe.method.changes_text:
            texts = self._token_ids(samples, length, regularised)
        else:
            texts = self._prompt_embeds(samples, length)
        rows = [image_row | text for image_row, text in zip(image_rows, texts, strict=True)]
        batch = {name: torch.stack([row[name] for row in rows]) for name in rows[0]}
        batch = self._family.marked_if_all_attended(batch)
        # The train step fills the target in. Until then, noise serves the self-checks.
        return batch | {"target": batch["noise"]} if follows_base else batch

    def _entry(self, key: str, name: str, shape: tuple[int, ...], dtype: type) -> Arrays:
        arrays = self._latents.read(key)
        if name not in arrays or any(a.shape != shape or a.dtype != dtype for a in arrays.values()):
            raise Stale(f"the cached entry {key} has the wrong shape or type; run with --force latents", "")
        self._count("latents")
        return arrays

    def _posterior(self, example: Example, flip: bool) -> Arrays:
        key, model = self._context.latent_keys.of(example, flip)["image"], self._context.model
        height, width = example.geometry.height, example.geometry.width
        if not self._recipe.cache.latents:
            pixels = self._entry(key, "image", (height, width, 3), np.uint8)["image"]
            return self._context.kept(Vae).encode([pixels])[0]
        shape = model.latent_channels, height // model.vae_scale_factor, width // model.vae_scale_factor
        return self._entry(key, "mean", shape, np.float32)

    def _image_row(self, sample: Sample) -> Batch:
        keys, geometry = self._context.latent_keys.of(sample.example, sample.flip), sample.example.geometry
        image_row = self.noisy_inputs(sample, self._posterior(sample.example, sample.flip))
        full, small = (geometry.height, geometry.width, 3), image_row["latents"].shape[1:]
        modes = (self._posterior(each, sample.flip)["mean"] for each in sample.example.references())
        image_row |= named_references(self._family.vae.normalize(torch.from_numpy(mode)) for mode in modes)
        if "control" in keys:
            control = self._entry(keys["control"], "control", full, np.uint8)["control"]
            image_row["control"] = image_tensor(control)
        if "mask" in keys:
            mask = self._entry(keys["mask"], "mask", (1, *small), np.float32)["mask"]
            image_row["mask"] = torch.from_numpy(mask)
        return image_row

    def noisy_inputs(self, sample: Sample, posterior: Arrays) -> Batch:
        mean, std = torch.from_numpy(posterior["mean"]), torch.from_numpy(posterior["deviation"])
        generator = torch.Generator().manual_seed(sample.seed >> 1)
        spread, noise = torch.randn((2, *mean.shape), generator=generator)
        offsets = torch.randn(len(mean), generator=generator)
        return {
            "latents": self._family.vae.normalize(mean + std * spread),
            "noise": objectives.offset_noise(noise, offsets, self._recipe.train.noise_offset),
            "quantile": torch.tensor(sample.quantile),
            "time_ids": torch.tensor(sample.example.time_ids(sample.flip), dtype=torch.float32),
        }

    def _encoded(self, text: str, images: Sequence[str] = ()) -> Batch:
        if self._texts:
            row = tensors_of(self._texts.read(self._context.text_keys.of(text, images)))
            if len(row["prompt_embeds"]) != self._family.text.length(text):
                raise Stale("a cached caption has the wrong shape; run with --force text", "")
            self._count("text")
            return row
        return tensors_of(self._context.kept(PromptEncoder).encode([text])[0])

    @functools.cached_property
    def _empty_embeds(self) -> Tensor:
        return self._encoded("")["prompt_embeds"]

    def _prompt_embeds(self, samples: Sequence[Sample], length: int) -> list[Batch]:
        rows = (self._encoded(*self.text_input(sample)) for sample in samples)
        return [padded(row, self._family.text, length, lambda: self._empty_embeds) for row in rows]

    def _token_ids(self, samples: Sequence[Sample], length: int, regularised: bool) -> list[Batch]:
        method = self._recipe.method

        def arrange(seed: int, token: str, rows: list[int]) -> list[int]:
            rng = random.Random(seed_of(seed, token))
            rows = sorted(rows, key=lambda _: rng.random()) if method.vector_shuffle else rows
            kept = [row for row in rows if rng.random() >= method.vector_dropout]
            return kept or [rows[int(rng.random() * len(rows))]]

        def encoded(sample: Sample) -> Batch:
            arranger = functools.partial(arrange, sample.seed) if regularised else None
            ids, eos_positions = self._family.text.encode(sample.text, arranger, length)
            return {"ids": torch.from_numpy(ids), "eos_positions": torch.from_numpy(eos_positions)}

        return [encoded(sample) for sample in samples]
