"""What the model will be shown: final captions, buckets, crops and problems."""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...configs.data import Captions
from ...data.captions import alternatives, cached_variants, triggered
from ...data.dataset import Example
from ...data.item_captions import TO_GENERATE
from ..engine.context import StageContext
from ..engine.planner import plan_stage
from ..engine.session import Session
from ..engine.stage import Work
from ..reporting.problems import all_problems
from ..stages.bucket import BucketStage
from ..stages.scan import ScanStage
from .previews import write_previews


def scanned(session: Session, *, compare_all: bool = False) -> tuple[ScanStage, StageContext]:
    """Scan and bucket without judging or storing anything. The context sees both, and cached captions."""
    stage = ScanStage(StageContext.of(session, "scan", [plan_stage(session, "priors")]))
    stage.list_files(compare_all=compare_all)
    items = plan_stage(session, "caption", [stage.reference("pending", None, Work(), None)])
    buckets = BucketStage(StageContext.of(session, "bucket", [items])).reference(
        "pending", None, Work(), None
    )
    return stage, StageContext.of(session, "scan", [buckets])


def inspect(scan: ScanStage, context: StageContext, previews: Path | None) -> dict[str, Any]:
    """Describe a `scanned` dataset, even one that a run would refuse."""
    spec = context.model.family.text(context.model, context.recipe)
    count = functools.cache(spec.count)
    examples = zip(context.dataset(), context.dataset().held_out.tolist(), strict=True)
    items = [_described(example, held_out, context.recipe.captions, count) for example, held_out in examples]
    _mark_near_duplicates(items, [example.item.image for example in context.dataset()], scan)
    histogram = Counter(tuple(item["bucket"]) for item in items)
    return {
        "layouts": [dataset["layout"] for dataset in context.summary["datasets"]],
        "notes": scan.findings(),
        "items": items,
        "problems": all_problems(context),
        "buckets": [{"bucket": list(size), "items": number} for size, number in histogram.most_common()],
        "contact_sheet": write_previews(context, previews.absolute(), items) if previews and items else None,
    }


def _mark_near_duplicates(items: list[dict[str, Any]], digests: list[str], scan: ScanStage) -> None:
    """Copies of one picture, exact ones too, get one number."""
    leaders = {image: group[0] for group in scan.scan().near_duplicates for image in group}
    groups = defaultdict(list)
    for item, image in zip(items, digests, strict=True):
        groups[leaders.get(image, image)].append(item)
    copies = (group for group in groups.values() if len({(i["dataset"], i["path"]) for i in group}) > 1)
    for number, group in enumerate(copies, 1):
        for item in group:
            item["duplicate_group"] = number


def _described(
    example: Example, held_out: bool, settings: Captions, count: Callable[[str], int]
) -> dict[str, Any]:
    item, geometry = example
    texts = alternatives(item.caption.replace(TO_GENERATE, "(to be generated)"))
    caption = triggered(texts[0], settings, item.is_class)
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
        "duplicate_group": None,
        "preview": None,
    }
    if item.negative:
        described["negative"] = item.negative
    if len(texts) > 1:
        described["alternatives"] = [triggered(text, settings, item.is_class) for text in texts]
    if settings.varies:
        described["variants"] = sorted(cached_variants("\n".join(texts), settings, item.is_class))
    return described
