"""The evaluate stage: the base model beside the tuned one, at fixed seeds."""

from __future__ import annotations

import functools
from typing import Any

from ..data.images import png_bytes
from ..data.sheets import sheet
from ..store.keys import key_of
from ..store.packs import ItemCache, ItemReader, packs_of
from ..store.results import Draft, Result
from ..trainer.pictures import Picture, drawing_inputs
from .cached import CacheStage
from .prompts import Row, rows_of
from .stage import Work
from .train import final_checkpoint, method_inputs

VERSION = 1
_CELL = 384


class EvaluateStage(CacheStage):
    name = "evaluate"
    after = ("train",)

    def reason_to_skip(self) -> str | None:
        return "evaluate.prompts is empty" if self.recipe.evaluate.prompts == () else None

    @functools.cached_property
    def _space(self) -> str:
        return key_of(drawing_inputs(self.recipe, self.run.model, self.run.digests))

    @functools.cached_property
    def _rows(self) -> list[Row]:
        return rows_of(self.run)

    @functools.cached_property
    def _models(self) -> dict[str, tuple[str | None, Any]]:
        """By label: the checkpoint's manifest, and what its pictures are keyed on."""
        method, checkpoint = method_inputs(self.run), final_checkpoint(self.run)
        # To the base model, a new token means the words that it starts from.
        return {
            "base": (None, method.get("tokens")),
            "tuned": (checkpoint["manifest"], [checkpoint["weights"], method]),
        }

    def _key(self, label: str, picture: Picture) -> str:
        return picture.key(self._space, self._models[label][1])

    @property
    def cache(self) -> ItemCache:
        return ItemCache(self.store, "samples", self._space)

    def inputs(self) -> dict[str, Any]:
        weights = key_of([identity for _, identity in self._models.values()])
        prompts = key_of([picture.model_dump() for row in self._rows for picture in row.pictures])
        return {"version": VERSION, "model": self._space, "checkpoint": weights, "prompts": prompts}

    def wanted(self) -> list[dict[str, int]]:
        pictures = [picture for row in self._rows for picture in row.pictures]
        return [{self._key(label, p): 6 * p.width * p.height} for label in self._models for p in pictures]

    def fill(self, missing: list[str]) -> None:
        with self.cache.writer() as writer:
            for row in self._rows:
                if row.control is not None:
                    writer.add(str(row.pictures[0].control), {"image": row.control})
        orders = []
        for label, (checkpoint, _) in self._models.items():
            pictures = {self._key(label, p): p.model_dump() for row in self._rows for p in row.pictures}
            if pictures := {key: picture for key, picture in pictures.items() if key in missing}:
                orders.append({"tuned": True, "checkpoint": checkpoint, "pictures": pictures})
        self.run.in_child("sampling.draw", kind="samples", space=self._space, orders=orders)

    def build(self, draft: Draft) -> Work:
        work, index = self.filled()
        reader, grid = ItemReader(self.store, index), []
        for number, row in enumerate(self._rows):
            grid.append([] if row.control is None else [row.control])
            for label in self._models:
                (draft.folder / label).mkdir(exist_ok=True)
                for picture in row.pictures:
                    grid[-1].append(pixels := reader.read(self._key(label, picture))["image"])
                    (draft.folder / label / f"{number}-{picture.seed}.png").write_bytes(png_bytes(pixels))
        heads = ["control"] if self.recipe.method.needs_control else []
        heads += [f"{label}, seed {seed}" for label in self._models for seed in self.recipe.evaluate.seeds]
        cell = min(_CELL, max(max(pixels.shape) for row in grid for pixels in row))
        labels = [[row.pictures[0].prompt] for row in self._rows]
        (draft.folder / "grid.png").write_bytes(png_bytes(sheet(grid, cell, heads=heads, labels=labels)))
        draft.uses.update(packs_of(index))
        return work

    def review(self, result: Result) -> None:
        self.run.outcome.files["grid"] = self.store.location(result, "grid.png")
