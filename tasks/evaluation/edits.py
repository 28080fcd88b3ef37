"""Did it learn the edit? What a sample changes in its reference is compared with what the target changes."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from PIL import Image

from ...trainer.validation.statistics import EDIT_NOT_LEARNED, SETTLED_STEPS, Difference, Verdict

EDIT_MATCH = "edit_match"
_SIDE = 32  # so coarse that a drift of some pixels, or another texture, does not count
_NEGLIGIBLE = 0.05
_CAUSES = "Train longer or raise train.learning_rate, and check that every pair shows the same kind of edit."


def edit_match(reference: np.ndarray, result: np.ndarray, target: np.ndarray) -> float:
    """2a·b / (a² + b²) for the two changes a and b: 1 for the target, and 0 for a copy of the reference."""
    before, found, wanted = (
        np.asarray(Image.fromarray(pixels).resize((_SIDE, _SIDE), Image.Resampling.BOX), float).ravel()
        for pixels in (reference, result, target)
    )
    a, b = found - before, wanted - before
    return float(2 * a @ b / (a @ a + b @ b + 1))


def edit_verdict(
    by_loss: Verdict, base: Mapping[str, float], tuned: Mapping[str, float], steps: int
) -> Verdict:
    """The samples have to beat the base model's, and a copy. `by_loss` knows if references are ignored."""
    if by_loss.state == "none":
        return by_loss
    lead = Difference.of([tuned[name] - max(base[name], 0) for name in tuned])
    found, before = (np.mean([values[name] for name in tuned]) for values in (tuned, base))
    told = (
        f"Its results match the targets by {found:.2f}, the base model's by {before:.2f}, "
        "and a copy of the reference by 0."
    )
    if lead.low > 0:
        return Verdict("learned", f"It learned the edit. {told}")
    if lead.high < _NEGLIGIBLE and steps >= SETTLED_STEPS:
        return Verdict("none", f"{EDIT_NOT_LEARNED} {told}", _CAUSES)
    return Verdict("inconclusive", f"No clear gain on the edit. {told}", _CAUSES)
