"""The device, and the precision that models run in on it."""

from __future__ import annotations

import ctypes
import errno
import functools
import gc
import math
import platform
import re
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

import psutil
import torch
from torch import Tensor

from ..configs.errors import UserError
from ..configs.recipe import Recipe
from ..models.info import BaseModelInfo
from . import gpu_checks
from .sizing import GIB

_CONTEXT = 0.8 * GIB  # an allowance for what the driver, its libraries and graphs hold outside torch's count
_HEADROOM = 0.25 * GIB  # of which this much may be taken after the start
_MAX_BATCH_SIZE = 16
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h
# cuDNN tries one plan after another as each runs out of memory, and then says only that it found none.
_LACK = re.compile("out of memory|unable to find an engine|ALLOC(ATION)?_FAILED")
# torch's allocator, C++'s `new` under GCC and MSVC, a failed mmap, and Windows' "paging file is too small".
_HOST_LACK = re.compile(
    r"DefaultCPUAllocator: (can't allocate|not enough) memory|bad_alloc|bad allocation"
    r"|Cannot allocate memory|(os error|WinError) 1455\b"
)
# torch's allocator calls the driver's own API only for expandable segments.
_ALLOCATOR = re.compile(r"CUDA driver error|INTERNAL ASSERT FAILED at .*CUDACachingAllocator")


def device_of(recipe: Recipe) -> torch.device:
    """The device that the recipe asks for, which also becomes torch's current one."""
    # Asked only as needed, so that a run on the CPU never touches the driver.
    available: dict[str, Callable[[], bool]] = {
        "cuda": gpu_checks.cuda_works,
        "mps": torch.backends.mps.is_available,
        "cpu": lambda: True,
    }
    name: str = recipe.train.device
    if name == "auto":
        name = next(name for name, found in available.items() if found())
    elif not available[name]():
        fix = (name == "cuda" and gpu_checks.gpu_problem()) or 'Use "auto", or run `safelight doctor`.'
        raise UserError(f"train.device: torch finds no {name} device here. {fix}")
    if name != "cuda":
        return torch.device(name)
    torch.cuda.set_device(device := gpu_checks.local_gpu())
    return device


