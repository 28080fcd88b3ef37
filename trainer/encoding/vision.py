"""Loading the small vision models, and showing them a dataset's images in batches."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
import transformers
from PIL import Image

from ...configs.errors import UserError
from ...data.cache_entries import ScannedImage
from ...data.scan import sources_of
from ...store.packs import Arrays, all_finite
from ..context import WorkerContext
from ..device import Runtime
from ..loading.batching import AdaptiveBatcher
from ..loading.prefetch import prefetch

LOCAL_ONLY = {"local_files_only": True, "trust_remote_code": False}
_MOST_READERS = 16


@contextlib.contextmanager
def blaming(setting: str) -> Iterator[None]:
    """Around the loading of the model that the setting names."""
    try:
        yield
    except (OSError, ValueError, KeyError, TypeError, AttributeError, ImportError) as error:
        cause = " ".join(str(error).split())[:200]
        raise UserError(f"{setting}: this model cannot be used ({cause}). Choose another.") from None


def load_pretrained(folder: str, device: torch.device, unused: tuple[str, ...] = ()) -> Any:
    """transformers fills in missing weights at random. Here only those that start with `unused` may be."""
    model, found = transformers.AutoModel.from_pretrained(
        folder, use_safetensors=True, dtype=torch.float32, output_loading_info=True, **LOCAL_ONLY
    )
    if missing := [name for name in found["missing_keys"] if not name.startswith(unused)]:
        raise ValueError(f"its weights lack {min(missing)}")
    return model.eval().to(device)


def in_batches(
    context: WorkerContext,
    setting: str,
    compute: Callable[[Sequence[Any]], Iterable[Arrays]],
    inputs: Iterable[Any],
    busy: int,
) -> Iterator[Arrays]:
    """`busy` inputs at once keep a GPU busy."""
    size, batcher = Runtime.of(context.recipe, context.model).max_batch_size(1 / busy), AdaptiveBatcher()
    inputs = iter(inputs)
    while batch := list(itertools.islice(inputs, size)):
        for arrays in batcher.map(compute, batch):
            if not all_finite(arrays):
                raise UserError(f"{setting}: this model gives values that are not finite. Choose another.")
            yield arrays


def of_pictures(
    context: WorkerContext,
    setting: str,
    compute: Callable[[Sequence[Image.Image]], Iterable[Arrays]],
    entries: Mapping[str, ScannedImage],
    busy: int,
) -> Iterator[tuple[str, Arrays]]:
    """Each entry's key and arrays. Threads decode ahead of the model."""
    sources, threads = sources_of(context.recipe, None), min(_MOST_READERS, os.cpu_count() or 1)
    with contextlib.closing(prefetch(lambda e: e.picture(sources), entries.values(), threads)) as pictures:
        yield from zip(entries, in_batches(context, setting, compute, pictures, busy), strict=True)
