"""Near-duplicates: copies of a picture that were resized or saved again."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from PIL import Image

from ..store.tables import distinct

_HASH_BYTES = 8
_MAX_BITS = 6  # so two near hashes share at least two of their eight bytes
_MAX_COLOUR = 10
_NEIGHBOURS = 64  # bounds the work where thousands of images look alike


class Signature(NamedTuple):
    name: str
    signature: bytes


def signature_of(image: Image.Image) -> bytes:
    """The 64-bit pHash, which sees no colour, and the picture at 4×4."""
    import imagehash

    colours = image.resize((4, 4), Image.Resampling.BOX)
    return np.packbits(imagehash.phash(image).hash).tobytes() + colours.tobytes()


def _candidates(hashes: np.ndarray, mask: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Pairs of the sorted hashes that agree in the bits of `mask` (Manku et al. 2007)."""
    order = np.argsort(hashes & np.uint64(mask), kind="stable")
    keys, starts = hashes[order] & np.uint64(mask), np.arange(len(order))
    for gap in range(1, _NEIGHBOURS + 1):
        starts = starts[starts + gap < len(keys)]
        starts = starts[keys[starts] == keys[starts + gap]]
        if not len(starts):
            return
        yield order[starts], order[starts + gap]


def near_duplicates(signatures: pa.Table) -> list[list[str]]:
    """In a table of `Signature`, the groups of two or more names that are linked by near ones."""
    if len(signatures := distinct(signatures, "name")) < 2:
        return []
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    unique = pc.unique(signatures["signature"]).sort()
    table = np.frombuffer(unique.buffers()[2], np.uint8, len(unique) * len(unique[0].as_py()))
    table = table.reshape(len(unique), -1)
    hashes = np.ascontiguousarray(table[:, :_HASH_BYTES]).view(np.uint64)[:, 0]
    colours, groups = table[:, _HASH_BYTES:].astype(np.int16), np.arange(len(table))
    corner = colours[:, 0].copy()
    for first, second in itertools.combinations(range(_HASH_BYTES), 2):
        links = [np.empty((2, 0), int)]
        for a, b in _candidates(hashes, 255 << 8 * first | 255 << 8 * second):
            near = (np.bitwise_count(hashes[a] ^ hashes[b]) <= _MAX_BITS) & (groups[a] != groups[b])
            near &= abs(corner[a] - corner[b]) <= _MAX_COLOUR  # spares most pairs the whole comparison
            a, b = a[near], b[near]
            links.append(groups[np.stack([a, b])[:, abs(colours[a] - colours[b]).max(1) <= _MAX_COLOUR]])
        if (ends := np.hstack(links)).size:
            graph = coo_array((np.ones(ends.shape[1], bool), tuple(ends)), shape=(len(table),) * 2)
            groups = connected_components(graph, directed=False)[1][groups]
    labels = groups[pc.index_in(signatures["signature"], unique).to_numpy()]
    is_in_group, members = np.bincount(labels)[labels] > 1, defaultdict(list)
    for name, label in zip(
        signatures["name"].filter(is_in_group).to_pylist(), labels[is_in_group], strict=True
    ):
        members[label].append(name)
    return list(members.values())
