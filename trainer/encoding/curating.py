"""Filling one shard of the vectors that curation compares."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ...data.cache_entries import ScannedImage
from ...data.curation.classes import class_prompts
from ...store.packs import Arrays, ItemCache
from ..context import WorkerContext
from ..device import device_of
from ..loaded import SCORER
from ..protocol.requests import EmbedItems, TextEntry
from .caching import fill_cache
from .embedder import Embedder
from .vision import blaming, in_batches, of_pictures

_SETTING = "curate.model"
_BUSY = 32


def _entries(embed: Callable[[Sequence[Any]], np.ndarray], inputs: Sequence[Any]) -> list[Arrays]:
    return [{"vector": vector.astype(np.float16)} for vector in embed(inputs)]


def _class_vectors(context: WorkerContext, embedder: Embedder) -> Arrays:
    prompts, parts = class_prompts(), []
    for start in range(0, len(prompts), _BUSY):
        parts.append(embedder.texts(prompts[start : start + _BUSY]))
        context.progress(min(start + _BUSY, len(prompts)), len(prompts), "class words")
        context.end_if_stopped()
    return {"vector": np.concatenate(parts).astype(np.float16)}


def embed_items(context: WorkerContext, request: EmbedItems) -> None:
    with blaming(_SETTING):
        load = functools.partial(Embedder, request.folder, device_of(context.recipe))
        embedder = context.loaded.get(f"{SCORER} {_SETTING}", request.namespace, load)
    images = {key: entry for key, entry in request.entries.items() if isinstance(entry, ScannedImage)}
    texts = {key: entry for key, entry in request.entries.items() if isinstance(entry, TextEntry)}
    classes = [key for key, entry in request.entries.items() if entry is None]

    def made() -> Iterator[tuple[str, Arrays]]:
        yield from of_pictures(context, _SETTING, functools.partial(_entries, embedder.images), images, _BUSY)
        compute, inputs = functools.partial(_entries, embedder.texts), (e.text for e in texts.values())
        yield from zip(texts, in_batches(context, _SETTING, compute, inputs, _BUSY), strict=True)
        yield from ((key, _class_vectors(context, embedder)) for key in classes)

    sources = dict.fromkeys(classes, "")
    sources |= {key: e.image for key, e in images.items()} | {key: e.source for key, e in texts.items()}
    fill_cache(context, ItemCache(context.store, "curate", request.namespace), made(), sources)
