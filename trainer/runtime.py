"""The device, and the precision that models run in on it."""

from __future__ import annotations

import gc
import sys
from dataclasses import dataclass

import torch

from ..configs.errors import UserError
from ..configs.recipe import Recipe

GIB = 2**30


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    dtype: torch.dtype
    """Of the frozen weights that are trained on and sampled with."""
    cache_dtype: torch.dtype
    """Of the VAE and of frozen text encoders."""

    @classmethod
    def of(cls, recipe: Recipe) -> Runtime:
        available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
        name: str = recipe.train.device
        if name == "auto":
            name = next(name for name, found in available.items() if found)
        elif not available[name]:
            raise UserError(
                f'train.device: torch finds no {name} device here. Use "auto", or check the driver.'
            )
        fast = torch.float32
        if name == "cuda":
            fast = (
                torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
            )
        safe = torch.float32 if fast == torch.float16 else fast  # SDXL's VAE overflows in float16

        def chosen(precision: str, default: torch.dtype) -> torch.dtype:
            return default if precision == "auto" else getattr(torch, precision)

        return cls(
            torch.device(name), chosen(recipe.train.precision, fast), chosen(recipe.cache.precision, safe)
        )

    @property
    def memory(self) -> int | None:
        """The accelerator's bytes; None on the CPU."""
        if self.device.type == "cuda":
            return torch.cuda.get_device_properties(self.device).total_memory
        return torch.mps.recommended_max_memory() if self.device.type == "mps" else None

    @property
    def peak_memory(self) -> int | None:
        """The most bytes that this process has reserved on the card, or without one has held of the
        host's.
        """
        if self.device.type == "cuda":
            return torch.cuda.max_memory_reserved(self.device)
        if sys.platform == "win32":
            return None
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    def autocast(self) -> torch.autocast:
        # Cached casts would be frozen into a CUDA graph.
        mixed = self.dtype != torch.float32
        return torch.autocast(
            self.device.type, self.dtype if mixed else torch.float16, mixed, cache_enabled=False
        )


def free_memory() -> None:
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    elif torch.backends.mps.is_available():
        torch.mps.empty_cache()


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "out of memory" in str(error)
