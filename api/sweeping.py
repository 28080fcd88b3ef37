"""Running every combination of some settings on one store, and ranking them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..configs import UserError
from ..configs.errors import is_stop
from ..configs.shell import Invocation
from ..flows.sweeps import Variant, variants_of
from ..store.events import Event, Listener
from ..store.failures import message_of
from ..store.promotions import history_name
from ..store.results import Store
from ..store.sweeps import note_sweep
from ..tasks.engine.outcomes import Outcome
from ..tasks.evaluation.scores import SCORES
from ..trainer.validation.statistics import score_name
from .opening import opened, quiet_prefect
from .running import run_here

_LOWER_IS_BETTER = ("validation_loss", "copying", "class_drift")


@dataclass(frozen=True)
class SweepRun:
    settings: list[str]
    """What sets it apart."""
    status: str
    error: str | None
    states: dict[str, str]
    folder: str
    checkpoint: int | None
    quality: str | None
    held_out: bool | None
    scores: dict[str, float]
    exports: dict[str, str]


class Sweep:
    """The constructor checks every variant."""

    def __init__(self, location: str, overrides: Sequence[str], score: str) -> None:
        if score not in SCORES:
            raise UserError(f"--rank-by: there is no score {score!r}. Choose from {', '.join(SCORES)}.")
        self._location = location
        self._score, self._variants = score, variants_of(location, overrides)
        self.settings = [variant.settings for variant in self._variants]
        self.runs: list[SweepRun] = []
        """Those that have ended, the best first."""

    @property
    def score_title(self) -> str:
        return score_name(self._score, any(run.held_out for run in self.runs))

    @contextlib.contextmanager
    def on_one_server(self) -> Iterator[None]:
        with quiet_prefect():
            yield

    def run(self, index: int, listener: Listener) -> SweepRun:
        """A failure is part of the answer, but a stop is raised, as it ends the whole sweep."""
        variant, is_noted = self._variants[index], False

        def hear(event: Event) -> None:
            nonlocal is_noted
            if not is_noted:  # by now the run has made the store
                is_noted = True
                self._note(variant)
            listener(event)

        recipe = variant.recipe
        with contextlib.suppress(UserError), opened(recipe):  # the run then says what is wrong
            recipe = variant.in_store(Store(recipe.store))
        own = {"name": recipe.name, "history": recipe.history, "compare_with": recipe.compare_with}
        own |= {"export.to": recipe.export.to, "export.side_copy_of": recipe.export.to}
        overrides = [*variant.overrides, *Invocation.of("", {n: v for n, v in own.items() if v}).overrides]
        attempt = run_here(recipe, listener=hear, invocation=Invocation.of(self._location, overrides))
        if attempt.error and is_stop(attempt.error):
            raise attempt.error
        outcome = attempt.outcome or Outcome()
        evaluation = outcome.evaluation
        run = SweepRun(
            settings=variant.settings,
            status=outcome.status,
            error=message_of(attempt.error) if attempt.error else None,
            states={stage.name: stage.state for stage in outcome.stages},
            folder=recipe.export.to,
            checkpoint=evaluation.checkpoint if evaluation else None,
            quality=evaluation.quality if evaluation else None,
            held_out=evaluation.held_out if evaluation else None,
            scores=evaluation.scores[f"step-{evaluation.checkpoint}"] if evaluation else {},
            exports=outcome.exports,
        )
        self.runs = sorted([*self.runs, run], key=self._rank)
        return run

    def _note(self, variant: Variant) -> None:
        with contextlib.suppress(Exception):  # a record that is lost only makes `gc` keep more
            store = Store(variant.recipe.store)
            note_sweep(
                store, variant.origin, [history_name(store, v.in_store(store)) for v in self._variants]
            )

    def _rank(self, run: SweepRun) -> tuple[bool, bool, float]:
        sign = 1 if self._score in _LOWER_IS_BETTER else -1
        return run.status != "done", self._score not in run.scores, sign * run.scores.get(self._score, 0)
