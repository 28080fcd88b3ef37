"""Samples of the recipe's prompts from the base model and some checkpoints, each cached by itself."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...data.grids import image_grid
from ...data.images import png_bytes
from ...store.keys import key_of
from ...store.packs import ItemCache, ItemReader
from ...store.results import Draft, Result
from ...trainer.checkpoint_manager import INT8_MARK
from ...trainer.protocol.requests import EncodePrompts, GenerateSamples, SampleGroup
from ...trainer.protocol.samples import SampleRequest, sampling_inputs
from ..engine.caching import CacheRequest
from ..engine.context import StageContext
from ..engine.inputs import has_old_int8, method_inputs
from ..engine.stage import Work
from .prompts import Row, rows_of

BASE = "base"
_CELL = 384


def label_of(step: int) -> str:
    return f"step-{step}"


def step_of(label: str) -> int:
    return 0 if label == BASE else int(label.removeprefix("step-"))


def grid_name(evaluation: Result, step: int) -> str:
    """The file with a checkpoint's samples beside the base model's. `grid.png` is the recommended one's."""
    return name if (name := f"grid-{label_of(step)}.png") in evaluation.files else "grid.png"


def tuned_identity(context: StageContext) -> list[Any]:
    """What a checkpoint's identity has beside the digest of its weights."""
    return [method_inputs(context), context.recipe.export.precision]


def identities_of(context: StageContext, checkpoints: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """What sets each model apart in the keys of its samples and losses, by its label."""
    method, precision = tuned_identity(context)
    tuned = {label_of(c["step"]): [c["weights"], method, precision] for c in checkpoints}
    # To the base model, a new token means the words that it starts from.
    base = method.get("tokens")
    is_old = context.has("train") and has_old_int8(context.recipe, context.result("train"))
    if context.recipe.train.quantize == "int8" and not is_old:  # both sides need the same arithmetic
        base = [base, INT8_MARK]
    return {BASE: base, **tuned}


def samples_cache(context: StageContext) -> ItemCache:
    namespace = key_of(sampling_inputs(context.recipe, context.model, context.digests))
    return ItemCache(context.store, "samples", namespace)


class SampleSet:
    def __init__(self, context: StageContext, checkpoints: Sequence[Mapping[str, Any]]) -> None:
        self._context = context = context.for_samples()
        self.rows = rows_of(context)
        self.namespace = key_of(sampling_inputs(context.recipe, context.model, context.digests))
        self.cache = samples_cache(context)
        self.manifests = {BASE: None, **{label_of(c["step"]): c["manifest"] for c in checkpoints}}
        self.identities = identities_of(context, checkpoints)
        self.row_counts = dict.fromkeys(self.manifests, len(self.rows))
        """How many of the rows, from the first on, each model is sampled with."""
        self._reader: ItemReader

    @property
    def samples(self) -> list[SampleRequest]:
        return self.samples_of(BASE)

    def rows_of(self, label: str) -> list[Row]:
        return self.rows[: self.row_counts[label]]

    def samples_of(self, label: str) -> list[SampleRequest]:
        return [sample for row in self.rows_of(label) for sample in row.samples]

    def key(self, label: str, sample: SampleRequest) -> str:
        return sample.key(self.namespace, self.identities[label])

    def keyed(self) -> dict[str, SampleRequest]:
        return {
            self.key(label, sample): sample for label in self.manifests for sample in self.samples_of(label)
        }

    def cache_request(self) -> CacheRequest:
        items = [{key: 6 * sample.width * sample.height} for key, sample in self.keyed().items()]
        return CacheRequest(self._context, self.cache, items)

    def encode_prompts(self) -> None:
        if self.rows and not self._context.recipe.method.changes_text:
            self.cache_guides()
            self._context.call(EncodePrompts(self.samples, self.namespace))

    def cache_guides(self) -> None:
        if guides := {guide.key: guide for row in self.rows for guide in row.guides}:
            cached = self.cache.repair("").keys()
            with self.cache.writer() as writer:
                for key in guides.keys() - cached:
                    writer.add(key, {"image": guides[key].pixels()}, guides[key].source)

    def _fill(self, missing: list[str]) -> None:
        self.cache_guides()
        groups, wanted = [], set(missing)
        for label, manifest in self.manifests.items():
            keyed = {self.key(label, sample): sample for sample in self.samples_of(label)}
            if samples := {key: sample for key, sample in keyed.items() if key in wanted}:
                groups.append(SampleGroup(samples, manifest))
        self._context.call(GenerateSamples("samples", self.namespace, groups))

    def generate(self, draft: Draft) -> Work:
        work, self._reader = self.cache_request().reader(self._fill, draft)
        return work

    def open(self) -> None:
        """Read samples that are known to be cached."""
        self._reader = ItemReader(self._context.store, self.cache.index().select(self.keyed()))

    def pixels(self, label: str, sample: SampleRequest) -> np.ndarray:
        return self._reader.read(self.key(label, sample))["image"]

    def grid(self, label: str) -> bytes:
        """A PNG of the base model's samples beside those of one checkpoint."""
        rows, recipe = self.rows_of(label), self._context.recipe
        most, blank = max(len(row.guides) for row in rows), np.zeros((1, 1, 3), np.uint8)
        cells = [
            [guide.pixels() for guide in row.guides]
            + [blank] * (most - len(row.guides))
            + [self.pixels(model, sample) for model in (BASE, label) for sample in row.samples]
            + ([row.target()] if row.target else [])
            for row in rows
        ]
        heads = ["control" if recipe.conditioning == "control" else "reference"] * most
        heads += [f"{model}, seed {seed}" for model in (BASE, label) for seed in recipe.evaluate.seeds]
        heads += ["target"] if any(row.target for row in rows) else []
        side = min(_CELL, max(max(pixels.shape) for row in cells for pixels in row))
        labels = [[row.samples[0].prompt] for row in rows]
        return png_bytes(image_grid(cells, side, heads=heads, labels=labels))
