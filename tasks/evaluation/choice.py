"""Which checkpoint is the best, and how good a checkpoint is. Both follow from an evaluation's scores."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...trainer.validation.statistics import Difference, recommended, verdict
from .samples import BASE, step_of

_LIKENESSES = ("subject_similarity", "color_similarity")
_ONE_SUBJECT = 0.4  # the least cosine among training images. DreamBooth's have 0.6 to 0.8, and two of them 0
_MOST_IMAGES = 256  # of one subject, where no model can tell
_LEAST_HEADROOM = 0.05
_IGNORED_PROMPT = 0.25  # losing this share of the CLIP score costs all that one likeness can gain
_TOO_NEAR = 0.5  # of the distance between neighbouring training images
_NEGLIGIBLE, _LARGE = 0.03, 0.15  # differences in merit
_ENOUGH_PROGRESS = {"subject_similarity": 0.25, "color_similarity": 0.5}  # colours come first, and go further
_FULL_PROGRESS = 0.6
_BURNT_LOSS = {False: 0.02, True: 0.25}  # its rise above the base model's, by whether it is held out

_LONGER = "Raise train.learning_rate or train.steps."
_LOWER = "Lower train.learning_rate, to about a third."


class Quality(NamedTuple):
    name: str
    advice: str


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
        self._has_controls = "wrong" in measured["losses"][BASE]
        likeness, count = self._images.get("subject_similarity"), self._images.get("count", 0)
        self._is_one_subject = count <= _MOST_IMAGES if likeness is None else likeness >= _ONE_SUBJECT
        suits = self._is_one_subject and not self._has_controls
        self._likenesses = [name for name in _LIKENESSES if suits and name in self._scores[0]]

    def _values(self, step: int, name: str) -> np.ndarray:
        """In the prompts' order, so that those of two steps pair up as far as both go."""
        return np.array(list(self._scores[step][name].values()))

    def _progress(self, step: int, name: str) -> np.ndarray:
        base, found = self._values(0, name), self._values(step, name)
        if name == "color_similarity":  # by the Hellinger distance, as the coefficient is flat near 1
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
        return (found - base[: len(found)]) / (_IGNORED_PROMPT * max(base.mean(), 0.1))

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
        weighed = ["likeness" if "subject_similarity" in self._likenesses else "colours"]
        if "prompt_following" in self._scores[0]:
            weighed.append("prompt following")
        weighed += ["copying", "collapse"][: len(self._faults(top))]
        place = "the top one" if step == top else f"the earliest that is not clearly worse than step {top:,}"
        lacking = [name for name in ("subject_similarity", "prompt_following") if name not in self._scores[0]]
        without = f" ({' and '.join(lacking)} could not be scored)" if lacking else ""
        return step, f"{place} by its samples' {', '.join(weighed)}{without}"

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
        if sign := self._burn(step):
            return Quality("burnt", f"{sign} {self._instead(step)}{_LOWER}")
        burnt = next((later for later in self._steps if later > step and self._burn(later)), None)
        found = self._by_samples(step, bool(burnt)) if self._likenesses else self._by_loss(step)
        if burnt and found.name != "overtrained":
            return found._replace(
                advice=f"{found.advice.removesuffix(_LONGER)} By step {burnt:,} it burnt. {_LOWER}".replace(
                    "  ", " "
                )
            )
        return found

    def _instead(self, step: int) -> str:
        best = self.best()[0]
        if best == step or self._burn(best):
            return ""
        return f'Set export.checkpoint = "best" for step {best:,}. '

    def _by_samples(self, step: int, burns_later: bool) -> Quality:
        shorter = f"{self._instead(step)}Lower train.steps, or add images."
        for fault, samples in self._faults(step).items():
            if samples.mean() >= 0.5:
                return Quality(
                    "overtrained", f"{samples.sum()} of its {len(samples)} samples {fault}. {shorter}"
                )
        if np.mean(self._prompt_change(step)) < -1:
            return Quality("overtrained", f"Its samples no longer follow their prompts. {shorter}")
        lead = self._lead(top := self._top, step)
        if lead.mean > max((2 if top < step else 1) * lead.error, _LARGE):
            name = "overtrained" if top < step else "undertrained"
            return Quality(
                name,
                f"Step {top:,} has better samples. {shorter if top < step else self._instead(step)}".strip(),
            )
        shares = {name: float(self._progress(step, name).mean()) for name in self._likenesses}
        progress, is_enough = max(shares.values()), any(shares[n] >= _ENOUGH_PROGRESS[n] for n in shares)
        told = f"Its samples have come {min(max(progress, 0), 1):.0%} of the way to the training images"
        if not is_enough or (burns_later and progress < _FULL_PROGRESS) or self._learning(step) == "none":
            return Quality("undertrained", f"{told}. {_LONGER}")
        if step == self._sound[-1] and len(self._steps) > 1 and (progress < _FULL_PROGRESS or burns_later):
            rise = self._lead(step, [0, *self._sound][-2])
            if rise.mean > max(rise.error, _LARGE):
                return Quality("undertrained", f"{told}, and were still improving. {_LONGER}")
        return Quality("good", f"{told}.")

    def _learning(self, step: int) -> str:
        return verdict(self._losses[0], self._losses[step], self._steps[-1], self._held_out).state

    def _by_loss(self, step: int) -> Quality:
        lowest = min([0, *self._steps], key=lambda other: self._loss_rise(other, 0).mean)
        rise = self._loss_rise(step, lowest)
        if 0 < lowest < step and rise.low > 0 and (self._held_out or self._learning(step) != "learned"):
            name, fix = (
                ("overtrained", "Lower train.steps, or add images.") if self._held_out else ("burnt", _LOWER)
            )
            return Quality(
                name,
                f"Its loss is up {rise.percent()[1:]} on step {lowest:,}. {self._instead(step)}{fix}",
            )
        if self._learning(step) != "learned":
            return Quality("undertrained", f"It shows no clear gain on the base model. {_LONGER}")
        return Quality("good", "That is by its loss alone, so look at its samples.")
