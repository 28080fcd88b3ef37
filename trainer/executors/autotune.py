"""The autotuner: a phase's fastest configuration that fits in memory and gives the eager gradients."""

from __future__ import annotations

import contextlib
import functools
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..device import Stopwatch, fits_in_memory, free_memory, is_out_of_memory
from ..families.base import Batch, split
from .compile import compile_seconds, resnets_repay
from .eager import EagerExecutor, Optimization
from .graph import ForwardGraphs, GraphCapturer, GraphExecutor, largest_first
from .memory_plan import MemoryPlan, first_fitting, hungriest, memory_plans, slack
from .rounding import CEILING, nudged
from .verify import (
    Comparison,
    FailedOptimization,
    OptimizationCheck,
    PassResult,
    attempt,
    corner,
    passed,
    perturbed,
    weighted,
)

_TUNING_SHARE = 0.1  # of the time that the run's passes are expected to take
_LEAST_GAIN = 0.05
_PASSES_FOR_A_GRAPH = 6  # two warm-ups, two replays, and a capture, which takes as long as two
_NO_ROOM = FailedOptimization("memory ran out", lacks_memory=True)


@dataclass(frozen=True)
class Options:
    """What may be tried. Each optimization is None if it is not wanted."""

    capturer: Callable[[], GraphCapturer] | None
    fusion: Callable[[], Optimization] | None
    compiler: Callable[[int, bool], Optimization] | None
    """It is called with the number of shapes, and whether to compile the resnets too."""
    always_capture: bool
    always_compile: bool
    """Whether the recipe asks for it. If not, it has to be timed as a gain."""
    has_resnets: bool
    checkpointing: bool | None
    """None leaves it to be chosen."""
    set_checkpointing: Callable[[float], None]
    rounding_step: float
    widened: Callable[[], contextlib.AbstractContextManager[None]] | None
    """For a model with integer products: a context in which they are of floats."""
    max_graphs: int
    has_budget: bool
    reserved: int
    """Bytes that will be needed beside the passes, and are not taken yet."""
    measure: Callable[[Batch], object]
    """What the learning check does between steps, for which there must be room beside the graphs."""
    rehearse: Callable[[Batch], None]
    """Raises if there is no room for what comes after the steps."""
    has_previews: bool
    announce: Callable[[str], None]
    """It is called before each piece of work with what that is for, and raises to stop the tuning."""
    note: Callable[[str], None]
    alert: Callable[[str], None]


def _gains(seconds: float, before: float) -> bool:
    return seconds <= (1 - _LEAST_GAIN) * before


