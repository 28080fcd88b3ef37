"""The table of optimizers. It imports torch only when one is made, as a plan reads their sizes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

from .imports import bitsandbytes


@dataclass(frozen=True)
class OptimizerSpec:
    find_class: Callable[[], Any]
    state_bytes: int
    """For each trained weight."""
    options: Mapping[str, Any] = field(default_factory=dict)
    extra: str = ""
    """The extra that installs it."""
    flattens: bool = False
    """Whether it gets an adapter as one tensor. It launches kernels for each, and SDXL has 1,444."""
    without_waiting: Callable[[Any], None] | None = None
    """Replaces a step that would wait for the GPU."""
    beside_matrices: str = ""
    """If it is for the matrices of hidden layers alone, the optimizer of all other weights."""


def _steps() -> Any:
    return import_module(".optimizer_steps", __package__)


OPTIMIZERS = {
    "adamw": OptimizerSpec(lambda: import_module("torch.optim").AdamW, 8, {"fused": True}),
    "adamw8bit": OptimizerSpec(
        lambda: bitsandbytes().optim.AdamW8bit,
        2,
        extra="8bit",
        flattens=True,
        without_waiting=lambda optimizer: _steps().adamw8bit_without_waiting(optimizer),
    ),
    # torch's own scales its steps by the weights' size, and an adapter starts at zero.
    "adafactor": OptimizerSpec(
        lambda: import_module("transformers.optimization").Adafactor,
        0,
        {"relative_step": False, "scale_parameter": False},
    ),
    "prodigy": OptimizerSpec(
        lambda: import_module("prodigyopt").Prodigy,
        16,
        {"use_bias_correction": True, "safeguard_warmup": True},
        extra="prodigy",
        flattens=True,
        without_waiting=lambda optimizer: _steps().prodigy_without_waiting(optimizer),
    ),
    # Scaled to take AdamW's rates (Liu et al. 2025). Its own state is 4 bytes, but AdamW may have any share.
    "muon": OptimizerSpec(
        lambda: import_module("torch.optim").Muon,
        8,
        {"adjust_lr_fn": "match_rms_adamw"},
        beside_matrices="adamw",
    ),
}