@functools.cache
def _keep_freed_memory() -> None:
    """As torch does on a GPU. glibc would return a large tensor's pages, for the next to fault in."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, -1)


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    dtype: torch.dtype
    """The dtype of the frozen weights that are trained on and sampled with."""
    cache_dtype: torch.dtype
    """The dtype of the VAE and of frozen text encoders."""
    budget: int | None = None

    @classmethod
    def of(cls, recipe: Recipe, model: BaseModelInfo) -> Runtime:
        device, fast = device_of(recipe), torch.float32
        if device.type == "cuda":
            has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
            fast = torch.bfloat16 if has_bfloat16 else torch.float16
        safe = torch.float32 if fast == torch.float16 else fast  # SDXL's VAE overflows in float16
        if model.family.overflows_in_float16:
            fast = safe

        def chosen(precision: str, default: torch.dtype) -> torch.dtype:
            return default if precision == "auto" else getattr(torch, precision)

        budget = int(recipe.train.memory_gib * GIB) if recipe.train.memory_gib else None
        dtype, cache_dtype = chosen(recipe.train.precision, fast), chosen(recipe.cache.precision, safe)
        runtime = cls(device, dtype, cache_dtype, budget)
        runtime._keep_within_memory()
        if device.type == "cpu":
            _keep_freed_memory()
        return runtime

    @property
    def _capacity(self) -> int:
        if self.device.type == "cuda":
            return torch.cuda.get_device_properties(self.device).total_memory
        return torch.mps.recommended_max_memory()

    @property
    def memory(self) -> int | None:
        """The accelerator's bytes that a stage may take; None on the CPU."""
        return None if self.device.type == "cpu" else min(self._capacity, self.budget or self._capacity)

    def _keep_within_memory(self) -> None:
        """Also without a budget: Windows and macOS would page to the host, and crawl instead of failing."""
        if self.memory is None:
            return
        if self.device.type == "mps":
            torch.mps.set_per_process_memory_fraction(self.memory / self._capacity)
            return
        usable = gpu_checks.free_vram(self.device) + torch.cuda.memory_reserved(self.device)
        limit = min(self.memory - _CONTEXT, usable - _HEADROOM)
        torch.cuda.set_per_process_memory_fraction(max(limit, 0) / self._capacity, self.device)

    def max_batch_size(self, share: float) -> int:
        """How many items to give a frozen model together, if each is `share` of what keeps a GPU busy.

        On the CPU it is one, so that no result depends on its neighbours.
        """
        return 1 if self.device.type == "cpu" else max(1, min(_MAX_BATCH_SIZE, round(1 / share)))

    def pinned(self, tensor: Tensor) -> Tensor:
        """Pin a tensor, so that copying it to the GPU does not hold up the host."""
        if self.device.type != "cuda":
            return tensor
        with torch.cuda.device(self.device):  # a new thread starts on the first GPU
            return tensor.pin_memory()

    def read_later(self, tensor: Tensor) -> Callable[[], list[float]]:
        """Read the tensor as it is now. Calling the answer waits for no work that is queued after this."""
        if self.device.type != "cuda":
            return tensor.clone().tolist
        host, copied = tensor.to("cpu", non_blocking=True), torch.cuda.Event()
        copied.record()

        def values() -> list[float]:
            copied.synchronize()
            return host.tolist()

        return values

    @property
    def peak_memory(self) -> dict[str, int]:
        """The peak bytes of RAM (`host`) and of VRAM (`card`), under the names that results store."""
        peaks = {"card": torch.cuda.max_memory_reserved(self.device)} if self.device.type == "cuda" else {}
        if sys.platform == "win32":
            return {**peaks, "host": psutil.Process().memory_info().peak_wset}
        import resource

        unit = 1 if sys.platform == "darwin" else 1024
        return {**peaks, "host": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit}

    def autocast(self) -> torch.autocast:
        # Cached casts would be frozen into a CUDA graph.
        mixed = self.dtype != torch.float32
        dtype = self.dtype if mixed else torch.float16
        return torch.autocast(self.device.type, dtype, enabled=mixed, cache_enabled=False)


class Stopwatch:
    """The time since it was made, up to the end of all that has been queued on the device."""

    def __init__(self, device: torch.device) -> None:
        self._began = time.perf_counter()
        self._event = self._recorded() if device.type == "cuda" else None

    @staticmethod
    def _recorded() -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        event.synchronize()
        return event

    def seconds(self) -> float:
        if self._event is None:
            return time.perf_counter() - self._began
        return self._event.elapsed_time(self._recorded()) / 1000


def allowed_vram(device: torch.device) -> float:
    """The bytes that torch may reserve on a CUDA device."""
    if device.type != "cuda":
        return math.inf
    total = torch.cuda.get_device_properties(device).total_memory
    return torch.cuda.get_per_process_memory_fraction(device) * total


def free_memory() -> None:
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    elif torch.backends.mps.is_available():
        torch.mps.empty_cache()


def _lacks_host_memory(error: BaseException) -> bool:
    is_typed = isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM
    return is_typed or bool(_HOST_LACK.search(str(error)))


def is_out_of_memory(error: BaseException) -> bool:
    """Whether the GPU or the host has run out."""
    lacks_vram = isinstance(error, torch.OutOfMemoryError) or bool(_LACK.search(str(error)))
    return lacks_vram or _lacks_host_memory(error)


def fits_in_memory(work: Callable[[], object]) -> bool:
    try:
        work()
        return True
    except Exception as error:
        if not is_out_of_memory(error):
            raise
    free_memory()  # out here, as the error's frames hold the tensors
    return False


def may_come_from_gpu(error: BaseException) -> bool:
    """CUDA, cuBLAS, cuDNN and the compiler all raise RuntimeErrors; files, stores and networks do not."""
    return isinstance(error, RuntimeError) and not _lacks_host_memory(error)


def is_allocator_failure(error: BaseException) -> bool:
    """Whether CUDA's allocator has failed as it does on a driver without expandable segments."""
    return isinstance(error, RuntimeError) and bool(_ALLOCATOR.search(str(error)))
