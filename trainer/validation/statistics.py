"""Paired differences, their standard errors, and what they say about a run. Needs no torch."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from ...configs.errors import counted
from ...configs.recipe import Recipe
from ...data.dataset import BucketedDataset, Example

_CONFIDENCE = 0.99  # one-sided
RESOLUTION = 1e-6  # a relative change of the loss below this is float32's rounding
_LARGE_EFFECT = 0.8  # Cohen's convention, in standard deviations
SETTLED_STEPS = 100  # before this, one unlucky batch can outweigh all that was learnt

Losses = Mapping[str, Sequence[float]]
"""For each measured item its `loss`, and those of `GUIDED`."""
GUIDED = {"control": ("right", "wrong"), "references": ("paired", "swapped")}
"""The names of an item's losses with its own images of that kind, and with another item's."""


@dataclass(frozen=True)
class Difference:
    mean: float
    spread: float
    count: int

    @classmethod
    def of(cls, differences: Sequence[float]) -> Difference:
        spread = statistics.stdev(differences) if len(differences) > 1 else 0.0
        return cls(statistics.fmean(differences), spread, len(differences))

    @classmethod
    def of_ratios(cls, above: Sequence[float], below: Sequence[float]) -> Difference:
        """In logarithms, so that an image with a high loss counts no more than one with a low loss."""
        return cls.of([math.log((a + 1e-30) / (b + 1e-30)) for a, b in zip(above, below, strict=True)])

    @property
    def error(self) -> float:
        return self.spread / math.sqrt(self.count)

    @property
    def margin(self) -> float:
        from scipy.special import (
            stdtrit,  # the quantiles of Student's t; scipy.stats takes a second to import
        )

        return float(stdtrit(self.count - 1, _CONFIDENCE)) * self.error if self.count > 1 else math.inf

    @property
    def low(self) -> float:
        return self.mean - self.margin

    @property
    def high(self) -> float:
        return self.mean + self.margin

    @property
    def is_nothing(self) -> bool:
        return abs(self.mean) + self.error < RESOLUTION

    def percent(self, sign: int = 1) -> str:
        return f"{100 * math.expm1(sign * self.mean):+.3g}% ± {100 * self.error:.2g}"


@dataclass(frozen=True)
class Verdict:
    state: Literal["learned", "inconclusive", "none"]
    finding: str
    causes: str = ""

    @property
    def message(self) -> str:
        return f"{self.finding} {self.causes}".strip()


NOT_MOVING = (
    "The weights are not moving enough to change the model's output. "
    "The usual cause is a train.learning_rate that is far too low."
)
_CONTROL_CAUSES = (
    "Check with `safelight inspect --previews` that each control belongs to its image; "
    "otherwise train longer, or raise train.learning_rate."
)
EDIT_NOT_LEARNED = "The edit was not learned."
PAIR_CAUSES = "Check with `safelight inspect --out pairs.html` that each reference belongs to its image."
_FEWEST_PAIRS, _NEARLY_ALL = 4, 0.9
_LOSS_CAUSES = (
    "The usual causes are a train.learning_rate that is too high or too low, "
    "too few steps, or wrong captions."
)
_OVERFITTED = "It may have overfitted: use fewer steps or a lower train.learning_rate."


def verdict(base: Losses, tuned: Losses, steps: int, held_out: bool) -> Verdict:
    """Only signs and standard errors decide, since real models move the loss far less than toy ones."""
    gain = Difference.of_ratios(base["loss"], tuned["loss"])
    where = counted(gain.count, "held-out image" if held_out else "training image")
    side = "below" if gain.mean > 0 else "above"
    told = f"The loss on {where} is {gain.percent(-1)[1:]} {side} the base model's."
    if gain.is_nothing:
        return Verdict("none", "No learning.", NOT_MOVING)
    if "wrong" in tuned:
        control = Difference.of_ratios(tuned["wrong"], tuned["right"])
        told = f"A wrong control changes the loss on {where} by {control.percent()}."
        # A model that follows its controls does better with the right one on nearly every image.
        if steps >= SETTLED_STEPS and control.high < _LARGE_EFFECT * control.spread + RESOLUTION:
            return Verdict("none", f"No control gain. {told}", _CONTROL_CAUSES)
        if control.low > RESOLUTION:
            return Verdict("learned", f"It follows its controls. {told}")
        return Verdict("inconclusive", f"No clear control gain. {told}", _CONTROL_CAUSES)
    if "swapped" in tuned and steps >= SETTLED_STEPS:
        # The base model follows references already, so this alone shows no learning. Wrong pairs undo it.
        pairs = [pair for pair in zip(tuned["swapped"], tuned["paired"], strict=True) if pair[0] != pair[1]]
        if len(pairs) >= _FEWEST_PAIRS:
            swap = Difference.of_ratios(*zip(*pairs, strict=True))
            wins = statistics.fmean(swapped > paired for swapped, paired in pairs)
            if swap.mean < 2 * swap.error + RESOLUTION and wins < _NEARLY_ALL:
                told = f"It ignores its references: another pair's changes the loss by {swap.percent()}."
                return Verdict("none", f"{EDIT_NOT_LEARNED} {told}", PAIR_CAUSES)
    if gain.low > 0:
        return Verdict("learned", f"It learned. {told}")
    if gain.high < 0 and steps >= SETTLED_STEPS:
        return Verdict("none", f"No gain. {told}", _OVERFITTED if held_out else _LOSS_CAUSES)
    return Verdict("inconclusive", f"No clear gain. {told}", _LOSS_CAUSES)


def recommended(losses: Sequence[Sequence[float]], held_out: bool) -> tuple[int, str]:
    """Which of the checkpoints, given in order, to keep, and the rule that says so."""
    if not held_out:
        return len(losses) - 1, "the last one, since no image is held out that could show overfitting"
    best = min(losses, key=lambda values: Difference.of_ratios(values, losses[0]).mean)
    excess = [Difference.of_ratios(values, best) for values in losses]
    index = max(index for index, difference in enumerate(excess) if difference.mean <= difference.error)
    return index, "the latest one whose held-out loss is within one standard error of the lowest"


def score_name(name: str, held_out: bool) -> str:
    """How a score is shown. Its key is `validation_loss` on training images too."""
    return "training_image_loss" if name == "validation_loss" and not held_out else name


def measured_examples(dataset: BucketedDataset, recipe: Recipe) -> tuple[list[Example], bool]:
    """The examples that the loss is measured on, and whether they are held out."""
    if len(dataset.validation_rows):
        return dataset.take(dataset.validation_rows.tolist()), True
    count = recipe.check.items or (48 if recipe.method.needs_control else 16)
    return dataset.take(dataset.training_rows[:count].tolist()), False
