"""Sets: the images that may show one subject together. Those are the images of one folder."""

from __future__ import annotations

import posixpath
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ...store.tables import rows_of

FEWEST_IMAGES = 4  # with fewer, nothing tells which is the odd one


class ImageSet(NamedTuple):
    dataset: int
    folder: str
    rows: np.ndarray
    """Its items, in the order of the scan."""

    @property
    def name(self) -> str:
        if self.folder:
            return f"The folder {self.folder}"
        return f"datasets.{self.dataset}" if self.dataset else "The dataset"


def image_sets(items: pa.Table) -> list[ImageSet]:
    """Without class images. A dataset's folders of too few images make one set together."""
    folders: dict[tuple[int, str], list[int]] = defaultdict(list)
    sets: dict[tuple[int, str], list[int]] = defaultdict(list)
    for row, (dataset, path, is_class) in enumerate(rows_of(items, ("dataset", "path", "is_class"))):
        if not is_class:
            folders[dataset, posixpath.dirname(path)].append(row)
    for (dataset, folder), rows in folders.items():
        sets[dataset, folder if len(rows) >= FEWEST_IMAGES else ""] += rows
    return [ImageSet(*place, np.sort(rows)) for place, rows in sets.items()]


def references(digests: np.ndarray, most: int) -> list[str]:
    """The images that stand for a set. They are those with the lowest digests, so a new one rarely counts."""
    return [digest.decode() for digest in np.unique(digests)[:most]]


def digests_in(items: pa.Table) -> np.ndarray:
    return np.fromiter((image for (image,) in rows_of(items, ("image",))), "S32", len(items))
