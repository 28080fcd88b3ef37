"""How much rounding alone moves a pass's gradients, and the limit that this sets for a fast path."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from ..families.base import Batch
from ..weights.quantized import INT8_STEP

_MARGIN = 3  # the noise is a single sample
_FLOOR = 1e-3  # float32 sums in another order differ by more than one moved input shows
CEILING = 0.25  # a wider limit would pass gradients with a real part missing
_TF32_EPS = 2**-10
_ACTIVATIONS = ("latents", "noise", "prompt_embeds", "pooled", "control")


def rounding_step(dtype: torch.dtype, device: torch.device, quantization: str | None = None) -> float:
    """The relative gap between neighbouring values in a pass. CUDA convolves float32 in TF32."""
    return max(
        torch.finfo(dtype).eps,
        _TF32_EPS if device.type == "cuda" else 0,
        INT8_STEP * (quantization == "int8"),
    )


def limit_for(noise: float, step: float) -> float:
    """The relative difference allowed to a fast path, if rounding alone gives `noise`."""
    floor = max(_FLOOR, 2 * step)
    return min(max(_MARGIN * noise, floor), CEILING) if math.isfinite(noise) else floor


def runs_text_encoders(batch: Batch) -> bool:
    return "ids" in batch


def _flip(values: Tensor, step: float) -> Tensor:
    """Move float32 values up or down by one step, in place. A second call restores every bit."""
    values.view(torch.int32).bitwise_xor_(round(step / torch.finfo(torch.float32).eps))
    return values


@contextlib.contextmanager
def nudged(batch: Batch, parameters: Sequence[nn.Parameter], step: float) -> Iterator[Batch]:
    """The batch with its activations moved by one rounding step, so that every layer rounds anew.

    Token ids cannot be moved, so where text encoders run, the trained weights are moved meanwhile.
    """
    moved = {
        name: _flip(tensor.to(torch.float32, copy=True), step).to(tensor.dtype)
        for name, tensor in batch.items()
        if name in _ACTIVATIONS
    }
    weights = [parameter.data for parameter in parameters] if runs_text_encoders(batch) else []
    for weight in weights:
        _flip(weight, step)
    try:
        yield {**batch, **moved}
    finally:
        for weight in weights:
            _flip(weight, step)
