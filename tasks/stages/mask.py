"""The mask stage: loss masks of the subject, for the images that have none of their own."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...configs.errors import counted, some
from ...configs.recipe import Recipe
from ...data import images
from ...data.cache_entries import scanned_images
from ...data.curation import masks, outlines
from ...data.curation.sets import digests_in, image_sets, references
from ...data.items import Problem
from ...data.scan import table_digests
from ...store.keys import changes, digest, key_of
from ...store.packs import ItemCache, ItemReader
from ...store.results import Draft, Result
from ...store.tables import chunks_of, distinct, table_bytes, table_of
from ...trainer.protocol.requests import EncodeForMasks, OutlineEntry, OutlineSubjects
from ..engine.caching import CacheRequest, check_room
from ..engine.stage import ItemsStage, Work

_COMPARED = 12
_FEATURE_BYTES, _OUTLINE_BYTES = 2_900_000, 1000


class _BareImages(NamedTuple):
    """Those of a set that lack a mask."""

    rows: np.ndarray
    digests: np.ndarray
    compared: list[str]


class _Mask(NamedTuple):
    row: int
    mask: str
    mask_blob: str


class MaskStage(ItemsStage):
    name = task = "mask"
    activity = "masking"

    @staticmethod
    def is_listed(recipe: Recipe) -> bool:
        return recipe.automask is not None

    def skip_reason(self) -> str | None:
        return None if self.recipe.automask else "the recipe has no [automask]"

    def prepare(self) -> None:
        self._segmenter = self.context.vision_model("automask.model")
        self._encoder = self.context.vision_model("automask.subject_model")
        namespace = key_of([images.VERSION, self._segmenter.digest, self._encoder.digest])
        self._cache = ItemCache(self.store, self.name, namespace)

    @property
    def _background(self) -> float:
        assert self.recipe.automask
        return self.recipe.automask.background

    def _rules(self) -> dict[str, Any]:
        return {
            "version": [outlines.VERSION, masks.VERSION],
            "masking models": self._cache.namespace,
            "background": self._background,
        }

    def inputs(self) -> dict[str, Any]:
        return {**self._rules(), **self._items_inputs()}

    def changes_since(self, result: Result) -> list[str]:
        self.prepare()
        return changes(result.inputs, result.inputs | self._rules())

    def gc_roots(self) -> list[str]:
        return [self._cache.prefix]

    @functools.cached_property
    def _sets(self) -> list[_BareImages]:
        """Images with masks of their own are compared with too. So to edit one mask changes no other."""
        items = self.context.items()
        digests, is_bare = digests_in(items), pc.equal(items["mask"], "").to_numpy()
        return [
            _BareImages(rows, digests[rows], references(digests[own.rows], _COMPARED))
            for own in image_sets(items)
            if len(rows := own.rows[is_bare[own.rows]])
        ]

    def _wanted(self) -> Iterator[tuple[int, str, OutlineEntry]]:
        """Each row that lacks a mask, the key of its outline, and what that is made from."""
        widths, heights = (
            self.context.items()[f"original_{side}"].to_numpy() for side in ("width", "height")
        )
        for own in self._sets:
            for row, image in zip(own.rows, map(bytes.decode, own.digests), strict=True):
                others = [other for other in own.compared if other != image]
                entry = OutlineEntry(image, (int(widths[row]), int(heights[row])), others)
                yield int(row), key_of([outlines.VERSION, *entry]), entry

    def _features(self) -> CacheRequest:
        needed = (itertools.chain(map(bytes.decode, own.digests), own.compared) for own in self._sets)
        return CacheRequest(
            self.context, self._cache, ({image: _FEATURE_BYTES} for own in needed for image in own)
        )

    def estimate(self) -> Work:
        return self._features().estimate()

    def _encode(self, missing: list[str]) -> None:
        wanted = distinct(self._own_items().filter(pc.field("image").isin(missing)), "image")
        entries = ((each.image, each) for each in scanned_images(wanted))
        request = functools.partial(
            EncodeForMasks, folder=self._segmenter.folder, subject_folder=self._encoder.folder
        )
        self.context.encode(request, self._cache, entries, len(missing))

    def _outline(self, missing: list[str]) -> None:
        wanted = set(missing)

        def entries() -> Iterator[tuple[str, OutlineEntry]]:
            for _, key, entry in self._wanted():
                if key in wanted:
                    wanted.remove(key)
                    yield key, entry

        request = functools.partial(OutlineSubjects, folder=self._segmenter.folder)
        self.context.encode(request, self._cache, entries(), len(missing))

    def _masked(self, reader: ItemReader) -> tuple[pa.Table, list[Problem]]:
        """The items with their masks, and why some have none."""
        items, doubts = self.context.items(), dict[int, Problem]()

        def masks_drawn() -> Iterator[_Mask]:
            for chunk in chunks_of(self._wanted()):
                found = dict(reader.read_many([key for _, key, _ in chunk]))
                for row, key, _ in chunk:
                    if "doubt" in found[key]:
                        message = f"{found[key]['doubt'].tobytes().decode()}, and is trained without a mask"
                        doubts[row] = Problem(
                            items["dataset"][row].as_py(), items["path"][row].as_py(), message, False
                        )
                    else:
                        blob = masks.mask_blob(found[key]["png"].tobytes(), self._background)
                        yield _Mask(row, digest(blob.encode()), blob)

        drawn = table_of(_Mask, masks_drawn())
        places = pc.index_in(np.arange(len(items)), drawn["row"])
        for name in ("mask", "mask_blob"):
            column = pc.coalesce(drawn[name].take(places), items[name])
            items = items.set_column(items.column_names.index(name), name, column)
        return items, [doubts[row] for row in sorted(doubts)]

    def build(self, draft: Draft) -> Work:
        check_room(self.context, lambda: self.estimate().details["bytes"])
        work, features = self._features().fill_missing(self._encode, draft)
        entries = ({key: _OUTLINE_BYTES} for _, key, _ in self._wanted())
        _, drawn = CacheRequest(self.context, self._cache, entries).fill_missing(self._outline, draft)
        items, doubts = self._masked(ItemReader(self.store, drawn))
        problems = pa.concat_tables([self.context.table("scan", "problems"), table_of(Problem, doubts)])
        index = pa.concat_tables([features, drawn]).sort_by("key")
        for name, table in {"index": index, "items": items, "problems": problems}.items():
            (draft.folder / f"{name}.arrow").write_bytes(table_bytes(table))
        draft.info["summary"] = table_digests(items, self.recipe)
        if doubts:
            paths = some([problem.path for problem in doubts], 6)
            draft.info["notes"] = [
                f"The subject is doubtful in {paths}, so no mask is used there. `safelight inspect` says why."
            ]
        made = sum(len(own.rows) for own in self._sets) - len(doubts)
        remark = f"{work.remark}; {counted(made, 'mask')}, {len(doubts):,} withheld"
        details = work.details | {"masks": made, "withheld": len(doubts)}
        return dataclasses.replace(work, remark=remark, details=details)

    def outputs(self, result: Result | None) -> dict[str, Any]:
        return self.new_items(result, is_open=True)
