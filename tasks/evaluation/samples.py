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
from ...trainer.sampling.requests import SampleRequest, sampling_inputs
from ...trainer.worker.requests import GenerateSamples, SampleGroup
from ..engine.caching import CacheRequest
from ..engine.context import StageContext
from ..engine.inputs import method_inputs
from ..engine.stage import Work
from .prompts import rows_of

BASE = "base"
_CELL = 384


def label_of(step: int) -> str:
    return f"step-{step}"


def step_of(label: str) -> int:
    return 0 if label == BASE else int(label.removeprefix("step-"))


def grid_name(evaluation: Result, step: int) -> str:
    """The file with a checkpoint's samples beside the base model's. `grid.png` is the recommended one's."""
    return name if (name := f"grid-{label_of(step)}.png") in evaluation.files else "grid.png"


def identities_of(context: StageContext, checkpoints: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """What sets each model apart in the keys of its samples and losses, by its label."""
    method, precision = method_inputs(context), context.recipe.export.precision
    # To the base model, a new token means the words that it starts from.
    tuned = {label_of(c["step"]): [c["weights"], method, precision] for c in checkpoints}
    return {BASE: method.get("tokens"), **tuned}


class SampleSet:
    def __init__(self, context: StageContext, checkpoints: Sequence[Mapping[str, Any]]) -> None:
        self._context = context = context.for_samples()
        self.rows = rows_of(context)
        self.namespace = key_of(sampling_inputs(context.recipe, context.model, context.digests))
        self.cache = ItemCache(context.store, "samples", self.namespace)
        self.manifests = {BASE: None, **{label_of(c["step"]): c["manifest"] for c in checkpoints}}
        self.identities = identities_of(context, checkpoints)
        self._reader: ItemReader

    @property
    def samples(self) -> list[SampleRequest]:
        return [sample for row in self.rows for sample in row.samples]

    def key(self, label: str, sample: SampleRequest) -> str:
        return sample.key(self.namespace, self.identities[label])

    def cache_request(self) -> CacheRequest:
        items = [
            {self.key(label, p): 6 * p.width * p.height} for label in self.manifests for p in self.samples
        ]
        return CacheRequest(self._context, self.cache, items)

    def _fill(self, missing: list[str]) -> None:
        with self.cache.writer() as writer:
            for row in self.rows:
                if row.control is not None:
                    writer.add(str(row.samples[0].control), {"image": row.control}, row.source)
        groups, wanted = [], set(missing)
        for label, manifest in self.manifests.items():
            keyed = {self.key(label, sample): sample for sample in self.samples}
            if samples := {key: sample for key, sample in keyed.items() if key in wanted}:
                groups.append(SampleGroup(samples, tuned=True, checkpoint=manifest))
        self._context.call(GenerateSamples("samples", self.namespace, groups))

    def generate(self, draft: Draft) -> Work:
        work, self._reader = self.cache_request().reader(self._fill, draft)
        return work

    def pixels(self, label: str, sample: SampleRequest) -> np.ndarray:
        return self._reader.read(self.key(label, sample))["image"]

    def grid(self, label: str) -> bytes:
        """A PNG of the base model's samples beside those of one checkpoint."""
        cells = [
            ([] if row.control is None else [row.control])
            + [self.pixels(model, sample) for model in (BASE, label) for sample in row.samples]
            for row in self.rows
        ]
        heads = ["control"] if self._context.recipe.method.needs_control else []
        heads += [
            f"{model}, seed {seed}" for model in (BASE, label) for seed in self._context.recipe.evaluate.seeds
        ]
        side = min(_CELL, max(max(pixels.shape) for row in cells for pixels in row))
        labels = [[row.samples[0].prompt] for row in self.rows]
        return png_bytes(image_grid(cells, side, heads=heads, labels=labels))
