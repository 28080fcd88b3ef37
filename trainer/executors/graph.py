"""The CUDA-graph executor: a pass's thousands of kernels, launched by one call.

Each shape of batch has a graph. None is used until its replay has given the eager executor's gradients.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from ..families.base import Batch
from ..runtime import free_memory
from .checking import OptimizationCheck, Outcome, Spoilt, attempt, perturbed, weighted
from .eager import EagerExecutor

_TOLERANCE = 0.03  # attention's backward pass is not deterministic, and differs by about 0.003 in bfloat16


class Recorder(Protocol):
    def warm_up(self, work: Callable[[], Tensor]) -> Tensor:
        """Run `work` so that libraries make their one-time choices before a capture."""

    def capture(self, work: Callable[[], object]) -> Callable[[], None]:
        """Record `work` without running it, and return what replays it."""


class CudaRecorder:
    """Its graphs share one memory pool. They keep nothing in it between replays, so any order is safe."""

    def __init__(self) -> None:
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def warm_up(self, work: Callable[[], Tensor]) -> Tensor:
        self._stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self._stream):
                return work()
        finally:
            torch.cuda.synchronize()

    def capture(self, work: Callable[[], object]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        try:
            # The loader's thread goes on pinning memory, which would otherwise spoil the capture.
            with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                work()
        except Exception as error:
            if torch.cuda.current_stream() == self._stream:  # ending the capture failed too
                raise Spoilt(f"a capture could not be ended: {error}") from error
            raise
        return graph.replay


@dataclass(frozen=True)
class _Graph:
    inputs: Batch
    loss: Tensor
    replay: Callable[[], None]

    def run(self, batch: Batch) -> Tensor:
        for name, buffer in self.inputs.items():
            buffer.copy_(batch[name], non_blocking=True)
        self.replay()
        return self.loss.clone()


def shape_of(batch: Batch) -> tuple:
    return tuple((name, t.shape, t.dtype) for name, t in sorted(batch.items()) if name != "weight")


def largest_first(batches: Sequence[Batch]) -> list[Batch]:
    """One of each shape. The others then fit in the first one's memory."""
    distinct = {shape_of(batch): batch for batch in batches}.values()
    return sorted(distinct, key=lambda b: (-b["latents"].numel(), -sum(t.numel() for t in b.values())))


class GraphExecutor:
    name = "CUDA graphs"

    def __init__(
        self, eager: EagerExecutor, recorder: Callable[[], Recorder], note: Callable[[str], None]
    ) -> None:
        self._eager, self._new_recorder, self._note = eager, recorder, note
        self._recorder = recorder()
        self._graphs: dict[tuple, _Graph] = {}
        self._examples: list[Batch] = []
        self.is_on = True
        self.check = OptimizationCheck(self.name, False, "nothing was captured")

    def capture(self, batches: Sequence[Batch]) -> None:
        """Add their shapes. Raises whatever goes wrong, after which `release` has to be called."""
        batches, gradients = largest_first(batches), self._eager.gradients
        with perturbed(self._eager):
            # Every warm-up comes first: its memory is not the pool's, and both at once may not fit.
            expected = [Outcome.of(self._warm_up, batch, gradients) for batch in batches]
            free_memory()
            for batch, outcome in zip(batches, expected, strict=True):
                graph = self._captured(weighted(batch))
                error = Outcome.of(graph.run, batch, gradients).confirm(outcome, batch, _TOLERANCE)
                detail = f"{error:.2%} different, with a limit of {_TOLERANCE:.0%}"
                self.check = OptimizationCheck(self.name, True, detail)
                self._graphs[shape_of(batch)] = graph
        self._examples += batches

    def release(self) -> None:
        self._graphs, self._examples = {}, []
        free_memory()
        self._recorder = self._new_recorder()  # a pool ends with its last graph

    def seconds(self, batch: Batch) -> float:
        """Of one replay."""
        with perturbed(self._eager):
            began = time.perf_counter()
            float(self.backward(weighted(batch)))
            return time.perf_counter() - began

    def backward(self, batch: Batch) -> Tensor:
        """The sum of the samples' losses, on the device."""
        if self.is_on and shape_of(batch) not in self._graphs:
            self._add_late(batch)
        return self._graphs[shape_of(batch)].run(batch) if self.is_on else self._eager.backward(batch)

    def _add_late(self, batch: Batch) -> None:
        every = [*self._examples, batch]
        failure = attempt(lambda: self.capture([batch]))
        if failure and failure.lacks_memory:  # there is no room for a warm-up beside the pool
            self.release()
            failure = attempt(lambda: self.capture(every))
        if failure:
            self.release()
            self.is_on, self.check = False, OptimizationCheck(self.name, False, failure.reason)
            self._note(failure.note(self.name))

    def _warm_up(self, batch: Batch) -> Tensor:
        return self._recorder.warm_up(functools.partial(self._eager.backward, batch))

    def _captured(self, batch: Batch) -> _Graph:
        # Captured over zeros, so that an input which got frozen into the graph shows in the comparison.
        inputs = {name: torch.zeros_like(t, device=self._eager.device) for name, t in batch.items()}
        loss = torch.zeros((), device=self._eager.device)
        return _Graph(inputs, loss, self._recorder.capture(lambda: loss.copy_(self._eager.run(inputs))))
