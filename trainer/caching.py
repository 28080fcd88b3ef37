"""Filling the latent and text caches."""

from __future__ import annotations

import functools
import os

import numpy as np

from ..data.corpus import Example, texts_to_cache
from ..store.packs import ItemCache
from .ahead import ahead
from .encoders import ImageCoder, TextCoder
from .job import Workspace


def cache_latents(workspace: Workspace, missing: list[str]) -> None:
    keys, wanted = workspace.latent_keys, set(missing)

    def jobs(example: Example) -> list[tuple[str, Example, str, bool]]:
        found = [
            (key, example, role, flip) for flip in keys.flips for role, key in keys.of(example, flip).items()
        ]
        found = [job for job in found if job[0] in wanted]
        wanted.difference_update(job[0] for job in found)  # a duplicate image is encoded once
        return found

    def read(job: tuple[str, Example, str, bool]) -> tuple[str, str, np.ndarray]:
        key, example, role, flip = job
        return key, role, pixels.of(example, role, flip)

    pixels, coder = workspace.pixels, functools.cache(lambda: ImageCoder(workspace))
    pending = (job for example in workspace.corpus for job in jobs(example))
    with ItemCache(workspace.store, "latents", keys.space).writer() as writer:
        for done, (key, role, array) in enumerate(ahead(read, pending, min(8, os.cpu_count() or 1)), 1):
            encoded = role == "image" and workspace.recipe.cache.latents
            writer.add(key, coder().encode(array) if encoded else {role: array})
            workspace.progress(done, len(missing))
            workspace.end_if_stopped()


def cache_text(workspace: Workspace, missing: list[str]) -> None:
    keys, wanted, coder = workspace.text_keys, set(missing), TextCoder(workspace)
    items = workspace.store.table(workspace.job.results["scan"], "items.arrow")
    texts = [text for text in texts_to_cache(items, workspace.recipe) if keys.of(text) in wanted]
    with ItemCache(workspace.store, "text", keys.space).writer() as writer:
        for done, text in enumerate(texts, 1):
            writer.add(keys.of(text), coder.encode(text))
            workspace.progress(done, len(texts))
            workspace.end_if_stopped()
