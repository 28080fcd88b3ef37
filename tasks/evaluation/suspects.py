"""Suspects: the images that do not fit their captions."""

from __future__ import annotations

import json
import math
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...data.cache_entries import PixelReader
from ...data.captions import triggered
from ...data.images import thumbnail_url
from ...store.keys import key_of
from ...store.packs import Arrays
from ...store.results import Result
from ..engine.context import StageContext
from ..engine.outcomes import Suspect

_SHOWN = 50
_SHARE_OF_TRAINING = 0.145
_PASSES = (435, 4000)  # that share of 1,000 steps at batch 1, and the most


def allowed_passes(context: StageContext) -> int:
    """Training on an image costs about three forward passes."""
    recipe, steps = context.recipe, context.result("train").info["checkpoints"][-1]["step"]
    trained = steps * recipe.global_batch_size * recipe.train.accumulation
    return min(max(int(_SHARE_OF_TRAINING * 3 * trained), _PASSES[0]), _PASSES[1])


def worst_fits(means: np.ndarray, errors: np.ndarray) -> list[int]:
    """Those whose caption does harm, and that stand out from the others, the worst first.

    A caption of unknown words helps half of all images and harms the rest, but none by much more than others.
    """
    if not len(means):
        return []
    middle = np.median(means)
    spread = 1.4826 * np.median(abs(means - middle))  # a standard deviation that the suspects do not move
    stands_out = (means - errors > 0) & (means > middle + 2 * spread)
    return [int(index) for index in np.argsort(-means, kind="stable") if stands_out[index]]


def described(context: StageContext, fit: Arrays) -> dict[str, Any]:
    """What the evaluation stores. It has no paths, as those are in no key."""
    worst = worst_fits(fit["mean"], fit["error"])[:_SHOWN]
    pixels = PixelReader(context.recipe, context.sources(), context.model.vae_scale_factor)
    suspects = [
        {
            "digest": example.item.image,
            "own caption": example.item.caption,
            "caption": triggered(example.item.caption, context.recipe.captions, False),
            "excess": math.expm1(fit["mean"][index]),
            "thumbnail": thumbnail_url(pixels.of(example), 256),
        }
        for index, example in zip(
            worst, context.dataset().take(fit["row"][worst].astype(int).tolist()), strict=True
        )
    ]
    return {"examined": len(fit["row"]), "suspects": suspects}


def stored(context: StageContext, evaluation: Result) -> dict[str, Any] | None:
    """None for an evaluation of release 0.1."""
    if "suspects.json" not in evaluation.files:
        return None
    return json.loads(context.store.read(evaluation, "suspects.json"))


def named(context: StageContext, evaluation: Result) -> list[Suspect]:
    """The suspects under today's paths, which are remembered: an unchanged run must not read every item."""
    if not (found := (stored(context, evaluation) or {}).get("suspects")):
        return []
    wanted = [(each["digest"], each["own caption"]) for each in found]

    def paths() -> str:
        items = context.items()
        rows = items.filter(pc.is_in(items["image"], pa.array([digest for digest, _ in wanted]))).to_pylist()
        known = {(row["image"], row["caption"]): (row["dataset"], row["path"]) for row in reversed(rows)}
        return json.dumps([known[each] for each in wanted])

    name, fingerprint = f"suspects of {context.session.history}", key_of([context.summary["files"], wanted])
    places = json.loads(context.store.digests.remembered(name, fingerprint, paths))
    return [
        Suspect(path, dataset, each["caption"], each["excess"])
        for (dataset, path), each in zip(places, found, strict=True)
    ]
