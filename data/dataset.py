"""The examples of a run: each item at each size that it trains at, in an order that only content decides."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..configs.errors import UserError
from ..configs.recipe import Recipe
from ..configs.text import tidy
from ..store.keys import digest, seed_of
from ..store.tables import rows_of
from .captions import alternatives, cached_variants, triggered, without_trigger
from .images import Geometry
from .items import Item, item_fields
from .references import reference_geometry
from .sampler import BatchSampler, Epoch

_CONTENT = ("image", "control", "mask", "is_class", "width", "height", "caption")
MOST_SOURCES = 8  # a caption that more images share says nothing of any one


class Example(NamedTuple):
    item: Item
    geometry: Geometry

    def time_ids(self, flip: bool) -> tuple[int, ...]:
        """Original height and width, the crop's top and left, and the bucket's height and width."""
        item, g = self
        left = g.resized_width - g.width - g.left if flip else g.left
        return item.original_height, item.original_width, g.top, left, g.height, g.width

    def references(self) -> list[Example]:
        items, target = self.item.reference_items(), self.item.size
        return [Example(item, reference_geometry(item.size, target, self.geometry)) for item in items]


def _examples(table: pa.Table) -> Iterator[Example]:
    split = len(fields := item_fields(table))
    return (
        Example(Item(*row[:split]), Geometry(*row[split:]))
        for row in rows_of(table, fields + Geometry._fields)
    )


def examples_of(items: pa.Table, views: pa.Table) -> Iterator[Example]:
    return _examples(items.join(views, "image", join_type="inner"))


def wordiest(captions: pa.ChunkedArray, among: np.ndarray | slice = slice(None)) -> list[int]:
    """The places of a few with the most bytes, one of which is likely to have the most tokens."""
    return np.argsort(pc.binary_length(captions).to_numpy()[among])[-16:].tolist()


def falls_in(share: float, image: str) -> bool:
    return int(image[:8], 16) / 2**32 < share


def is_held_out(items: pa.Table, share: float) -> np.ndarray:
    """Decided by an image's digest alone, so copies and sizes of it fall on one side, for good.

    If near-duplicates or whole datasets are to be held out together, the scan has decided.
    """
    if "held_out" in items.column_names:
        return items["held_out"].to_numpy()
    rows = rows_of(items, ("image", "is_class")) if share else ()
    held_out = (not is_class and falls_in(share, image) for image, is_class in rows)
    return np.fromiter(held_out, bool) if share else np.zeros(len(items), bool)


class BucketedDataset:
    def __init__(self, recipe: Recipe, items: pa.Table, views: pa.Table) -> None:
        self._recipe = recipe
        # Only the narrow columns are joined; the wide ones stay where the scan put them.
        self._items = items.combine_chunks()
        numbered = pa.table({"image": items["image"], "item": np.arange(len(items))})
        joined = numbered.join(views, "image", join_type="inner", use_threads=False).drop_columns("image")
        self._views = joined.sort_by(
            [("item", "ascending"), ("width", "descending"), ("height", "descending")]
        )

    def __len__(self) -> int:
        return len(self._views)

    def _tables(self, views: pa.Table) -> Iterator[pa.Table]:
        for start in range(0, len(views), 2**16):
            part = views.slice(start, 2**16)
            table = self._items.take(part["item"])
            for name in Geometry._fields:
                table = table.append_column(name, part[name])
            yield table

    def __iter__(self) -> Iterator[Example]:
        """The examples in the order of the scan, which reads archives from front to back."""
        return (example for table in self._tables(self._views) for example in _examples(table))

    def take(self, rows: list[int]) -> list[Example]:
        views = self._views.take(pa.array(rows, pa.int64()))
        return [example for table in self._tables(views) for example in _examples(table)]

    def wordiest_rows(self) -> list[int]:
        """Trained examples with the longest captions."""
        rows = np.flatnonzero(self.trained)
        return rows[wordiest(self._items["caption"], self.column("item")[rows])].tolist()

    def column(self, name: str) -> np.ndarray:
        """A column of numbers, one for each example."""
        if name in self._views.column_names:
            return self._views[name].to_numpy()
        return self._items[name].to_numpy()[self._views["item"].to_numpy()]

    @functools.cached_property
    def _ids(self) -> np.ndarray:
        names = (*_CONTENT, "references") if self._recipe.reference_count else _CONTENT
        rows = (row for table in self._tables(self._views) for row in rows_of(table, names))
        texts = (" ".join(map(str, row)).encode() for row in rows)
        return np.fromiter((int(digest(text)[:16], 16) for text in texts), np.uint64, len(self))

    @functools.cached_property
    def held_out(self) -> np.ndarray:
        """Whether each example is held out."""
        return is_held_out(self._items, self._recipe.validation.share)[self._views["item"].to_numpy()]

    @functools.cached_property
    def is_pair(self) -> np.ndarray:
        """Whether each example of an edit has references."""
        return pc.not_equal(self._items["references"], "").to_numpy()[self._views["item"].to_numpy()]

    def _by_content(self, chosen: np.ndarray) -> np.ndarray:
        rows = np.flatnonzero(chosen)
        return rows[np.argsort(self._ids[rows], kind="stable")]

    @functools.cached_property
    def trained(self) -> np.ndarray:
        """Whether each example is one of the subject's that is not held out."""
        chosen = ~self.held_out & ~self.column("is_class")
        if not chosen.any():
            raise UserError("validation.share holds out every image. Lower it, or add images.")
        return chosen

    @functools.cached_property
    def training_rows(self) -> np.ndarray:
        return self._by_content(self.trained)

    @functools.cached_property
    def validation_rows(self) -> np.ndarray:
        return self._by_content(self.held_out)[: self._recipe.validation.max_items]

    def _buckets_and_repeats(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        buckets = self.column("width").astype(np.int64) << 20 | self.column("height")
        return buckets[rows], self.column("repeats")[rows]

    def _order(self, rows: np.ndarray, stream: str) -> BatchSampler:
        size, seed = self._recipe.global_batch_size, seed_of(self._recipe.seed, stream)
        return BatchSampler(rows, self._ids[rows], *self._buckets_and_repeats(rows), size, seed)

    @functools.cached_property
    def epoch(self) -> Epoch:
        return Epoch.of(*self._buckets_and_repeats(self.trained), self._recipe.global_batch_size)

    @functools.cached_property
    def order(self) -> BatchSampler:
        return self._order(self.training_rows, "subject")

    @functools.cached_property
    def class_order(self) -> BatchSampler | None:
        """Class images have a sequence of their own, so all are used evenly however few the subject's are."""
        rows = self._by_content(self.column("is_class"))
        return self._order(rows, "class") if len(rows) else None

    @property
    def steps(self) -> int:
        """The number of steps in one cycle."""
        return self._recipe.train.steps or self.steps_in(self._recipe.train.epochs or 1)

    def steps_in(self, epochs: int) -> int:
        return math.ceil(epochs * self.epoch.batches / self._recipe.train.accumulation)


def _distinct_captions(items: pa.Table) -> Iterator[tuple[str, bool]]:
    """Each caption once, with whether it is a class image's."""
    names = ("caption", "is_class")
    rows = rows_of(items.select(names).group_by(names, use_threads=False).aggregate([]), names)
    return ((text, is_class) for caption, is_class in rows for text in alternatives(caption))


def triggered_captions(items: pa.Table, recipe: Recipe) -> Iterator[str]:
    return (triggered(text, recipe.captions, is_class) for text, is_class in _distinct_captions(items))


def _texts_of(caption: str, is_class: bool, recipe: Recipe) -> set[str]:
    texts = set(cached_variants(caption, recipe.captions, is_class))
    if preservation := recipe.output_preservation:
        trigger = recipe.captions.trigger or ""
        texts |= {without_trigger(text, trigger, preservation.class_word) for text in texts}
    return texts


def texts_to_cache(items: pa.Table, recipe: Recipe) -> list[str]:
    """The empty caption is always among them: dropout uses it, and it pads a short caption's chunks."""
    texts = {""}
    if preservation := recipe.output_preservation:  # what the empty caption becomes
        texts.add(tidy(preservation.class_word))
    for caption, is_class in _distinct_captions(items):
        texts |= _texts_of(caption, is_class, recipe)
    return sorted(texts)


def images_of_texts(items: pa.Table, recipe: Recipe) -> dict[str, str]:
    """The digests of the images that have each text, with spaces between. Empty if many share it."""
    found = {"": ""}
    groups = items.group_by(["caption", "is_class"], use_threads=False).aggregate([("image", "distinct")])
    for caption, is_class, images in rows_of(groups, ("caption", "is_class", "image_distinct")):
        for text in _texts_of(caption, is_class, recipe):
            sources = {*images, *found.get(text, "").split()}
            is_shared = found.get(text) == "" or len(sources) > MOST_SOURCES
            found[text] = "" if is_shared else " ".join(sorted(sources))
    return found
