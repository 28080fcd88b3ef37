"""The plain executor, which every other is checked against."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor, nn

from ..families.base import Batch


class EagerExecutor:
    name = "eager"

    def __init__(self, loss: Callable[[Batch], Tensor], parameters: Sequence[nn.Parameter]) -> None:
        """`loss` gives one value for each sample. A batch's `weight` scales their sum's gradient."""
        self._loss, self.parameters = loss, parameters
        self.device = parameters[0].device
        # Backward only ever adds to this buffer, so accumulation and clipping work outside any graph.
        sizes = [parameter.numel() for parameter in parameters]
        self.gradients = torch.zeros(sum(sizes), device=self.device)
        for parameter, part in zip(parameters, self.gradients.split(sizes), strict=True):
            parameter.grad = part.view_as(parameter)

    def prepare(self, batches: Callable[[], Iterable[Batch]]) -> None:
        """`batches` gives one batch of each shape that is to come."""

    def backward(self, batch: Batch) -> Tensor:
        """The sum of the samples' losses, on the device."""
        return self.run({name: tensor.to(self.device) for name, tensor in batch.items()})

    def run(self, batch: Batch) -> Tensor:
        total = self._loss(batch).sum()
        (total * batch["weight"]).backward()
        return total.detach()
