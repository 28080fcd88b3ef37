"""Filling one shard of the latent or the text cache."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ...data.dataset import Example
from ...store.packs import Arrays, ItemCache
from ..context import WorkerContext
from ..loading.batching import batch_by_shape
from ..loading.prefetch import prefetch
from ..protocol.requests import CacheLatents, CacheText, TextEntry
from .text import PromptEncoder
from .vae import Vae

_MOST_READERS = 16


class _Decoded(NamedTuple):
    key: str
    role: str
    pixels: np.ndarray


def fill_cache(
    context: WorkerContext,
    cache: ItemCache,
    made: Iterable[tuple[str, Arrays]],
    sources: dict[str, str],
    items_a_pack: int | None = None,
) -> None:
    with cache.writer(items_a_pack) as writer:
        for done, (key, arrays) in enumerate(made, 1):
            writer.add(key, arrays, sources[key])
            context.progress(done, len(sources))
            context.end_if_stopped()


def cache_latents(context: WorkerContext, request: CacheLatents) -> None:
    """Threads decode ahead of the VAE, which takes batches of one bucket; packs are written behind it."""
    pixels, namespace, entries = context.pixels, request.namespace, request.entries

    def read(key: str) -> _Decoded:
        role, item, geometry, flip = entries[key]
        return _Decoded(key, role, pixels.of(Example(item, geometry), role, flip))

    def is_encoded(entry: _Decoded) -> bool:
        return entry.role == "image" and context.recipe.cache.latents

    def most(entry: _Decoded) -> int:
        return context.kept(Vae).max_batch_size(entry.pixels) if is_encoded(entry) else 1

    def made(decoded: Iterable[_Decoded]) -> Iterator[tuple[str, Arrays]]:
        for group in batch_by_shape(decoded, lambda entry: (entry.role, entry.pixels.shape), most):
            if is_encoded(group[0]):
                encoded = context.kept(Vae).encode_and_keep([entry.pixels for entry in group])
                yield from zip((entry.key for entry in group), encoded, strict=True)
            else:
                yield from ((entry.key, {entry.role: entry.pixels}) for entry in group)

    sources = {key: entry.item.image for key, entry in entries.items()}
    threads = min(_MOST_READERS, os.cpu_count() or 1) if pixels.are_local else _MOST_READERS
    with contextlib.closing(prefetch(read, entries, threads)) as decoded:
        fill_cache(context, ItemCache(context.store, "latents", namespace), made(decoded), sources)


def cache_text(context: WorkerContext, request: CacheText) -> None:
    encoder = context.kept(PromptEncoder)
    entries = {key: entry.text for key, entry in request.entries.items() if not entry.images}
    seeing = {key: entry for key, entry in request.entries.items() if entry.images}
    length = context.model.family.text(context.model, context.recipe).length

    def read(entry: TextEntry) -> list[np.ndarray]:
        return [context.pixels.of(Example(each.item, each.geometry), flip=each.flip) for each in entry.images]

    def made() -> Iterator[tuple[str, Arrays]]:
        for keys in batch_by_shape(
            entries, lambda key: length(entries[key]), lambda key: encoder.max_batch_size(entries[key])
        ):
            yield from zip(keys, encoder.encode([entries[key] for key in keys]), strict=True)
        with contextlib.closing(prefetch(read, seeing.values(), 2)) as decoded:
            for (key, entry), images in zip(seeing.items(), decoded, strict=True):
                yield key, encoder.encode_one(entry.text, images)

    sources = {key: entry.source for key, entry in request.entries.items()}
    fill_cache(context, ItemCache(context.store, "text", request.namespace), made(), sources)
