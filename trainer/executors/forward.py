"""Passes without gradients, for sampling: fused and replayed, once each has given the eager output."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Sequence

from torch import Tensor, nn

from ...store.events import Note
from ..device import free_memory
from ..families.base import Batch
from ..protocol.messages import Receiver, UsingGraphs
from .eager import Optimization
from .graph import ForwardGraphs, Graph, shape_of
from .rounding import nudged
from .verify import Comparison, attempt, perturbed_weights

_MOST_GRAPHS = 4
_FIRST_PERTURBATION, _TELLING_CHANGE, _TRIES = 0.02, 0.05, 5


def _distance(found: Tensor, expected: Tensor) -> float:
    error = float((found.float() - expected.float()).norm() / expected.float().norm())
    return error if math.isfinite(error) else math.inf


class ForwardExecutor:
    """Its passes read the weights where they lie, so one graph serves every checkpoint."""

    def __init__(
        self,
        eager: Callable[[Batch], Tensor],
        fusion: Callable[[], Optimization] | None,
        parameters: Sequence[nn.Parameter],
        rounding_step: float,
    ) -> None:
        self._eager, self._untried, self._parameters, self._step = eager, fusion, parameters, rounding_step
        self._fusion: Optimization | None = None
        self._perturbation = 0.0

    def run(self, inputs: Batch, graphs: ForwardGraphs | None, send: Receiver) -> Tensor:
        if self._untried:
            self._fuse(self._untried, inputs, send)
        if not graphs:
            return self._pass(inputs)
        if (shape := shape_of(inputs)) not in graphs.by_shape and len(graphs.by_shape) < _MOST_GRAPHS:
            send(UsingGraphs())
            graphs.by_shape[shape] = None
            self._try("CUDA graphs", functools.partial(self._capture, inputs, graphs), inputs, send)
        return graph.run(inputs) if (graph := graphs.by_shape.get(shape)) else self._pass(inputs)

    def unfuse(self) -> bool:
        """Free the fused copy of the adapter, once no graph reads it. Returns whether there was one."""
        fusion, self._fusion, self._untried = self._fusion, None, None
        return fusion is not None

    def _pass(self, inputs: Batch) -> Tensor:
        with self._fusion.applied() if self._fusion else contextlib.nullcontext():
            return self._eager(inputs)

    def _telling_perturbation(self, inputs: Batch) -> float:
        """An adapter makes so little of a prediction that a fault in it would pass for rounding."""
        if not self._perturbation and self._parameters:
            before, size = self._eager(inputs), _FIRST_PERTURBATION
            for _ in range(_TRIES):
                self._perturbation = size
                with perturbed_weights(self._parameters, size):
                    change = _distance(self._eager(inputs), before)
                if change > _TELLING_CHANGE:
                    break
                size *= min(
                    2, math.sqrt(2 * _TELLING_CHANGE / (change + 1e-9))
                )  # it is quadratic in the size
        return self._perturbation

    def _try(self, name: str, work: Callable[[], None], inputs: Batch, send: Receiver) -> None:
        with perturbed_weights(self._parameters, self._telling_perturbation(inputs)):
            failure = attempt(work)
        if failure:
            free_memory()
            send(Note(f"Sampling continues without {name}, which is slower ({failure.reason})."))

    def _confirm(self, found: Tensor, expected: Tensor, inputs: Batch) -> None:
        error, noise = _distance(found, expected), 0.0
        if not Comparison.of(error, noise, self._step, inputs).ok:  # the noise costs a pass
            with nudged(inputs, (), self._step) as moved:
                noise = _distance(self._eager(moved), expected)
        Comparison.of(error, noise, self._step, inputs)._replace(subject="the prediction").confirmed()

    def _fuse(self, make: Callable[[], Optimization], inputs: Batch, send: Receiver) -> None:
        def fuse() -> None:
            with (fusion := make()).applied():
                found = self._eager(inputs)
            self._confirm(found, self._eager(inputs), inputs)
            self._fusion = fusion

        self._untried = None
        self._try("fused layers", fuse, inputs, send)

    def _capture(self, inputs: Batch, graphs: ForwardGraphs) -> None:
        expected = graphs.capturer.warm_up(functools.partial(self._pass, inputs))
        graph = Graph.of(graphs.capturer, self._pass, inputs, expected.new_zeros(expected.shape))
        self._confirm(graph.run(inputs), expected, inputs)
        graphs.by_shape[shape_of(inputs)] = graph
