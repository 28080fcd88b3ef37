"""The base class of the frozen encoders."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from ...configs.errors import UserError
from ...store.packs import Arrays, all_finite
from ..context import WorkerContext
from ..device import Runtime, free_memory
from ..families import family_of
from ..families.base import Batch, Components
from ..loading.batching import AdaptiveBatcher
from .jitter import jittered


class Encoder:
    """Frozen components, which are reloaded in float32 if half precision overflows."""

    def __init__(self, context: WorkerContext, names: list[str], title: str) -> None:
        """`title` is its slot among the loaded models too."""
        self._context, self._names, self._title = context, names, title
        self._runtime = Runtime.of(context.recipe, context.model)
        self._family = family_of(context.model, context.recipe, self._runtime.device)
        self._dtype = self._runtime.cache_dtype
        self._components: Components = self._loaded()
        self._batcher = AdaptiveBatcher()

    def _loaded(self) -> Components:
        context, family = self._context, self._family

        def load() -> Components:
            context.loaded.offload_vae()
            free_memory()
            return family.load(self._names, self._dtype)

        files = [(context.model.components[name], context.job.digests.get(name)) for name in self._names]
        key = files, self._dtype, self._runtime.device, family.spec.quantized_encoders(context.recipe)
        return context.loaded.get(self._title, key, load)

    def rounded_otherwise(self) -> AbstractContextManager[None]:
        """Round as another machine might have: "auto" is bfloat16 on most GPUs."""
        precision = self._context.recipe.cache.precision
        # A GPU convolves float32 in TF32, which has float16's digits.
        dtype = torch.bfloat16 if precision in ("auto", "bfloat16") else torch.float16
        return jittered(self._components.values(), torch.finfo(dtype).eps)

    def _each(self, compute: Callable[[Sequence[Any]], Batch], items: Sequence[Any]) -> list[Arrays]:
        return self._batcher.map(lambda batch_items: self._finite(lambda: compute(batch_items)), items)

    @torch.no_grad()
    def _finite(self, compute: Callable[[], Batch]) -> list[Arrays]:
        """The computed arrays of each row."""
        arrays = {name: tensor.float().cpu().numpy() for name, tensor in compute().items()}
        if all_finite(arrays):
            return [dict(zip(arrays, row, strict=True)) for row in zip(*arrays.values(), strict=True)]
        if self._dtype == torch.float32:
            raise UserError(
                f"model: the {self._title} gives values that are not finite. "
                "Its weights are broken; replace them."
            )
        self._context.note(f"The {self._title} overflows in half precision, so it runs in float32.")
        self._components, self._dtype = {}, torch.float32
        self._components = self._loaded()
        return self._finite(compute)
