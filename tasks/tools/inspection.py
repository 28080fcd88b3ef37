"""What the model will be shown: final captions, buckets, crops and problems."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...configs.data import Captions
from ...data.captions import cached_variants, triggered
from ...data.dataset import Example
from ..engine.context import StageContext
from ..engine.planner import plan_stage
from ..engine.session import Session
from ..engine.stage import Work
from ..stages.bucket import BucketStage, bucket_problems
from ..stages.scan import ScanStage
from .previews import write_previews


def scanned(session: Session) -> tuple[ScanStage, StageContext]:
    """Scan and bucket without judging or storing anything. The context sees both."""
    stage = ScanStage(StageContext.of(session, "scan", [plan_stage(session, "priors")]))
    stage.list_files()
    items = stage.reference("pending", None, Work(), None)
    buckets = BucketStage(StageContext.of(session, "bucket", [items])).reference(
        "pending", None, Work(), None
    )
    return stage, StageContext.of(session, "scan", [buckets])


def inspect(context: StageContext, previews: Path | None) -> dict[str, Any]:
    """Describe a `scanned` dataset, even one that a run would refuse."""
    problems = context.table("scan", "problems").to_pylist()
    problems += bucket_problems(context, context.table("bucket", "problems"))
    spec = context.model.family.text(context.model, context.recipe)
    count = functools.cache(spec.count)
    examples = zip(context.dataset(), context.dataset().held_out.tolist(), strict=True)
    items = [_described(example, held_out, context.recipe.captions, count) for example, held_out in examples]
    problems += _cut_captions(items, spec.limit)
    histogram = Counter(tuple(item["bucket"]) for item in items)
    return {
        "layouts": [dataset["layout"] for dataset in context.summary["datasets"]],
        "items": items,
        "problems": problems,
        "buckets": [{"bucket": list(size), "items": number} for size, number in histogram.most_common()],
        "contact_sheet": write_previews(context, previews.absolute(), items) if previews and items else None,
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
