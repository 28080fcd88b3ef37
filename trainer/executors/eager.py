"""The eager executor. Without optimizations, it is what everything else is checked against."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor, nn

from ..families.base import Batch


class Optimization(Protocol):
    """A change to the networks that gives the same gradients sooner."""

    name: str

    def applied(self) -> contextlib.AbstractContextManager[None]:
        """A context that applies it for one forward and backward pass."""


def attach(gradients: Tensor, parameters: Sequence[nn.Parameter]) -> None:
    """Make the parameters' gradients views of a flat buffer, in their order."""
    for parameter, part in zip(parameters, gradients.split([p.numel() for p in parameters]), strict=True):
        parameter.grad = part.view_as(parameter)


class EagerExecutor:
    def __init__(self, loss: Callable[[Batch], Tensor], parameters: Sequence[nn.Parameter]) -> None:
        """`loss` gives one value for each sample. A batch's `weight` scales their sum's gradient."""
        self._loss, self.parameters = loss, parameters
        self.device = parameters[0].device
        self.optimizations: list[Optimization] = []
        # Backward only ever adds to this buffer, so accumulation and clipping work outside any graph.
        self.gradients = torch.zeros(sum(p.numel() for p in parameters), device=self.device)
        attach(self.gradients, parameters)

    def backward(self, batch: Batch) -> Tensor:
        """The sum of the samples' losses, on the device."""
        cuda = self.device.type == "cuda"
        return self.run({name: tensor.to(self.device, non_blocking=cuda) for name, tensor in batch.items()})

    def run(self, batch: Batch) -> Tensor:
        with contextlib.ExitStack() as stack:
            for optimization in self.optimizations:
                stack.enter_context(optimization.applied())
            total = self._loss(batch).sum()
            (total * batch["weight"]).backward()
        return total.detach()
