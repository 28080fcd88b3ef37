"""The CUDA-graph executor: a pass's thousands of kernels, launched by one call.

The most frequent shapes of batch have a graph each. None is used until its replay has given the eager
executor's gradients.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from ...configs.recipe import Train
from ..device import Runtime, allowed_vram, free_memory
from ..families.base import Batch
from .eager import EagerExecutor
from .memory_plan import hungriest
from .rounding import nudged, runs_text_encoders
from .verify import (
    Comparison,
    CudaContextCorrupted,
    FailedOptimization,
    OptimizationCheck,
    PassResult,
    attempt,
    passed,
    perturbed,
    weighted,
)

# The driver keeps about 10 kB a kernel, outside torch's count: 65 MB for fused SDXL, and 150 MB unfused.
GRAPH_BYTES = 150_000_000
_FEWEST_GRAPHS = 8
_SHARE_FOR_GRAPHS = 1 / 8


def max_graphs(vram: int | None) -> int:
    """How many shapes may have a graph, in a budget of `vram` bytes."""
    return max(_FEWEST_GRAPHS, int(_SHARE_FOR_GRAPHS * (vram or 0) / GRAPH_BYTES))


def spare_vram(device: torch.device) -> float:
    """The bytes that torch is allowed on the GPU and has not reserved."""
    return allowed_vram(device) - (torch.cuda.memory_reserved(device) if device.type == "cuda" else 0)


class GraphCapturer(Protocol):
    def warm_up(self, work: Callable[[], Tensor]) -> Tensor:
        """Run `work` so that libraries make their one-time choices before a capture."""

    def capture(self, work: Callable[[], object]) -> Callable[[], None]:
        """Record `work` without running it, and return what replays it."""


class CudaGraphCapturer:
    """Its graphs share one memory pool. They keep nothing in it between replays, so any order is safe."""

    def __init__(self) -> None:
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        # Dropping a graph frees the cuBLAS workspace of its stream, which the others go on using. So all
        # live as long as this does, even those that have failed.
        self._graphs: list[torch.cuda.CUDAGraph] = []

    def warm_up(self, work: Callable[[], Tensor]) -> Tensor:
        self._stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self._stream):
                return work()
        finally:
            torch.cuda.synchronize()

    def capture(self, work: Callable[[], object]) -> Callable[[], None]:
        self._graphs.append(graph := torch.cuda.CUDAGraph())
        try:
            # The loader's thread goes on pinning memory, which would otherwise spoil the capture.
            with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                work()
        except Exception as error:
            if torch.cuda.current_stream() == self._stream:  # ending the capture failed too
                raise CudaContextCorrupted(f"a capture could not be ended: {error}") from error
            raise
        return graph.replay


def capturer_for(train: Train, runtime: Runtime) -> Callable[[], GraphCapturer] | None:
    return CudaGraphCapturer if train.executor != "eager" and runtime.device.type == "cuda" else None


@dataclass(frozen=True)
class Graph:
    inputs: Batch
    output: Tensor
    replay: Callable[[], None]

    @classmethod
    def of(
        cls, capturer: GraphCapturer, work: Callable[[Batch], Tensor], batch: Batch, output: Tensor
    ) -> Graph:
        """`output` is the buffer, on the device, for what `work` gives."""
        # Captured over zeros, so that an input which got frozen into the graph shows in the comparison.
        inputs = {name: torch.zeros_like(tensor, device=output.device) for name, tensor in batch.items()}
        return cls(inputs, output, capturer.capture(lambda: output.copy_(work(inputs))))

    def run(self, batch: Batch) -> Tensor:
        for name, buffer in self.inputs.items():
            buffer.copy_(batch[name], non_blocking=True)
        self.replay()
        return self.output.clone()


@dataclass
class ForwardGraphs:
    """The graphs of sampling passes in one memory pool, by shape. None is a shape that runs without."""

    capturer: GraphCapturer
    by_shape: dict[tuple, Graph | None] = field(default_factory=dict)


def shape_of(batch: Batch) -> tuple:
    return tuple((name, t.shape, t.dtype) for name, t in sorted(batch.items()) if name != "weight")


def distinct(batches: Sequence[Batch]) -> list[Batch]:
    """One batch of each shape, in the order in which the shapes first appear."""
    return list({shape_of(batch): batch for batch in batches}.values())


def largest_first(batches: Sequence[Batch]) -> list[Batch]:
    """One batch of each shape, in an order in which a memory pool seldom has to grow."""
    return sorted(
        distinct(batches), key=lambda b: (-b["latents"].numel(), -sum(t.numel() for t in b.values()))
    )


class GraphExecutor:
    name = "CUDA graphs"

    def __init__(
        self,
        eager: EagerExecutor,
        capturer: Callable[[], GraphCapturer],
        note: Callable[[str], None],
        rounding_step: float,
        limit: int,
    ) -> None:
        self._eager, self._new_capturer, self._note = eager, capturer, note
        self._step, self.limit = rounding_step, limit
        """The most shapes that get a graph."""
        self._capturer = capturer()
        self.forward_graphs = ForwardGraphs(self._capturer)
        """For previews. A pass without gradients fits in the pool that training's graphs have."""
        self._graphs: dict[tuple, Graph] = {}
        self._examples: dict[tuple, Batch] = {}  # every shape that is known to run, with a graph or not
        self._comparisons: list[Comparison] = []
        self._failure: FailedOptimization | None = None
        self._has_noted_limit = False

    @property
    def is_on(self) -> bool:
        return self._failure is None

    @property
    def check(self) -> OptimizationCheck:
        if self._failure:
            return OptimizationCheck(self.name, False, self._failure.reason)
        return passed(self.name, self._comparisons)

    def capture(self, batches: Sequence[Batch], announce: Callable[[], None] = lambda: None) -> None:
        """Add the batches' shapes, which come most frequent first. Those past the limit will run eagerly.

        Raises whatever goes wrong, after which `close` has to be called.
        """
        batches, room = distinct(batches), self.limit - len(self._graphs)
        with perturbed(self._eager):
            if room:
                self._add_graphs(largest_first(batches[:room]), announce)
            for batch in hungriest(batches[room:]):  # they need memory of their own, beside the pool
                announce()
                self._eager.backward(weighted(batch))
        # The driver's allowance in the budget covers one graph. Torch has to leave room for the others.
        if spare_vram(self._eager.device) < (len(self._graphs) - 1) * GRAPH_BYTES:
            raise torch.OutOfMemoryError(f"out of memory for {len(self._graphs)} graphs")
        self._examples.update({shape_of(batch): batch for batch in batches})

    def _add_graphs(self, batches: Sequence[Batch], announce: Callable[[], None]) -> None:
        gradients, expected = self._eager.gradients, []
        # Every warm-up comes first: its memory is not the pool's, and both at once may not fit.
        for batch in batches:
            announce()
            expected.append(PassResult.of(self._warm_up, batch, gradients))
        eager_noise = self._repeated(self._warm_up, batches[0]).distance(expected[0])
        free_memory()
        for batch, outcome in zip(batches, expected, strict=True):
            announce()
            graph = self._graph_of(batch)
            # The second replay is the one compared, so that anything left over from the first shows.
            first, second = self._repeated(graph.run, batch), PassResult.of(graph.run, batch, gradients)
            noise = first.distance(second)
            # State left by a replay would widen the replays' noise, and a host draw the eager one.
            if batch is batches[0]:
                noise = min(noise, eager_noise)
            self._comparisons.append(
                Comparison.of(second.distance(outcome), noise, self._step, batch).confirmed()
            )
            self._graphs[shape_of(batch)] = graph

    def _repeated(self, backward: Callable[[Batch], Tensor], batch: Batch) -> PassResult:
        """A further pass, which differs by as much as a right replay may.

        A replay runs the eager pass's kernels, so only their nondeterminism counts (attention's backward).
        Text encoders round anew: while capturing, transformers 5.17 masks attention with another kernel.
        """
        with contextlib.ExitStack() as stack:
            if runs_text_encoders(batch):
                batch = stack.enter_context(nudged(batch, self._eager.parameters, self._step))
            return PassResult.of(backward, batch, self._eager.gradients)

    def _graph_of(self, batch: Batch) -> Graph:
        return Graph.of(self._capturer, self._eager.run, weighted(batch), self._eager.gradients.new_zeros(()))

    def trial(self, batch: Batch) -> Callable[[], object]:
        """A replay that is only good for timing. It adds to the gradients, and lasts until `close`."""
        self._warm_up(weighted(batch))
        free_memory()
        replay = functools.partial(self._graph_of(batch).run, weighted(batch))
        replay()  # the first one uploads the graph
        return replay

    def release(self) -> None:
        """Give the memory back. The next pass captures all the known shapes again, together."""
        self._graphs = {}
        self._capturer = self.forward_graphs.capturer = self._new_capturer()  # a pool ends with its graphs
        self.forward_graphs.by_shape.clear()
        free_memory()

    def close(self) -> None:
        """Release the graphs, and forget their shapes."""
        self._examples, self._comparisons = {}, []
        self.release()

    def give_up(self, failure: FailedOptimization) -> None:
        self.close()
        self._failure = failure
        self._note(failure.note(self.name))

    def backward(self, batch: Batch) -> Tensor:
        """The sum of the samples' losses, on the device."""
        shape = shape_of(batch)
        if self.is_on and (shape not in self._examples or not self._graphs):
            self._add_late(batch)
        if graph := self._graphs.get(shape):
            return graph.run(batch)
        if self.is_on and not self._has_noted_limit:
            self._has_noted_limit = True
            self._note(
                f"Each CUDA graph takes time and VRAM, so only {self.limit} shapes of batch have one. The "
                "rarer shapes run without, which is slower. A larger buckets.step gives fewer shapes."
            )
        return self._eager.backward(batch)

    def _add_late(self, batch: Batch) -> None:
        every = [*self._examples.values(), batch]
        has_graphs = bool(self._graphs)
        failure = attempt(lambda: self.capture([batch] if has_graphs else every))
        has_pool = has_graphs or self.forward_graphs.by_shape
        if failure and failure.lacks_memory and has_pool:  # there is no room for a warm-up beside it
            self.release()
            failure = attempt(lambda: self.capture(every))
        if failure:
            self.give_up(failure)

    def _warm_up(self, batch: Batch) -> Tensor:
        return self._capturer.warm_up(functools.partial(self._eager.backward, batch))
