"""How well each image fits its caption: the base model's loss with it, over that with no caption.

A right caption helps to denoise its image, and a wrong one misleads. Both get the same noise.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from ...store.keys import seed_of
from ...store.packs import Arrays
from ..context import WorkerContext
from ..loading.batching import batch_by_shape
from ..loading.collator import Collator, Sample
from ..model import TunedModel
from ..objectives import timestep_quantile
from .loss import measuring_batch_size

_QUANTILES = (0.5, 0.8)  # below, the image shows through the noise; above, any caption helps
_FIRST_DRAWS, _FEWEST_DRAWS, _MORE_DRAWS = 4, 2, 8
_SHARE_FOR_ALL = 0.75


def measure_caption_fit(context: WorkerContext, collator: Collator, model: TunedModel, passes: int) -> Arrays:
    """A few draws for as many images as `passes` allows, then more for the most harmed. As log ratios."""
    dataset, recipe, for_all = context.dataset, context.recipe, int(_SHARE_FOR_ALL * passes)
    rows = dataset.training_rows[: 4 * passes].tolist()
    found = {e.item.image + e.item.caption: (row, e) for row, e in zip(rows, dataset.take(rows), strict=True)}
    described = ((row, e) for row, e in found.values() if not e.item.references)  # others have instructions
    captioned = [(row, e) for row, e in described if collator.plain_sample(e, 0, 0).text]
    examples = dict(captioned[: for_all // (2 * _FEWEST_DRAWS)])
    ratios: dict[int, list[float]] = defaultdict(list)

    def samples(rows: Sequence[int], draws: int) -> Iterable[tuple[tuple[int, int, bool], Sample]]:
        for row, draw in ((row, draw) for row in rows for draw in range(draws)):
            uniform = _QUANTILES[0] + (_QUANTILES[1] - _QUANTILES[0]) * (draw + 0.5) / draws
            quantile = timestep_quantile(uniform, recipe.train.timestep_range, 1)
            own = collator.plain_sample(
                examples[row], quantile, seed_of("fit", examples[row].item.image, uniform)
            )
            yield from (((row, draw, True), own), ((row, draw, False), own._replace(text="")))

    def measure(rows: Sequence[int], draws: int) -> None:
        losses, size = dict[tuple[int, int, bool], float](), measuring_batch_size(recipe)
        for part in batch_by_shape(
            samples(rows, draws), lambda each: collator.shape_of([each[1]]), lambda _: size
        ):
            names, batch = zip(*part, strict=True)
            losses.update(zip(names, model.measure(collator.batch(batch)).tolist(), strict=True))
            context.progress(len(losses), 2 * len(rows) * draws, "captions")
            context.end_if_stopped()
        for row, draw in ((row, draw) for row in rows for draw in range(draws)):
            ratios[row].append(
                math.log((losses[row, draw, True] + 1e-30) / (losses[row, draw, False] + 1e-30))
            )

    draws = min(_FIRST_DRAWS, for_all // (2 * len(examples) or 1))
    measure(list(examples), draws)
    again = min((passes - 2 * draws * len(examples)) // (2 * _MORE_DRAWS), len(examples) // 4)
    harmed = [row for row, own in ratios.items() if np.mean(own) > 0]
    measure(sorted(harmed, key=lambda row: -np.mean(ratios[row]))[:again], _MORE_DRAWS)
    return {
        "row": np.array(list(ratios), float),
        "mean": np.array([np.mean(own) for own in ratios.values()], float),
        "error": np.array([np.std(own, ddof=1) / math.sqrt(len(own)) for own in ratios.values()], float),
    }
