"""What the model will be shown: final captions, buckets, crops and problems."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..configs.data import Captions
from ..data.captions import cached_variants, triggered
from ..data.corpus import Example
from .bucket import bucket_problems
from .planning import foresee
from .previews import write_previews
from .run import Run


def inspect(run: Run, previews: Path | None) -> dict[str, Any]:
    """Judges nothing, so that it can list the problems of a dataset that a run would refuse."""
    if run.recipe.prior:
        foresee(run, ["priors"])  # takes in the class images, if they have been drawn
    run.stage = "scan"
    scan = run.scan
    problems = scan.problems.to_pylist() + bucket_problems(run)
    count = functools.cache(run.tokenizers.count)
    examples = zip(run.corpus, run.corpus.held_out.tolist(), strict=True)
    items = [_described(example, held_out, run.recipe.captions, count) for example, held_out in examples]
    problems += _cut_captions(items, run.tokenizers.limit)
    histogram = Counter(tuple(item["bucket"]) for item in items)
    return {
        "layouts": [dataset["layout"] for dataset in scan.summary["datasets"]],
        "items": items,
        "problems": problems,
        "buckets": [{"bucket": list(size), "items": number} for size, number in histogram.most_common()],
        "contact_sheet": write_previews(run, previews.absolute(), items) if previews and items else None,
    }


def _described(
    example: Example, held_out: bool, settings: Captions, count: Callable[[str], int]
) -> dict[str, Any]:
    item, geometry = example
    caption = triggered(item.caption, settings, item.is_class)
    kept = geometry.width * geometry.height / (geometry.resized_width * geometry.resized_height)
    described = {
        "dataset": item.dataset,
        "path": item.path,
        "caption": caption,
        "tokens": count(caption),
        "size": [item.original_width, item.original_height],
        "bucket": [geometry.width, geometry.height],
        "cropped": round(1 - kept, 4),
        "enlarged": geometry.resized_width > item.original_width,
        "repeats": item.repeats,
        "split": "class" if item.is_class else "validation" if held_out else "train",
        "preview": None,
    }
    if item.negative:
        described["negative"] = item.negative
    if settings.varies:
        described["variants"] = sorted(cached_variants(item.caption, settings, item.is_class))
    return described


def _cut_captions(items: list[dict[str, Any]], limit: int) -> list[dict[str, Any]]:
    cut = {(item["dataset"], item["path"]): item["tokens"] for item in items if item["tokens"] > limit}
    message = "has a caption of {} tokens; the last {} pass captions.max_tokens and are lost"
    return [
        {
            "dataset": dataset,
            "path": path,
            "message": message.format(tokens, tokens - limit),
            "skipped": False,
        }
        for (dataset, path), tokens in cut.items()
    ]
