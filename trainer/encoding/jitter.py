"""Simulating another device's rounding, to measure how far rounding alone moves a network's output."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn


@contextlib.contextmanager
def jittered(components: Iterable[nn.Module], step: float) -> Iterator[None]:
    """Move each value that a layer outputs at random, by up to `step` of its size.

    Casting to half precision instead would take hours on most CPUs, and would show nothing on a network that
    is in half precision already.
    """
    generators: dict[torch.device, torch.Generator] = {}

    def jitter(module: nn.Module, inputs: Any, output: Any) -> Tensor | None:
        if not (isinstance(output, Tensor) and output.is_floating_point()):
            return None
        if output.device not in generators:
            generators[output.device] = torch.Generator(output.device).manual_seed(0)
        factors = torch.empty(output.shape, device=output.device)
        factors.uniform_(1 - step, 1 + step, generator=generators[output.device])
        return factors.mul_(output).to(output.dtype)

    layers = (
        m for network in components for m in network.modules() if next(m.parameters(False), None) is not None
    )
    with contextlib.ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(jitter))
        yield
