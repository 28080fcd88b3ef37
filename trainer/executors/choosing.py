"""Finding the quickest way to run a phase's passes that fits in memory and gives the plain gradients."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..families.base import Batch, split
from ..runtime import free_memory, is_out_of_memory
from .checking import Failure, OptimizationCheck, Outcome, attempt, perturbed
from .compiling import repays
from .eager import EagerExecutor, Shortcut
from .graph import GraphExecutor, Recorder, largest_first


class Fit(NamedTuple):
    """What trades time for memory."""

    checkpointing: bool
    micro_batch: int


@dataclass(frozen=True)
class Options:
    """What may be tried. Each way of being quicker is None if it is not wanted."""

    recorder: Callable[[], Recorder] | None
    fusion: Callable[[], Shortcut] | None
    compiler: Callable[[int], Shortcut] | None
    """Is given the number of shapes."""
    always_compile: bool
    checkpointing: bool | None
    """None leaves it to be chosen."""
    set_checkpointing: Callable[[bool], None]
    tolerance: float
    """How far a shortcut may round otherwise than the plain pass."""
    has_budget: bool
    reserved: int
    """Bytes that will be needed beside the passes, and are not taken yet."""
    measure: Callable[[Batch], object]
    """What the learning check does between steps, for which there must be room too."""


class Choice:
    """The way that was found. `batches` has each shape that is known to come, and `passes` come in all."""

    def __init__(
        self,
        eager: EagerExecutor,
        options: Options,
        batches: Sequence[Batch],
        passes: int,
        note: Callable[[str], None],
    ) -> None:
        self._eager, self._options, self._note = eager, options, note
        self._batches, self._passes = largest_first(batches), passes
        self._fullest = max((len(batch["latents"]) for batch in batches), default=0)
        self._graphs: GraphExecutor | None = None
        self._compiled: Shortcut | None = None
        self._compiled_for: Fit | None = None  # None until compiling has been tried
        self._checks: dict[str, OptimizationCheck] = {}
        self.gradients = eager.gradients
        self._use(Fit(bool(options.checkpointing), self._fullest))
        if batches:  # a rank's share of every batch can be empty
            reserved = options.reserved if options.has_budget else 0
            ballast = torch.empty(reserved, dtype=torch.uint8, device=eager.device)
            self._choose()
            del ballast

    def backward(self, batch: Batch, weight: Tensor) -> Tensor:
        """The sum of the samples' losses, on the device. `weight` scales its gradient."""
        executor = self._graphs or self._eager
        first, *others = (executor.backward({**part, "weight": weight}) for part in self._parts(batch))
        return sum(others, first)

    @property
    def ways(self) -> list[str]:
        """In words, all that differs from plain passes over whole batches."""
        return [
            *[GraphExecutor.name] * bool(self._graphs and self._graphs.is_on),
            *(shortcut.name for shortcut in self._eager.shortcuts),
            *["gradient checkpointing"] * self._fit.checkpointing,
            *[f"micro-batches of {self._fit.micro_batch}"] * (self._fit.micro_batch < self._fullest),
        ]

    @property
    def checks(self) -> list[OptimizationCheck]:
        """The final result for each fast path that was tried."""
        return [*self._checks.values(), *([self._graphs.check] if self._graphs else [])]

    def _parts(self, batch: Batch) -> list[Batch]:
        return split(batch, self._fit.micro_batch) if self._fit.micro_batch < self._fullest else [batch]

    @property
    def _shapes(self) -> list[Batch]:
        return largest_first([part for batch in self._batches for part in self._parts(batch)])

    def _use(self, fit: Fit) -> None:
        self._fit = fit
        self._options.set_checkpointing(fit.checkpointing)

    def _without(self, name: str, failure: Failure) -> None:
        free_memory()
        self._checks[name] = OptimizationCheck(name, False, failure.reason)
        self._note(failure.note(name))

    def _choose(self) -> None:
        fits = self._fits()
        first = next(fits)
        if make := self._options.fusion:
            self._add("fused layers", make, self._shapes[:1])
        if self._options.always_compile:
            self._compile()
        if recorder := self._options.recorder:
            graphs = GraphExecutor(self._eager, recorder, self._note)
            for _ in itertools.chain([first], fits):
                self._check_compiled_again()
                if not (failure := self._capture(graphs)):
                    self._graphs = graphs
                    return
                if not failure.lacks_memory:
                    break
            assert failure
            self._use(first)
            self._check_compiled_again()
            self._without(graphs.name, failure)

    def _fits(self) -> Iterator[Fit]:
        """Those in which the largest batch runs, the quickest first. Each is in use as it is yielded."""
        if not self._options.has_budget:
            yield self._fit
            return
        # Parts of about equal size. A smaller batch costs less time than computing every block twice.
        sizes = {math.ceil(self._fullest / 2**n) for n in range(self._fullest.bit_length() + 1)}
        wish = self._options.checkpointing
        choices = [False, True] if wish is None else [wish]
        found = False
        for fit in (Fit(on, size) for on in choices for size in sorted(sizes, reverse=True)):
            self._use(fit)
            try:
                Outcome.of(self._eager.backward, self._shapes[0], self.gradients)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
            else:
                found = True
                yield fit
            free_memory()
        if not found:
            raise torch.OutOfMemoryError("out of memory with one image at a time")

    def _add(self, name: str, make: Callable[[], Shortcut], batches: Sequence[Batch]) -> Shortcut | None:
        """Keep a shortcut if it gives what the plain pass gives, for each of the batches."""
        eager, kept = self._eager, self._eager.shortcuts

        def check() -> None:
            eager.shortcuts = []
            expected = [Outcome.of(eager.backward, batch, self.gradients) for batch in batches]
            free_memory()  # or its lasting buffers would pin the memory that those passes left
            eager.shortcuts = [*kept, make()]
            for batch, outcome in zip(batches, expected, strict=True):
                found = Outcome.of(eager.backward, batch, self.gradients)
                error = found.confirm(outcome, batch, self._options.tolerance)
                detail = f"{error:.2%} different, with a limit of {self._options.tolerance:.0%}"
                self._checks[name] = OptimizationCheck(name, True, detail)

        with perturbed(eager):
            failure = attempt(check)
        if failure:
            eager.shortcuts = kept
            self._without(name, failure)
            return None
        return eager.shortcuts[-1]

    def _compile(self) -> None:
        self._compiled_for = self._fit
        shapes = self._shapes
        if compiler := self._options.compiler:
            self._note("Compiling the model's blocks. The first time, that can take minutes.")
            self._compiled = self._add("compiled blocks", lambda: compiler(len(shapes)), shapes)

    def _check_compiled_again(self) -> None:
        """Another fit has other shapes, and so other kernels."""
        if (compiled := self._compiled) and self._compiled_for != self._fit:
            self._compiled_for = self._fit
            self._eager.shortcuts.remove(compiled)
            self._compiled = self._add(compiled.name, lambda: compiled, self._shapes)

    def _capture(self, graphs: GraphExecutor) -> Failure | None:
        def capture() -> None:
            shapes = self._shapes
            if self._options.compiler and not self._compiled_for:
                # Only a replay shows the card's own speed: an eager pass waits for the host.
                graphs.capture(shapes[:1])
                seconds = graphs.seconds(shapes[0]) * len(self._parts(self._batches[0])) * self._passes
                graphs.release()
                if repays(seconds, len(shapes)):
                    self._compile()
            graphs.capture(shapes)
            self._options.measure(split(shapes[0], 1)[0])

        if failure := attempt(capture):
            graphs.release()
            if self._compiled and not failure.lacks_memory:  # graphs gain far more than compiling does
                self._eager.shortcuts.remove(self._compiled)
                self._without(self._compiled.name, failure)
                self._compiled = None
                return self._capture(graphs)
        return failure
