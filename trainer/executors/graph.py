"""The CUDA-graph executor: a step's thousands of kernels, launched by one call.

Each shape of batch has a graph. None is used until its replay has given the eager executor's gradients.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor, nn

from ..families.base import Batch
from ..runtime import free_memory, is_out_of_memory
from .eager import EagerExecutor

TOLERANCE = (
    0.03  # relative; attention's backward pass is not deterministic, and gives about 0.003 in bfloat16
)
_COMPARED_VALUES = 2**22
_CHECK_WEIGHT = 64.0  # lifts float16 gradients clear of underflow, as loss scaling does


class Recorder(Protocol):
    def warm_up(self, work: Callable[[], object]) -> None:
        """Run `work` so that libraries make their one-time choices before a capture."""

    def capture(self, work: Callable[[], object]) -> Callable[[], None]:
        """Record `work` without running it, and return what replays it."""


class CudaRecorder:
    """All graphs share one memory pool. They keep nothing in it between replays, so any order is safe."""

    def __init__(self) -> None:
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def warm_up(self, work: Callable[[], object]) -> None:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            work()
        torch.cuda.synchronize()

    def capture(self, work: Callable[[], object]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._pool, self._stream):
            work()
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


class _Disagreement(Exception):
    pass


def _shape(batch: Batch) -> tuple:
    return tuple((name, tensor.shape, tensor.dtype) for name, tensor in sorted(batch.items()))


class GraphExecutor(EagerExecutor):
    name = "graph"

    def __init__(
        self,
        loss: Callable[[Batch], Tensor],
        parameters: Sequence[nn.Parameter],
        recorder: Recorder,
        note: Callable[[str], None],
    ) -> None:
        super().__init__(loss, parameters)
        self._recorder: Recorder | None = recorder
        self._note = note
        self._graphs: dict[tuple, _Graph] = {}

    def prepare(self, batches: Callable[[], Iterable[Batch]]) -> None:
        if self._recorder is None:
            return
        pending = [{**batch, "weight": torch.tensor(_CHECK_WEIGHT)} for batch in batches()]
        pending.sort(
            key=lambda batch: -batch["latents"].numel()
        )  # the others then fit in the first one's memory
        with self._perturbed():
            reason = self._try_capturing(self._recorder, pending)
            if reason:
                self._graphs, self._recorder, self.name = {}, None, EagerExecutor.name
                free_memory()
                self._note(
                    f"CUDA graphs are off, because {reason}. Training goes on eagerly, which is slower."
                )

    def backward(self, batch: Batch) -> Tensor:
        if _shape(batch) not in self._graphs:
            self.prepare(lambda: [batch])
        graph = self._graphs.get(_shape(batch))
        return graph.run(batch) if graph else super().backward(batch)

    def _try_capturing(self, recorder: Recorder, batches: list[Batch]) -> str | None:
        """Why it failed, if it did."""
        try:
            # Every warm-up comes first: its memory is not the pool's, and both at once may not fit.
            expected = [self._eager_outcome(recorder, batch) for batch in batches]
            free_memory()
            for batch, (loss, gradients) in zip(batches, expected, strict=True):
                graph = self._captured(recorder, batch)
                self.gradients.zero_()
                self._compare(batch, "loss", graph.run(batch).cpu(), loss)
                self._compare(batch, "gradients", self._gradient_sample(), gradients)
                self._graphs[_shape(batch)] = graph
        except _Disagreement as error:
            return str(error)
        except Exception as error:
            first_line = str(error).strip().partition("\n")[0]
            return (
                "they do not fit in memory" if is_out_of_memory(error) else f"capture failed ({first_line})"
            )
        return None

    def _eager_outcome(self, recorder: Recorder, batch: Batch) -> tuple[Tensor, Tensor]:
        losses = []
        self.gradients.zero_()
        recorder.warm_up(lambda: losses.append(EagerExecutor.backward(self, batch)))
        return losses[0].cpu(), self._gradient_sample()

    def _captured(self, recorder: Recorder, batch: Batch) -> _Graph:
        # Captured over zeros, so that an input which got frozen into the graph shows in the comparison.
        inputs = {name: torch.zeros_like(tensor, device=self.device) for name, tensor in batch.items()}
        loss = torch.zeros((), device=self.device)
        return _Graph(inputs, loss, recorder.capture(lambda: loss.copy_(self.run(inputs))))

    def _gradient_sample(self) -> Tensor:
        """Evenly spread over all weights; the whole buffer for forty shapes would fill the host's memory."""
        stride = len(self.gradients) // _COMPARED_VALUES | 1
        return self.gradients[::stride].to("cpu", copy=True)

    @staticmethod
    def _compare(batch: Batch, what: str, replayed: Tensor, eager: Tensor) -> None:
        error = float((replayed - eager).norm() / eager.norm())
        if not error <= TOLERANCE:  # also when it is not a number: a check that proves nothing has failed
            shape = "×".join(map(str, batch["latents"].shape))
            raise _Disagreement(
                f"a replay's {what} at shape {shape} differed from the eager run's by {error:.1%}"
            )

    @contextlib.contextmanager
    def _perturbed(self) -> Iterator[None]:
        """At an adapter's zero start most gradients vanish, and would agree whatever the graph did."""
        gradients = self.gradients.to("cpu", copy=True) if self.gradients.any() else None
        small = [p.data for p in self.parameters if p.detach().square().mean() < 1e-5]
        originals = [weight.to("cpu", copy=True) for weight in small]
        generator = torch.Generator().manual_seed(0)
        for weight in small:
            weight.add_(torch.randn(weight.shape, generator=generator).to(self.device), alpha=0.01)
        try:
            yield
        finally:
            for weight, original in zip(small, originals, strict=True):
                weight.copy_(original)
            if gradients is None:
                self.gradients.zero_()
            else:
                self.gradients.copy_(gradients)
