"""The self-check: no optimization is used until it has given the eager pass's gradients."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ...configs.errors import Stopped
from ..device import is_out_of_memory
from ..families.base import Batch
from .eager import EagerExecutor
from .rounding import limit_for

_COMPARED_VALUES = 2**22
_IMAGES = ("latents", "noise", "target", "mask", "control")
_SMALL, _MULTIPLE = 16, 8  # sides, in latents
_WEIGHT = 1024.0  # lifts float16 gradients clear of underflow, as loss scaling does


class GradientMismatch(Exception):
    pass


class CudaContextCorrupted(RuntimeError):
    """The device was left in a state that only a new process repairs."""


class OptimizationCheck(NamedTuple):
    """The final result of one fast path's self-check."""

    name: str
    ok: bool
    detail: str
    """The measured difference and the limit that it was held to, or why the path failed."""


class PassResult(NamedTuple):
    loss: Tensor
    gradients: Tensor
    """An even sample of all weights'; the whole buffer for forty shapes would fill the host's memory."""

    @classmethod
    def of(cls, backward: Callable[[Batch], Tensor], batch: Batch, gradients: Tensor) -> PassResult:
        gradients.zero_()
        loss = backward(weighted(batch))
        return cls(loss.cpu(), gradients[:: len(gradients) // _COMPARED_VALUES | 1].to("cpu", copy=True))

    def distance(self, expected: PassResult) -> float:
        """The larger relative difference, of the loss or the gradients. Infinite if either is no number."""
        pairs = zip(self, expected, strict=True)
        errors = [float((found - wanted).norm() / wanted.norm()) for found, wanted in pairs]
        return max(errors) if all(map(math.isfinite, errors)) else math.inf


class Comparison(NamedTuple):
    """A fast path's distance from its reference on one batch, and the distance that rounding alone gives."""

    error: float
    noise: float
    limit: float
    shape: str
    subject: str = "the loss and gradients"

    @classmethod
    def of(cls, error: float, noise: float, step: float, batch: Batch) -> Comparison:
        return cls(error, noise, limit_for(noise, step), "×".join(map(str, batch["latents"].shape)))

    @property
    def ok(self) -> bool:
        return self.error <= self.limit

    def confirmed(self) -> Comparison:
        if not self.ok:
            raise GradientMismatch(str(self))
        return self

    def __str__(self) -> str:
        subject = f"{self.subject} at shape {self.shape} came out"
        if math.isinf(self.error):  # a check that proves nothing has failed
            return f"{subject} zero or not finite, so they cannot be compared"
        error, limit, noise = (f"{round(100 * x, 3):.3g}%" for x in (self.error, self.limit, self.noise))
        rounding = f", and rounding alone gives {noise}" if self.noise else ""
        return f"{subject} {error} different; the limit is {limit}{rounding}"


def passed(name: str, comparisons: Iterable[Comparison]) -> OptimizationCheck:
    """The check of a path that is in use, told by the comparison that came nearest to its limit."""
    return OptimizationCheck(name, True, str(max(comparisons, key=lambda c: c.error / c.limit)))


def corner(batch: Batch) -> Batch:
    """A quarter of each side, for checking what treats all sizes alike. Small images stay whole."""
    whole = batch["latents"].shape[2:]
    kept = [side if side <= _SMALL else _MULTIPLE * max(1, side // 4 // _MULTIPLE) for side in whole]

    def cut(image: Tensor) -> Tensor:
        height, width = (own * k // side for own, k, side in zip(image.shape[-2:], kept, whole, strict=True))
        return image[..., :height, :width].contiguous()

    return {name: cut(tensor) if name in _IMAGES else tensor for name, tensor in batch.items()}


def weighted(batch: Batch) -> Batch:
    return {**batch, "weight": torch.tensor(_WEIGHT)}


class FailedOptimization(NamedTuple):
    """Not the error itself, whose frames would hold on to the memory that the next attempt needs."""

    reason: str
    lacks_memory: bool

    def note(self, optimization: str) -> str:
        return f"Training continues without {optimization}, which is slower ({self.reason})."


def attempt(work: Callable[[], object]) -> FailedOptimization | None:
    try:
        work()
    except (CudaContextCorrupted, Stopped):
        raise
    except GradientMismatch as error:
        return FailedOptimization(str(error), False)
    except Exception as error:
        if is_out_of_memory(error):
            return FailedOptimization("memory ran out", True)
        first_line = str(error).strip().partition("\n")[0]
        return FailedOptimization(f"{type(error).__name__}: {first_line}", False)
    return None


@contextlib.contextmanager
def perturbed_weights(parameters: Sequence[nn.Parameter], size: float = 0.01) -> Iterator[None]:
    weights = [parameter.data for parameter in parameters]
    originals = [weight.to("cpu", copy=True) for weight in weights]
    generator = torch.Generator().manual_seed(0)
    for weight in weights:
        weight.add_(torch.randn(weight.shape, generator=generator).to(weight.device), alpha=size)
    try:
        yield
    finally:
        for weight, original in zip(weights, originals, strict=True):
            weight.copy_(original)


@contextlib.contextmanager
def perturbed(executor: EagerExecutor) -> Iterator[None]:
    """At an adapter's zero start most gradients vanish, and would agree whatever was done to find them."""
    small = [p for p in executor.parameters if p.detach().square().mean() < 1e-5]
    gradients = executor.gradients.to("cpu", copy=True) if executor.gradients.any() else None
    try:
        with perturbed_weights(small):
            yield
    finally:
        if gradients is None:
            executor.gradients.zero_()
        else:
            executor.gradients.copy_(gradients)
