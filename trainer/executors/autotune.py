"""The autotuner: a phase's fastest configuration that fits in memory and gives the eager gradients."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..device import free_memory, is_out_of_memory
from ..families.base import Batch, split
from .compile import worth_compiling
from .eager import EagerExecutor, Optimization
from .graph import ForwardGraphs, GraphCapturer, GraphExecutor, largest_first
from .rounding import nudged
from .verify import Comparison, Failure, OptimizationCheck, PassResult, attempt, passed, perturbed

_SHARES = [eighths / 8 for eighths in range(9)]
_SLACK = 2**28  # bytes. A share that only just fits would fail later, on a longer caption or a hole


class MemoryPlan(NamedTuple):
    """The settings that trade time for memory."""

    checkpointing: float
    """The share of the blocks that are computed again in the backward pass."""
    micro_batch: int

    @property
    def cost(self) -> tuple[float, int]:
        """Orders plans by their time. A smaller batch costs less than computing blocks twice."""
        return self.checkpointing, -self.micro_batch


@dataclass(frozen=True)
class Options:
    """What may be tried. Each optimization is None if it is not wanted."""

    capturer: Callable[[], GraphCapturer] | None
    fusion: Callable[[], Optimization] | None
    compiler: Callable[[int, bool], Optimization] | None
    """It is called with the number of shapes, and whether to compile the resnets too."""
    always_compile: bool
    has_resnets: bool
    checkpointing: bool | None
    """None leaves it to be chosen."""
    set_checkpointing: Callable[[float], None]
    rounding_step: float
    """The relative gap between neighbouring values in a pass."""
    max_graphs: int
    has_budget: bool
    reserved: int
    """Bytes that will be needed beside the passes, and are not taken yet."""
    measure: Callable[[Batch], object]
    """What the learning check does between steps, for which there must be room too."""


class Autotuner:
    """The fastest verified configuration that fits in VRAM. `passes` come in all.

    `batches` has one batch of each shape that is known to come, the most frequent first.
    """

    def __init__(
        self,
        eager: EagerExecutor,
        options: Options,
        batches: Sequence[Batch],
        passes: int,
        note: Callable[[str], None],
    ) -> None:
        self._eager, self._options, self._note = eager, options, note
        self._batches, self._passes = batches, passes
        self._fullest = max((len(batch["latents"]) for batch in batches), default=0)
        self._graphs: GraphExecutor | None = None
        self._compiled: Optimization | None = None
        self._compiled_for: MemoryPlan | None = None  # None until compiling has been tried
        self._checks: dict[str, OptimizationCheck] = {}
        self.gradients = eager.gradients
        self._slack: Tensor | None = None
        self._uncompiled_plan = MemoryPlan(float(bool(options.checkpointing)), self._fullest)
        self._use(self._uncompiled_plan)
        if batches:  # a rank's share of every batch can be empty
            reserved = options.reserved if options.has_budget else 0
            ballast = torch.empty(reserved, dtype=torch.uint8, device=eager.device)
            self._choose()
            del ballast
            self._slack = None

    @property
    def forward_graphs(self) -> ForwardGraphs | None:
        return self._graphs.forward_graphs if self._graphs and self._graphs.is_on else None

    def release_graphs(self) -> None:
        """Give their memory back. Each is captured again when its shape next comes."""
        if self._graphs:
            self._graphs.release()

    def backward(self, batch: Batch, weight: Tensor) -> Tensor:
        """The sum of the samples' losses, on the device. `weight` scales its gradient."""
        return self._in_parts(self._graphs or self._eager, batch, weight)

    def _in_parts(self, executor: EagerExecutor | GraphExecutor, batch: Batch, weight: Tensor) -> Tensor:
        first, *others = (executor.backward({**part, "weight": weight}) for part in self._parts(batch))
        return sum(others, first)

    @property
    def optimizations(self) -> list[str]:
        """The names of all that differs from eager passes over whole batches."""
        share = self._plan.checkpointing
        return [
            *[GraphExecutor.name] * bool(self._graphs and self._graphs.is_on),
            *(optimization.name for optimization in self._eager.optimizations),
            *["gradient checkpointing" + f" in {share:.0%} of the blocks" * (share < 1)] * (share > 0),
            *[f"micro-batches of {self._plan.micro_batch}"] * (self._plan.micro_batch < self._fullest),
        ]

    @property
    def checks(self) -> list[OptimizationCheck]:
        """The final result for each fast path that was tried."""
        return [*self._checks.values(), *([self._graphs.check] if self._graphs else [])]

    def _parts(self, batch: Batch) -> list[Batch]:
        return split(batch, self._plan.micro_batch) if self._plan.micro_batch < self._fullest else [batch]

    @property
    def _micro_batches(self) -> list[Batch]:
        return [part for batch in self._batches for part in self._parts(batch)]

    @property
    def _shapes(self) -> list[Batch]:
        return largest_first(self._micro_batches)

    def _use(self, plan: MemoryPlan) -> None:
        self._plan = plan
        self._options.set_checkpointing(plan.checkpointing)

    def _without(self, name: str, failure: Failure) -> None:
        free_memory()
        self._checks[name] = OptimizationCheck(name, False, failure.reason)
        self._note(failure.note(name))

    def _choose(self) -> None:
        plans = self._start()
        self._uncompiled_plan = self._plan
        if self._options.always_compile:
            plans = self._compile(self._options.has_resnets) or plans
        if not (capturer := self._options.capturer):
            return
        first, step = self._plan, self._options.rounding_step
        graphs = GraphExecutor(self._eager, capturer, self._note, step, self._options.max_graphs)
        while True:
            self._check_compiled_again()
            seconds: list[float] = []
            failure = attempt(functools.partial(self._time, graphs, seconds))
            graphs.release()
            if seconds and worth_compiling(seconds[0], shapes := len(self._shapes)):
                resnets = self._options.has_resnets and worth_compiling(seconds[0], shapes, True)
                if roomier := self._compile(resnets):
                    plans, first = roomier, self._plan
            if not (failure := failure or self._capture(graphs)):
                self._graphs = graphs
                return
            if not (failure.lacks_memory and next(plans, None)):
                break
        self._use(first)
        self._check_compiled_again()
        self._without(graphs.name, failure)

    def _start(self) -> Iterator[MemoryPlan]:
        """Fuse the layers if they pass, and use the first memory plan that fits. Returns the further plans.

        The plans are tried on the pass that will run: the fused one needs less memory than the eager one.
        """
        plans = self._plans()

        def fuse() -> None:
            assert self._options.fusion
            self._eager.optimizations = [self._options.fusion()]
            next(plans)
            self._verify("fused layers", self._shapes[:1])

        if not self._options.fusion:
            next(plans)
        elif failure := attempt(fuse):
            self._eager.optimizations = []
            free_memory()
            next(plans := self._plans())  # first: if nothing fits, training does not go on
            self._without("fused layers", failure)
        return plans

    def _plans(self) -> Iterator[MemoryPlan]:
        """The plans in which the largest batch runs, quickest first. Each is in use as it is yielded."""
        if not self._options.has_budget:
            yield self._plan
            return
        sizes = {math.ceil(self._fullest / 2**n) for n in range(self._fullest.bit_length() + 1)}
        wish, found = self._options.checkpointing, False
        shares = _SHARES if wish is None else [float(wish)]
        for plan in sorted(
            (MemoryPlan(share, size) for share in shares for size in sizes), key=lambda p: p.cost
        ):
            self._use(plan)
            try:
                self._slack, slack = None, _SLACK * (0 < plan.checkpointing < 1)
                self._slack = torch.empty(slack, dtype=torch.uint8, device=self._eager.device)
                PassResult.of(self._eager.backward, self._shapes[0], self.gradients)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
            else:
                found = True
                yield plan
            free_memory()
        if not found:
            raise torch.OutOfMemoryError("out of memory with one image at a time")

    def _add(
        self, name: str, make: Callable[[], Optimization], batches: Sequence[Batch]
    ) -> Optimization | None:
        """Keep an optimization if it gives what the eager pass gives, for each of the batches."""
        kept = self._eager.optimizations

        def add() -> None:
            self._eager.optimizations = [*kept, make()]
            self._verify(name, batches)

        if failure := attempt(add):
            self._eager.optimizations = kept
            self._without(name, failure)
            return None
        return self._eager.optimizations[-1]

    def _verify(self, name: str, batches: Sequence[Batch]) -> None:
        """Raise unless the optimizations in use are as near to the eager pass as its own rounding allows."""
        eager, step = self._eager, self._options.rounding_step
        comparisons: list[Comparison] = []
        with perturbed(eager):
            for batch in batches:
                expected = self._reference(batch)
                error = PassResult.of(eager.backward, batch, self.gradients).distance(expected)
                # The noise costs a pass, so a further batch has its own measured only if it needs it.
                noise = comparisons[0].noise if comparisons else None
                if noise is None or not Comparison.of(error, noise, step, batch).ok:
                    with nudged(batch, eager.parameters, step) as moved:
                        noise = self._reference(moved).distance(expected)
                comparisons.append(Comparison.of(error, noise, step, batch).confirmed())
        self._checks[name] = passed(name, comparisons)

    def _reference(self, batch: Batch) -> PassResult:
        """Run the pass without optimizations. Where that does not fit, it gets a leaner memory plan."""
        optimizations, plan = self._eager.optimizations, self._plan
        plans = list(dict.fromkeys([plan, MemoryPlan(1, plan.micro_batch), MemoryPlan(1, 1)]))

        def backward(whole: Batch) -> Tensor:
            weight = whole.pop("weight")
            return self._in_parts(self._eager, whole, weight)

        self._eager.optimizations = []
        try:
            while True:
                self._use(plans.pop(0))
                try:
                    return PassResult.of(backward, batch, self.gradients)
                except Exception as error:
                    if not (plans and is_out_of_memory(error)):
                        raise
                free_memory()
        finally:
            self._eager.optimizations = optimizations
            self._use(plan)

    def _compile(self, resnets: bool) -> Iterator[MemoryPlan] | None:
        """Compiled blocks keep fewer activations. If it plans anew for that, it returns the further plans."""
        self._compiled_for, shapes = self._plan, self._shapes
        if not (compiler := self._options.compiler):
            return None
        self._note("Compiling the model's blocks. The first time, that can take minutes.")
        if resnets:
            self._compiled = self._add(
                "compiled blocks and resnets", lambda: compiler(len(shapes), True), shapes
            )
        self._compiled = self._compiled or self._add(
            "compiled blocks", lambda: compiler(len(shapes), False), shapes
        )
        if not self._compiled or not self._options.has_budget or self._plan == (0, self._fullest):
            return None
        before, plans = self._plan, self._plans()
        if attempt(lambda: next(plans)):
            self._use(before)
            return None
        self._check_compiled_again()
        return plans

    def _check_compiled_again(self) -> None:
        """Another memory plan has other shapes, and so other kernels."""
        if (compiled := self._compiled) and self._compiled_for != self._plan:
            self._compiled_for = self._plan
            self._eager.optimizations.remove(compiled)
            self._compiled = self._add(compiled.name, lambda: compiled, self._shapes)
        if not self._compiled and self._plan.cost < self._uncompiled_plan.cost:
            self._use(self._uncompiled_plan)

    def _time(self, graphs: GraphExecutor, seconds: list[float]) -> None:
        """Add the time of all passes, if compiling is still to be decided on."""
        if self._options.compiler and not self._compiled_for:
            # Only a replay shows the GPU's own speed: an eager pass waits for the host.
            graphs.capture(largest := self._shapes[:1])
            parts = self._parts(largest_first(self._batches)[0])
            seconds.append(graphs.seconds(largest[0]) * len(parts) * self._passes)

    def _capture(self, graphs: GraphExecutor) -> Failure | None:
        def capture() -> None:
            graphs.capture(self._micro_batches)
            self._options.measure(split(self._shapes[0], 1)[0])

        if failure := attempt(capture):
            graphs.release()
            if self._compiled and not failure.lacks_memory:  # graphs gain far more than compiling does
                self._eager.optimizations.remove(self._compiled)
                self._without(self._compiled.name, failure)
                self._compiled = None
                self._check_compiled_again()
                return self._capture(graphs)
        return failure
