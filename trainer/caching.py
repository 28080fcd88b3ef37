"""Filling one shard of the latent or the text cache."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ..data.corpus import Example
from ..data.images import Geometry
from ..data.items import Item
from ..store.packs import Arrays, ItemCache
from .ahead import ahead
from .encoders import ImageCoder, TextCoder
from .job import Workspace
from .portions import alike

_MOST_READERS = 16


class _Decoded(NamedTuple):
    key: str
    role: str
    pixels: np.ndarray


def _fill(workspace: Workspace, cache: ItemCache, made: Iterable[tuple[str, Arrays]], total: int) -> None:
    with cache.writer() as writer:
        for done, (key, arrays) in enumerate(made, 1):
            writer.add(key, arrays)
            workspace.progress(done, total)
            workspace.end_if_stopped()


def cache_latents(workspace: Workspace, space: str, entries: dict[str, list[Any]]) -> None:
    """Each entry has its role, its item and geometry, and whether it is flipped.

    Threads decode ahead of the VAE, which takes batches of one bucket, and packs are written behind it.
    """
    pixels = workspace.pixels

    def read(key: str) -> _Decoded:
        role, item, geometry, flip = entries[key]
        return _Decoded(key, role, pixels.of(Example(Item(*item), Geometry(*geometry)), role, flip))

    def is_encoded(entry: _Decoded) -> bool:
        return entry.role == "image" and workspace.recipe.cache.latents

    def most(entry: _Decoded) -> int:
        return workspace.kept(ImageCoder).at_once(entry.pixels) if is_encoded(entry) else 1

    def made(decoded: Iterable[_Decoded]) -> Iterator[tuple[str, Arrays]]:
        for group in alike(decoded, lambda entry: (entry.role, entry.pixels.shape), most):
            if is_encoded(group[0]):
                encoded = workspace.kept(ImageCoder).encode([entry.pixels for entry in group])
                yield from zip((entry.key for entry in group), encoded, strict=True)
            else:
                yield from ((entry.key, {entry.role: entry.pixels}) for entry in group)

    threads = min(_MOST_READERS, os.cpu_count() or 1) if pixels.are_local else _MOST_READERS
    with contextlib.closing(ahead(read, entries, threads)) as decoded:
        _fill(workspace, ItemCache(workspace.store, "latents", space), made(decoded), len(entries))


def cache_text(workspace: Workspace, space: str, entries: dict[str, str]) -> None:
    coder, chunks = workspace.kept(TextCoder), workspace.text_keys.chunks

    def made() -> Iterator[tuple[str, Arrays]]:
        for keys in alike(entries, lambda key: chunks(entries[key]), lambda key: coder.at_once(entries[key])):
            yield from zip(keys, coder.encode([entries[key] for key in keys]), strict=True)

    _fill(workspace, ItemCache(workspace.store, "text", space), made(), len(entries))
