"""The denoiser's repeated blocks, compiled. All blocks of a width share what is compiled for the first."""

from __future__ import annotations

import contextlib
import importlib.util
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx.experimental import _config as shape_config

# As `benchmarks/ceiling.py` finds them for SDXL on an H200.
_SECONDS_FOR_ONE_SHAPE, _SECONDS_FOR_ANY_SHAPE = 26, 120
_RESNET_COST, _RESNET_SHARE_SAVED = 3.5, 0.05  # its seconds are that many times the blocks'
_MOST_VARIANTS = 48  # of one class of block; a further one runs uncompiled
BACKEND: Any = "inductor"


def has_triton() -> bool:
    """Whether blocks can be compiled for a GPU. Windows' torch comes without it."""
    return bool(importlib.util.find_spec("triton"))


def compile_seconds(shapes: int, resnets: bool = False) -> float:
    """How long compiling is expected to take, for the blocks or for the resnets too."""
    blocks = _SECONDS_FOR_ONE_SHAPE if shapes == 1 else _SECONDS_FOR_ANY_SHAPE
    return blocks * (1 + _RESNET_COST) if resnets else blocks


def resnets_repay(seconds: float, shapes: int) -> bool:
    """Whether compiling them beside the blocks is expected to gain, in so many seconds of passes."""
    return _RESNET_SHARE_SAVED * seconds > _RESNET_COST * compile_seconds(shapes)


def resnets_of(denoiser: Any) -> list[Any]:
    return [block for block in denoiser.modules() if type(block).__name__ == "ResnetBlock2D"]


def set_memory_format(denoiser: Any, memory_format: torch.memory_format) -> None:
    """Lay out the frozen convolutions' weights. Their outputs follow."""
    for layer in denoiser.modules():
        if isinstance(layer, torch.nn.Conv2d) and not layer.weight.requires_grad:
            layer.weight.data = layer.weight.data.contiguous(memory_format=memory_format)


class CompiledBlocks:
    def __init__(self, denoiser: Any, blocks: list[Any], shapes: int, resnets: bool = False) -> None:
        """With one shape the blocks are compiled for that alone, which is quicker."""
        self.name = "compiled blocks and resnets" if resnets else "compiled blocks"
        if resnets:
            blocks = blocks + resnets_of(denoiser)
        # cuDNN convolves channels-last, and would otherwise copy each input and weight into that layout.
        set_memory_format(denoiser, torch.channels_last if resnets else torch.contiguous_format)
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
