"""The recipe's prompts as the base model and some checkpoints draw them, cached picture by picture."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..data.images import png_bytes
from ..data.sheets import sheet
from ..store.keys import key_of
from ..store.packs import ItemCache, ItemReader
from ..store.results import Draft
from ..trainer.pictures import Picture, drawing_inputs
from .cached import Need
from .inputs import method_inputs
from .prompts import rows_of
from .run import Run
from .stage import Work

BASE = "base"
_CELL = 384


def label_of(step: int) -> str:
    return f"step-{step}"


class Gallery:
    def __init__(self, run: Run, checkpoints: Sequence[Mapping[str, Any]]) -> None:
        self._run = run
        self.rows = rows_of(run)
        digests = run.digests  # first, as it may fetch the model
        self.space = key_of(drawing_inputs(run.recipe, run.model, digests))
        self.cache = ItemCache(run.store, "samples", self.space)
        self.manifests = {BASE: None, **{label_of(c["step"]): c["manifest"] for c in checkpoints}}
        method, precision = method_inputs(run), run.recipe.export.precision
        # To the base model, a new token means the words that it starts from.
        self.identities = {BASE: method.get("tokens")}
        self.identities |= {label_of(c["step"]): [c["weights"], method, precision] for c in checkpoints}
        self._reader: ItemReader

    @property
    def pictures(self) -> list[Picture]:
        return [picture for row in self.rows for picture in row.pictures]

    def key(self, label: str, picture: Picture) -> str:
        return picture.key(self.space, self.identities[label])

    def need(self) -> Need:
        items = [
            {self.key(label, p): 6 * p.width * p.height} for label in self.manifests for p in self.pictures
        ]
        return Need(self._run, self.cache, items)

    def _fill(self, missing: list[str]) -> None:
        with self.cache.writer() as writer:
            for row in self.rows:
                if row.control is not None:
                    writer.add(str(row.pictures[0].control), {"image": row.control})
        orders, wanted = [], set(missing)
        for label, manifest in self.manifests.items():
            keyed = {self.key(label, picture): picture for picture in self.pictures}
            if pictures := {key: picture.model_dump() for key, picture in keyed.items() if key in wanted}:
                orders.append({"tuned": True, "checkpoint": manifest, "pictures": pictures})
        self._run.in_child("sampling.draw", kind="samples", space=self.space, orders=orders)

    def draw(self, draft: Draft) -> Work:
        work, self._reader = self.need().reader(self._fill, draft)
        return work

    def pixels(self, label: str, picture: Picture) -> np.ndarray:
        return self._reader.read(self.key(label, picture))["image"]

    def grid(self, label: str) -> bytes:
        """A PNG of the base model's pictures beside those of one checkpoint."""
        cells = [
            ([] if row.control is None else [row.control])
            + [self.pixels(model, picture) for model in (BASE, label) for picture in row.pictures]
            for row in self.rows
        ]
        heads = ["control"] if self._run.recipe.method.needs_control else []
        heads += [
            f"{model}, seed {seed}" for model in (BASE, label) for seed in self._run.recipe.evaluate.seeds
        ]
        side = min(_CELL, max(max(pixels.shape) for row in cells for pixels in row))
        labels = [[row.pictures[0].prompt] for row in self.rows]
        return png_bytes(sheet(cells, side, heads=heads, labels=labels))
