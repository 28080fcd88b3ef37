"""Filling one shard of the latent or the text cache."""

from __future__ import annotations

import os
from typing import Any

import numpy as np

from ..data.corpus import Example
from ..data.images import Geometry
from ..data.items import Item
from ..store.packs import ItemCache
from .ahead import ahead
from .encoders import ImageCoder, TextCoder
from .job import Workspace

_REMOTE_READERS = 16


def cache_latents(workspace: Workspace, space: str, entries: dict[str, list[Any]]) -> None:
    """Each entry has its role, its item and geometry, and whether it is flipped."""
    pixels, coder = workspace.pixels, None

    def read(key: str) -> tuple[str, str, np.ndarray]:
        role, item, geometry, flip = entries[key]
        return key, role, pixels.of(Example(Item(*item), Geometry(*geometry)), role, flip)

    threads = min(8, os.cpu_count() or 1) if pixels.are_local else _REMOTE_READERS
    with ItemCache(workspace.store, "latents", space).writer() as writer:
        for done, (key, role, array) in enumerate(ahead(read, entries, threads), 1):
            if role == "image" and workspace.recipe.cache.latents:
                coder = coder or workspace.kept(ImageCoder)
                writer.add(key, coder.encode(array))
            else:
                writer.add(key, {role: array})
            workspace.progress(done, len(entries))
            workspace.end_if_stopped()


def cache_text(workspace: Workspace, space: str, entries: dict[str, str]) -> None:
    coder = workspace.kept(TextCoder)
    with ItemCache(workspace.store, "text", space).writer() as writer:
        for done, (key, text) in enumerate(entries.items(), 1):
            writer.add(key, coder.encode(text))
            workspace.progress(done, len(entries))
            workspace.end_if_stopped()