class Autotuner:
    """The fastest verified configuration that fits in VRAM, for a run of so many `passes`.

    `batches` has one batch of each shape that is known to come, the most frequent first.
    """

    def __init__(self, eager: EagerExecutor, options: Options, batches: Sequence[Batch], passes: int) -> None:
        self._eager, self._options, self._batches, self._passes = eager, options, batches, passes
        self.gradients = eager.gradients
        self._fullest = max((len(batch["latents"]) for batch in batches), default=1)
        self._plans = memory_plans(self._fullest, options.checkpointing)[: None if options.has_budget else 1]
        self._hungriest = hungriest(batches)
        self._graphs: GraphExecutor | None = None
        self._compiled: Optimization | None = None
        self._checks: dict[str, OptimizationCheck] = {}
        self._use(self._plans[0])
        self._uncompiled_plan = self._plan
        if batches:  # a rank's share of every batch can be empty
            self._stopwatch = Stopwatch(eager.device)
            self._hold(options.reserved)
            self._choose()
            self._hold(0)

    def _hold(self, size: int) -> None:
        """Take the place of what will be needed beside the passes."""
        vars(self).pop("_ballast", None)
        self._ballast = torch.empty(
            size * self._options.has_budget, dtype=torch.uint8, device=self._eager.device
        )

    @property
    def forward_graphs(self) -> ForwardGraphs | None:
        return self._graphs.forward_graphs if self._graphs and self._graphs.is_on else None

    def release_graphs(self) -> None:
        """Give their memory back. The next pass captures them all again."""
        if self._graphs:
            self._graphs.release()

    def make_room(self) -> bool:
        """After a step has run out of memory, give up some speed. Returns whether there was any to give."""
        if self._graphs and self._graphs.is_on:
            self._graphs.give_up(_NO_ROOM)
        elif self._use_leaner():
            self._options.note(f"Memory ran out, so the steps go on with {', '.join(self.optimizations)}.")
        else:
            return False
        return True

    def backward(self, batch: Batch, weight: Tensor) -> Tensor:
        """The sum of the samples' losses, on the device. `weight` scales its gradient."""
        return self._in_parts(self._graphs or self._eager, {**batch, "weight": weight})

    def _in_parts(self, executor: EagerExecutor | GraphExecutor, batch: Batch) -> Tensor:
        rows = {name: tensor for name, tensor in batch.items() if name != "weight"}
        first, *others = (executor.backward({**batch, **part}) for part in self._parts(rows))
        return sum(others, first)

    @property
    def optimizations(self) -> list[str]:
        """The names of all that differs from eager passes over whole batches."""
        names = [GraphExecutor.name] if self._graphs and self._graphs.is_on else []
        names += [optimization.name for optimization in self._eager.optimizations]
        if share := self._plan.checkpointing:
            names.append("gradient checkpointing" + (f" in {share:.0%} of the blocks" if share < 1 else ""))
        if self._plan.micro_batch < self._fullest:
            names.append(f"micro-batches of {self._plan.micro_batch}")
        return names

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
    def _largest(self) -> Batch:
        return self._parts(self._hungriest[0])[0]

    def _use(self, plan: MemoryPlan) -> None:
        self._plan = plan
        self._options.set_checkpointing(plan.checkpointing)

    def _use_leaner(self) -> bool:
        if leaner := self._plans[self._plans.index(self._plan) + 1 :]:
            self._use(leaner[0])
        return bool(leaner)

    def _without(self, name: str, failure: FailedOptimization) -> None:
        free_memory()
        self._checks[name] = OptimizationCheck(name, False, failure.reason)
        self._options.note(failure.note(name))

    def _choose(self) -> None:
        options = self._options
        self._fit_and_fuse()
        if options.widened:
            self._check_integer_products(options.widened)
        if options.has_budget:
            self._fit_samples()
        self._uncompiled_plan = self._plan
        if options.compiler and options.always_compile:
            self._compile(options.has_resnets)
        graphs = options.capturer and GraphExecutor(
            self._eager, options.capturer, options.note, options.rounding_step, options.max_graphs
        )
        may_compile = options.compiler and not options.always_compile
        eager_seconds = math.inf
        if (may_compile or (graphs and not options.always_capture)) and self._may_repay_timing:
            eager_seconds = self._eager_seconds()
        if graphs and not options.always_capture:
            spare = self._spare_seconds(eager_seconds)
            graphs.limit = min(graphs.limit, int(spare / (_PASSES_FOR_A_GRAPH * eager_seconds)) - 1)
            graphs = graphs if graphs.limit > 0 else None
        seconds = eager_seconds
        if graphs and math.isfinite(eager_seconds):
            seconds = self._replay_seconds(graphs, eager_seconds)
            if not (options.always_capture or _gains(seconds, eager_seconds)):
                graphs, seconds = None, eager_seconds
        if may_compile:
            self._compile_if_it_gains(graphs, seconds)
        if graphs:
            self._capture(graphs, eager_seconds)

    # The memory plan, and the self-checks. These come however short the run is.

    def _fit_and_fuse(self) -> None:
        """The plans are tried on the pass that will run, as the fused one needs less memory."""

        def fuse(make: Callable[[], Optimization]) -> None:
            self._eager.optimizations = [make()]
            self._fit()
            self._verify("fused layers", [corner(self._largest)])

        if not self._options.fusion:
            self._fit()
        elif failure := attempt(functools.partial(fuse, self._options.fusion)):
            self._eager.optimizations = []
            free_memory()
            self._fit()  # first: if nothing fits, training does not go on
            self._without("fused layers", failure)

    def _fit_samples(self) -> None:
        """The fused copy of the adapter can be what they have no room beside."""
        options = self._options
        options.announce("memory for samples")
        self._hold(options.reserved * options.has_previews)  # evaluation comes once the optimizer is gone
        rehearse, failure = functools.partial(options.rehearse, self._largest), None
        if not self._eager.optimizations or (failure := attempt(rehearse)):
            self._eager.optimizations = []
            free_memory()
            rehearse()
        self._hold(options.reserved)
        if failure:
            self._fit()
            self._without("fused layers", failure)

    def _fit(self) -> None:
        """Use the quickest plan in which every batch runs."""

        def fits(batch: Batch, plan: MemoryPlan) -> bool:
            def run() -> None:
                held = slack(self._eager.device) if plan != self._plans[-1] else None
                self._eager.backward(weighted(self._parts(batch)[0]))
                del held

            self._options.announce("the memory plan")
            self._use(plan)
            return fits_in_memory(run)

        plan = self._plans[0]
        if self._options.has_budget:
            for batch in self._hungriest:
                plan = first_fitting(self._plans[self._plans.index(plan) :], functools.partial(fits, batch))
        self._use(plan)

    def _result(self, name: str, batch: Batch) -> PassResult:
        self._options.announce(name)
        return PassResult.of(functools.partial(self._in_parts, self._eager), batch, self.gradients)

    def _verify(self, name: str, batches: Sequence[Batch]) -> None:
        """Raise unless the optimizations in use are as near to the eager pass as its own rounding allows."""
        eager, step = self._eager, self._options.rounding_step
        comparisons: list[Comparison] = []
        with perturbed(eager):
            for batch in batches:
                expected = self._reference(name, batch)
                error = self._result(name, batch).distance(expected)
                # The noise costs a pass, so a batch has its own measured only if it needs it.
                noise = comparisons[0].noise if comparisons else 0.0
                if not Comparison.of(error, noise, step, batch).ok:
                    with nudged(batch, eager.parameters, step) as moved:
                        noise = self._reference(name, moved).distance(expected)
                comparisons.append(Comparison.of(error, noise, step, batch).confirmed())
        self._checks[name] = passed(name, comparisons)

    def _reference(self, name: str, batch: Batch) -> PassResult:
        """Run the pass without optimizations. They need less memory, so it gets the leanest plan there is."""
        optimizations, plan = self._eager.optimizations, self._plan
        self._eager.optimizations = []
        try:
            if plan == self._plans[0]:  # there may be plenty, and recomputing is slower
                try:
                    return self._result(name, batch)
                except Exception as error:
                    if not is_out_of_memory(error):
                        raise
                free_memory()
            self._use(MemoryPlan(1, 1))
            return self._result(name, batch)
        finally:
            self._eager.optimizations = optimizations
            self._use(plan)

    def _check_integer_products(self, widened: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
        """The other checks compare int8 with int8, and would agree on whatever it loses."""
        name = "integer products"
        with perturbed(self._eager):
            with widened():
                expected = self._result(name, self._largest)
            error = self._result(name, self._largest).distance(expected)
        detail = f"the loss and gradients came out {error:.1%} different from widened products'"
        self._checks[name] = OptimizationCheck(
            name, error <= CEILING, f"{detail}; the limit is {CEILING:.0%}"
        )
        if error > CEILING:
            self._options.alert(f'int8 does not suit this model: {detail}. Set train.quantize = "float8".')

    # Graphs and compiling, which have to repay their time.

    @property
    def _may_repay_timing(self) -> bool:
        return _TUNING_SHARE * self._passes > 2 * _PASSES_FOR_A_GRAPH  # a trial, and one graph to keep

    def _spare_seconds(self, pass_seconds: float) -> float:
        """How much longer tuning may take, given the largest batch's time. None, if that is unknown."""
        if math.isinf(pass_seconds):
            return 0
        sizes = [batch["latents"].numel() for batch in self._batches]
        usual = min(1, statistics.fmean(sizes) / self._hungriest[0]["latents"].numel()) * pass_seconds
        return _TUNING_SHARE * usual * self._passes - self._stopwatch.seconds()

    def _timed(self, work: Callable[[], object]) -> float:
        """The seconds of a whole batch, if `work` is one of its parts."""
        self._options.announce("timing")
        stopwatch = Stopwatch(self._eager.device)
        work()
        return stopwatch.seconds() * len(self._parts(self._hungriest[0]))

    def _eager_seconds(self) -> float:
        """Of a second pass, since the first may have to allocate its memory, or to compile."""
        self._options.announce("timing")
        self._eager.backward(weighted(self._largest))
        return self._timed(functools.partial(self._eager.backward, weighted(self._largest)))

    def _replay_seconds(self, graphs: GraphExecutor, to_beat: float) -> float:
        """Time a graph under the first plan with room for one. Infinite, with a note, if there is none."""
        plan, seconds = self._plan, [math.inf]

        def trial() -> None:
            self._options.announce(graphs.name)
            seconds.append(self._timed(graphs.trial(self._largest)))

        while (failure := attempt(trial)) and failure.lacks_memory and self._spare_seconds(to_beat) > 0:
            graphs.close()
            if not self._use_leaner():
                break
        graphs.close()
        if failure:
            self._without(graphs.name, failure)
        if not (self._options.always_capture or _gains(seconds[-1], to_beat)):
            self._use(plan)
        return seconds[-1]

    def _compile_if_it_gains(self, graphs: GraphExecutor | None, seconds: float) -> None:
        shapes = len(largest_first(self._micro_batches))
        for_checks = (2 + (_PASSES_FOR_A_GRAPH if graphs else 0)) * (shapes + 1) * seconds
        spare = self._spare_seconds(seconds) - for_checks

        def gains() -> bool:
            self._options.announce("compiling")
            if graphs:
                with contextlib.closing(graphs):
                    return _gains(self._timed(graphs.trial(self._largest)), seconds)
            return _gains(self._eager_seconds(), seconds)

        if spare > compile_seconds(shapes):
            has_time = spare > compile_seconds(shapes, resnets=True)
            repays = self._options.has_resnets and resnets_repay(seconds * self._passes, shapes)
            self._compile(has_time and repays, gains)

    def _compile(self, resnets: bool, gains: Callable[[], bool] = lambda: True) -> None:
        compiler, shapes = self._options.compiler, largest_first(self._micro_batches)
        kept = self._eager.optimizations

        def add(name: str, with_resnets: bool) -> None:
            assert compiler
            self._eager.optimizations = [*kept, compiled := compiler(len(shapes), with_resnets)]
            if gains():
                self._verify(name, shapes)
                self._compiled = compiled

        self._options.note("Compiling the model's blocks. The first time, that can take minutes.")
        for with_resnets in [True, False] if resnets else [False]:
            name = "compiled blocks and resnets" if with_resnets else "compiled blocks"
            if not (failure := attempt(functools.partial(add, name, with_resnets))):
                break
            self._without(name, failure)
        if not self._compiled:
            self._eager.optimizations = kept
        elif (plan := self._plan) != self._plans[0] and self._options.always_compile:
            if attempt(self._fit):  # compiled blocks keep fewer activations
                self._use(plan)
            self._check_compiled_again(plan)

    def _check_compiled_again(self, checked: MemoryPlan) -> None:
        """Micro-batches of another size have other kernels."""
        if (compiled := self._compiled) and checked.micro_batch != self._plan.micro_batch:
            shapes = largest_first(self._micro_batches)
            if failure := attempt(functools.partial(self._verify, compiled.name, shapes)):
                self._drop_compiled(failure)

    def _drop_compiled(self, failure: FailedOptimization) -> None:
        assert self._compiled
        self._eager.optimizations.remove(self._compiled)
        self._without(self._compiled.name, failure)
        self._compiled = None
        self._use(max(self._plan, self._uncompiled_plan, key=self._plans.index))

    def _capture(self, graphs: GraphExecutor, eager_seconds: float) -> None:
        """Graphs that lack room get a leaner plan, for as long as they then beat eager passes."""
        options, first = self._options, self._plan

        def capture() -> None:
            graphs.capture(self._micro_batches, functools.partial(options.announce, graphs.name))
            options.measure(split(self._largest, 1)[0])

        def is_worth_another_try() -> bool:
            cost = _PASSES_FOR_A_GRAPH * eager_seconds * (1 + min(graphs.limit, len(self._batches)))
            has_time = self._spare_seconds(eager_seconds) > cost
            return has_time and _gains(self._replay_seconds(graphs, eager_seconds), eager_seconds)

        while failure := attempt(capture):
            graphs.close()
            plan = self._plan
            if self._compiled and not failure.lacks_memory:  # graphs gain far more than compiling does
                self._drop_compiled(failure)
            elif (
                failure.lacks_memory
                and self._use_leaner()
                and (options.always_capture or is_worth_another_try())
            ):
                self._check_compiled_again(plan)
            else:
                self._use(first if self._compiled else self._uncompiled_plan)
                self._without(graphs.name, failure)
                return
        self._graphs = graphs
