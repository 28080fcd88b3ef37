"""The phases of a run: which weights train at each step, and at what share of their learning rate."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ..configs.errors import UserError
from ..configs.recipe import Recipe, Train

DENOISER, TEXT, EMBEDDINGS = "denoiser", "text", "embeddings"


@dataclass(frozen=True)
class Phase:
    """A stretch of steps with one set of trained weights and one run of the schedule."""

    start: int
    length: int
    param_groups: frozenset[str]
    regularised: bool
    """Whether dropout and vector shuffle are on."""

    @property
    def end(self) -> int:
        return self.start + self.length


def rate_factor(settings: Train, step: int, length: int) -> float:
    """The learning rate's multiplier for the `step`-th update of a phase, counted from 0."""
    if step < settings.warmup:
        return (step + 1) / settings.warmup
    start = max(settings.warmup, settings.hold * length)
    if settings.schedule == "constant" or step < start:
        return 1.0
    done = (step - start) / (length - start)
    return 1 - done if settings.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2


def embedding_steps(recipe: Recipe, steps: int) -> int:
    """The opening steps in which embeddings train alone, for a method that has other weights too."""
    if not (recipe.method.tokens and len(recipe.method.parts) > 1):
        return 0
    alone = recipe.method.embedding_steps or max(1, steps // 2)
    if alone >= steps:
        raise UserError(
            f"method.embedding_steps leaves none of the {steps} steps for the LoRA. Raise train.steps."
        )
    return alone


def phases(recipe: Recipe, steps: int) -> list[Phase]:
    """`steps` is the length of one cycle."""
    method, alone = recipe.method, embedding_steps(recipe, steps)
    text_cycles = recipe.train.train_text_encoder_cycles
    found = [Phase(0, alone, frozenset([EMBEDDINGS]), regularised=True)] if alone else []
    for cycle in range(recipe.train.cycles):
        early = text_cycles is None or cycle < text_cycles
        trains = {
            DENOISER: method.parts != ("embeddings",),
            TEXT: early and method.text_encoders,
            EMBEDDINGS: early and bool(method.tokens) and (not alone or method.continue_embeddings),
        }
        start = max(alone, cycle * steps)
        found.append(Phase(start, (cycle + 1) * steps - start, frozenset(filter(trains.get, trains)), early))
    return found
