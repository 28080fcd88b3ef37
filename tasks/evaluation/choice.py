"""Which checkpoint is the best, and how good a checkpoint is. Both follow from an evaluation's scores."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from ...configs.errors import counted
from ...trainer.validation.statistics import SETTLED_STEPS, Difference, Verdict, recommended, verdict
from .edits import EDIT_MATCH, edit_verdict
from .samples import BASE, step_of

_LIKENESSES = ("subject_similarity", "color_similarity", EDIT_MATCH)
_ONE_SUBJECT = 0.4  # the least cosine among training images. DreamBooth's have 0.6 to 0.8, and two of them 0
_MOST_IMAGES = 256  # of one subject, where no model can tell
_LEAST_HEADROOM = 0.05
# Losing this share of the prompt score costs all that one likeness can gain. It is about three fifths of the
# way from a right caption's cosine to a wrong one's.
_IGNORED_PROMPT = {"clip": 0.25, "siglip": 0.45}
_TOO_NEAR = 0.5  # of the distance between neighbouring training images
_NEGLIGIBLE, _LARGE = 0.03, 0.15  # differences in merit
# Colours come first, and go further.
_ENOUGH_PROGRESS = {"subject_similarity": 0.25, "color_similarity": 0.5, EDIT_MATCH: 0.25}
_FULL_PROGRESS = 0.6
_BURNT_LOSS = {False: 0.02, True: 0.25}  # its rise above the base model's, by whether it is held out


class Remedy(Enum):
    NONE = auto()
    WAIT = auto()
    """It is too early to tell, and so it should go on."""
    LONGER = auto()
    SHORTER = auto()
    HIGHER_RATE = auto()
    LOWER_RATE = auto()
    BEST = auto()
    """Another checkpoint of the run is better."""


class Quality(NamedTuple):
    name: str
    reasons: list[str]
    remedy: Remedy = Remedy.NONE


class Evidence:
    """An evaluation's `scores.json`, read by checkpoint.

    A sample's merit is the share of the way to the training images that it has come from the base model's
    sample, in features and in colours. What it has lost of the prompt is taken off, and 1 each for copying
    and collapse.
    """

    def __init__(self, measured: Mapping[str, Any], held_out: bool) -> None:
        self._scores = {step_of(label): found for label, found in measured["scores"].items()}
        self._losses = {step_of(label): found for label, found in measured["losses"].items()}
        self._steps, self._held_out = sorted(self._scores)[1:], held_out
        self._images = measured.get("training images", {})
        self._ignored_prompt = _IGNORED_PROMPT[measured.get("prompt scale", "clip")]
        self._has_controls = "wrong" in measured["losses"][BASE]
        likeness, count = self._images.get("subject_similarity"), self._images.get("count", 0)
        self._is_one_subject = count <= _MOST_IMAGES if likeness is None else likeness >= _ONE_SUBJECT
        self._edits = EDIT_MATCH in self._scores[0]
        suits = (self._is_one_subject or self._edits) and not self._has_controls
        self._likenesses = [name for name in _LIKENESSES if suits and name in self._scores[0]]

    def _values(self, step: int, name: str) -> np.ndarray:
        """In the prompts' order, so that those of two steps pair up as far as both go."""
        return np.array(list(self._scores[step][name].values()))

    def _progress(self, step: int, name: str) -> np.ndarray:
        base, found = self._values(0, name), self._values(step, name)
        if name in ("color_similarity", EDIT_MATCH):  # by their distances, as both are flat near 1
            base = np.maximum(base, 0)  # which a copy of the reference has
            before, after = (np.sqrt(np.maximum(1 - each, 0)) for each in (base, found))
            return (before[: len(after)] - after) / max(before.mean(), _LEAST_HEADROOM)
        headroom = max(self._images.get(name, 1) - base.mean(), _LEAST_HEADROOM)
        return (found - base[: len(found)]) / headroom

    def _faults(self, step: int) -> dict[str, np.ndarray]:
        """Which samples are nearer to a training image, or to other seeds, than those images are."""
        if "copying" not in self._images:
            return {}
        near = _TOO_NEAR * (1 - self._images["copying"])
        found = {"copy a training image": 1 - self._values(step, "copying") < near}
        if "diversity" in self._scores[0]:
            found["are the same at every seed"] = self._values(step, "diversity") < near
        return found

    def _prompt_change(self, step: int) -> np.ndarray | float:
        if "prompt_following" not in self._scores[0]:
            return 0.0
        base, found = (self._values(each, "prompt_following") for each in (0, step))
        return (found - base[: len(found)]) / (self._ignored_prompt * max(base.mean(), 0.1))

    def _merits(self, step: int) -> np.ndarray:
        likeness = np.sum([self._progress(step, name) for name in self._likenesses], 0)
        return likeness + self._prompt_change(step) - sum(self._faults(step).values())

    def _lead(self, step: int, other: int) -> Difference:
        pairs = zip(self._merits(step).tolist(), self._merits(other).tolist(), strict=False)
        return Difference.of([own - theirs for own, theirs in pairs])

    def _loss_rise(self, step: int, other: int) -> Difference:
        return Difference.of_ratios(self._losses[step]["loss"], self._losses[other]["loss"])

    def _burn(self, step: int) -> str | None:
        """What shows that training has made the model worse than it was."""
        rise = self._loss_rise(step, 0)
        if rise.mean - 2 * rise.error > _BURNT_LOSS[self._held_out]:
            return f"Its loss is {math.exp(rise.mean):.3g} times the base model's."
        if "subject_similarity" in self._likenesses:
            change = Difference.of(self._progress(step, "subject_similarity").tolist())
            if change.high < -_LARGE:
                return "Its samples are less like the training images than the base model's."
        return None

    @property
    def _sound(self) -> list[int]:
        return [step for step in self._steps if not self._burn(step)]

    @property
    def _top(self) -> int:
        """Among those with the most samples: the others have fallen behind one of them."""
        return max(self._sound, key=lambda step: (len(merits := self._merits(step)), merits.mean()))

    def ranking(self, labels: Sequence[str]) -> list[str]:
        """Those that samples can make the best, by the samples so far."""
        sound = [label for label in labels if self._likenesses and not self._burn(step_of(label))]
        return sorted(sound, key=lambda label: -self._merits(step_of(label)).mean())

    def best(self) -> tuple[int, str]:
        """The step, and the rule in words."""
        if not (sound := self._sound):
            return self._steps[0], "the earliest, as every one is burnt"
        if not self._likenesses:
            return self._best_by_loss(sound)
        top = self._top
        step = next(s for s in sound if (lead := self._lead(top, s)).mean <= max(lead.error / 2, _NEGLIGIBLE))
        look = "look most like the training images"
        if "subject_similarity" not in self._likenesses:
            look += " in their colours"
        if self._edits:
            look = "change their references most as the targets do"
        if "prompt_following" in self._scores[0]:
            look += " while they follow their prompts"
        if step == top:
            return step, f"its samples {look}"
        return step, f"it is the earliest that is not clearly worse than step {top:,}, whose samples {look}"

    def _best_by_loss(self, sound: list[int]) -> tuple[int, str]:
        if self._has_controls:
            gains = {
                s: Difference.of_ratios(self._losses[s]["wrong"], self._losses[s]["right"]) for s in sound
            }
            top = max(gains.values(), key=lambda gain: gain.mean)
            step = next(step for step, gain in gains.items() if gain.mean >= top.mean - top.error / 2)
            return (
                step,
                "the earliest whose control gain is not clearly below the top, as likeness suits no control",
            )
        why = "the images show no one subject" if not self._is_one_subject else "there are no scored samples"
        index, rule = recommended([self._losses[step]["loss"] for step in sound], self._held_out)
        return sound[
            index
        ], f"by the loss, as {why}; {rule if self._held_out else 'the last one that is not burnt'}"

    def quality(self, step: int) -> Quality:
        found, last = self._as_it_stands(step), self._steps[-1]
        if found.name in ("burnt", "overtrained"):
            found = self._or_best(step, found)
        if found.name == "burnt":
            return found
        if burnt := next((later for later in self._steps if later > step and self._burn(later)), None):
            reasons = [
                *found.reasons,
                f"By step {burnt:,} the run had burnt, so its learning rate is too high.",
            ]
            is_stuck = found.name != "good" and found.remedy is not Remedy.BEST
            return Quality(found.name, reasons, Remedy.LOWER_RATE if is_stuck else found.remedy)
        if last < SETTLED_STEPS and not any(map(self._has_come_far, self._steps)):
            steps = counted(last, "step")
            reason = (
                f"It has trained for only {steps}. Before {SETTLED_STEPS}, chance outweighs what is learned."
            )
            return Quality("undertrained", [reason], Remedy.WAIT)
        if found.remedy is Remedy.LONGER and step < last:
            if self.best()[0] > step:
                return Quality(found.name, [*found.reasons, "A later checkpoint is better."], Remedy.BEST)
            reason = f"Up to step {last:,} it got no better, so more steps alone are unlikely to help."
            return Quality(found.name, [*found.reasons, reason], Remedy.HIGHER_RATE)
        return found

    def _as_it_stands(self, step: int) -> Quality:
        if sign := self._burn(step):
            return Quality("burnt", [sign], Remedy.LOWER_RATE)
        return self._by_samples(step) if self._likenesses else self._by_loss(step)

    def _or_best(self, step: int, found: Quality) -> Quality:
        """Where the run has a good checkpoint already, nothing has to be trained again."""
        best = self.best()[0]
        if best == step or self._as_it_stands(best).name != "good":
            return found
        return found._replace(remedy=Remedy.BEST)

    def _shares(self, step: int) -> dict[str, float]:
        return {name: float(self._progress(step, name).mean()) for name in self._likenesses}

    def _has_come_far(self, step: int) -> bool:
        return max(self._shares(step).values(), default=0) >= _FULL_PROGRESS

    def _by_samples(self, step: int) -> Quality:
        for fault, samples in self._faults(step).items():
            if samples.mean() >= 0.5:
                reason = f"{samples.sum()} of its {len(samples)} samples {fault}."
                return Quality("overtrained", [reason], Remedy.SHORTER)
        if np.mean(self._prompt_change(step)) < -1:
            return Quality("overtrained", ["Its samples no longer follow their prompts."], Remedy.SHORTER)
        lead = self._lead(top := self._top, step)
        if lead.mean > max((2 if top < step else 1) * lead.error, _LARGE):
            reason = f"Step {top:,} has better samples."
            if top < step:
                return Quality("overtrained", [reason], Remedy.SHORTER)
            return Quality("undertrained", [reason], Remedy.BEST if self.best()[0] != step else Remedy.LONGER)
        shares, burns_later = self._shares(step), any(s > step for s in {*self._steps} - {*self._sound})
        progress, is_enough = max(shares.values()), any(shares[n] >= _ENOUGH_PROGRESS[n] for n in shares)
        told = (
            f"Its samples have come {min(max(progress, 0), 1):.0%} of the way from the base model's to the "
            + ("targets" if self._edits else "look of the training images")
        )
        if (
            not is_enough
            or (burns_later and progress < _FULL_PROGRESS)
            or self.learning(step).state == "none"
        ):
            return Quality("undertrained", [f"{told}."], Remedy.LONGER)
        if step == self._sound[-1] and len(self._steps) > 1 and (progress < _FULL_PROGRESS or burns_later):
            rise = self._lead(step, [0, *self._sound][-2])
            if rise.mean > max(rise.error, _LARGE):
                return Quality("undertrained", [f"{told}, and were still improving."], Remedy.LONGER)
        return Quality("good", [f"{told}."])

    def learning(self, step: int) -> Verdict:
        found = verdict(self._losses[0], self._losses[step], self._steps[-1], self._held_out)
        if not self._edits:
            return found
        return edit_verdict(
            found, self._scores[0][EDIT_MATCH], self._scores[step][EDIT_MATCH], self._steps[-1]
        )

    def _by_loss(self, step: int) -> Quality:
        lowest = min([0, *self._steps], key=lambda other: self._loss_rise(other, 0).mean)
        rise = self._loss_rise(step, lowest)
        if 0 < lowest < step and rise.low > 0 and (self._held_out or self.learning(step).state != "learned"):
            reasons = [f"Its loss is up {rise.percent()[1:]} on step {lowest:,}."]
            if self._held_out:
                return Quality("overtrained", reasons, Remedy.SHORTER)
            return Quality("burnt", reasons, Remedy.LOWER_RATE)
        if self.learning(step).state != "learned":
            return Quality("undertrained", ["It shows no clear gain on the base model."], Remedy.LONGER)
        return Quality("good", ["That is by its loss alone, so look at its samples."])
