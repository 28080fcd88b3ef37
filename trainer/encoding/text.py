"""The frozen text encoders, and padding their output to a batch's length."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from ...models.text import TextSpec
from ...store.packs import Arrays
from ..context import WorkerContext
from ..families.base import Batch
from ..loaded import TEXT
from .base import Encoder

_BUSY_TOKENS = 2048
_STORED_EMBEDS = "states"  # the cache's name for `prompt_embeds`


def tensors_of(arrays: Arrays) -> Batch:
    """A text cache entry as one row of a batch."""
    row = {name: torch.from_numpy(array).float() for name, array in arrays.items()}
    row["prompt_embeds"] = row.pop(_STORED_EMBEDS)
    return row


def padded(row: Batch, spec: TextSpec, length: int, empty: Callable[[], Tensor]) -> Batch:
    """Pad a row's embeddings to `length` as the spec says. `empty` gives the empty caption's."""
    embeds = row["prompt_embeds"]
    if spec.padding == "mask":
        zeros = embeds.new_zeros(length - len(embeds), *embeds.shape[1:])
        mask = torch.arange(length, device=embeds.device) < len(embeds)
        return {**row, "prompt_embeds": torch.cat([embeds, zeros]), "prompt_mask": mask}
    while len(embeds) < length:
        embeds = torch.cat([embeds, empty()])
    return {**row, "prompt_embeds": embeds}


class PromptEncoder(Encoder):
    def __init__(self, context: WorkerContext) -> None:
        super().__init__(context, context.model.family.encoders, TEXT)

    def max_batch_size(self, text: str) -> int:
        return self._runtime.max_batch_size(self._family.text.length(text) / _BUSY_TOKENS)

    def encode(self, texts: Sequence[str]) -> list[Arrays]:
        """Encode captions of one length to text cache entries."""
        tokens = list(map(self._family.text.encode, texts))
        encoded = self._each(lambda batch: self._family.encode_tokens(self._components, batch), tokens)
        return list(map(self._as_stored, encoded))

    def encode_one(self, text: str, images: Sequence[np.ndarray]) -> Arrays:
        """The text of a `TextInput`, and the pixels that it names."""
        if not images:
            return self.encode([text])[0]
        (arrays,) = self._finite(lambda: self._family.encode_with_images(self._components, text, images))
        return self._as_stored(arrays)

    def _as_stored(self, arrays: Arrays) -> Arrays:
        arrays[_STORED_EMBEDS] = arrays.pop("prompt_embeds")
        # What half precision computed loses next to nothing in float16, at half the bytes.
        fits = self._dtype != torch.float32 and all(abs(array).max() < 6e4 for array in arrays.values())
        return {name: array.astype(np.float16) for name, array in arrays.items()} if fits else arrays
