"""The denoiser's repeated blocks, compiled. All blocks of a width share what is compiled for the first."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx.experimental import _config as shape_config

# As `benchmarks/ceiling.py` finds them for SDXL on an H200.
_SECONDS_FOR_ONE_SHAPE, _SECONDS_FOR_ANY_SHAPE = 26, 120
_SHARE_SAVED = 0.23
_MOST_VARIANTS = 24  # of one class of block; a further one runs uncompiled
BACKEND: Any = "inductor"


def worth_compiling(seconds: float, shapes: int) -> bool:
    """Whether compiling is worth it for so many seconds of replays."""
    return _SHARE_SAVED * seconds > (_SECONDS_FOR_ONE_SHAPE if shapes == 1 else _SECONDS_FOR_ANY_SHAPE)


class CompiledBlocks:
    name = "compiled blocks"

    def __init__(self, denoiser: Any, shapes: int) -> None:
        """With one shape the blocks are compiled for that alone, which is quicker."""
        kinds = denoiser._repeated_blocks or denoiser._no_split_modules  # Cosmos declares only the second
        blocks = [block for block in denoiser.modules() if type(block).__name__ in kinds]
        dynamic = shapes > 1
        self._forwards = [(b, torch.compile(b.forward, dynamic=dynamic, backend=BACKEND)) for b in blocks]

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        # Two sides that happen to be equal in the first batch must not be taken to be so in all.
        distinct = shape_config.patch(use_duck_shape=False)  # type: ignore[attr-defined]
        with distinct, torch._dynamo.config.patch(recompile_limit=_MOST_VARIANTS):
            try:
                for block, forward in self._forwards:
                    vars(block)["forward"] = forward
                yield
            finally:
                for block, _ in self._forwards:
                    vars(block).pop("forward", None)
