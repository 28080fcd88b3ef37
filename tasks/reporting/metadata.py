"""What an export's files say about themselves: their lineage, and the metadata that UIs read."""

from __future__ import annotations

import functools
import json
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from importlib import metadata
from typing import Any

from ...data.captions import triggered
from ...models.text import placeholder_pattern
from ...store.keys import key_of
from ...store.results import Result
from ..engine.context import StageContext

_LIBRARIES = ("safelight", "torch", "diffusers", "transformers", "peft")
_TAGS = 200


def trigger_of(context: StageContext) -> str:
    trigger = context.recipe.captions.trigger or ""
    tokens = (token.token for token in context.recipe.method.tokens)
    others = [token for token in tokens if not re.search(placeholder_pattern(token), trigger, re.IGNORECASE)]
    return ", ".join(filter(None, [trigger, *others]))


@functools.cache
def _version(library: str) -> str:
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:
        return "unknown"


def lineage(context: StageContext, train: Result, checkpoint: Mapping[str, Any]) -> dict[str, str]:
    return {
        "data": context.summary["pairs"],
        "base model": key_of(context.digests),
        "recipe": train.key,
        "checkpoint": checkpoint["weights"],
        **{library: _version(library) for library in _LIBRARIES},
    }


def _tag_frequency(context: StageContext) -> dict[str, dict[str, int]]:
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for row in context.items().select(["dataset", "caption", "is_class"]).slice(0, 100_000).to_pylist():
        caption = triggered(row["caption"], context.recipe.captions, row["is_class"])
        group = "class" if row["is_class"] else f"dataset {row['dataset']}"
        counts[group].update(filter(None, map(str.strip, caption.split(","))))
    return {name: dict(tags.most_common(_TAGS)) for name, tags in counts.items()}


def file_metadata(context: StageContext, train: Result, checkpoint: Mapping[str, Any]) -> dict[str, str]:
    """The exported files' metadata. It names no location on the user's machine."""
    recipe, dataset = context.recipe, context.dataset()
    sizes = Counter(zip(dataset.column("width").tolist(), dataset.column("height").tolist(), strict=True))
    buckets = {
        str(n): {"resolution": size, "count": count} for n, (size, count) in enumerate(sorted(sizes.items()))
    }
    entries = {
        "ss_output_name": recipe.name,
        "ss_sd_model_name": context.model.label,
        "ss_steps": checkpoint["step"],
        "ss_seed": recipe.seed,
        "ss_learning_rate": recipe.train.learning_rate,
        "ss_resolution": recipe.buckets.size,
        "ss_clip_skip": recipe.captions.clip_skip,
        "ss_num_train_images": dataset.epoch.samples,
        "ss_training_started_at": train.info["started"],
        "ss_tag_frequency": json.dumps(_tag_frequency(context)),
        "ss_bucket_info": json.dumps({"buckets": buckets}),
        "modelspec.sai_model_spec": "1.0.1",
        "modelspec.implementation": "diffusers",
        "modelspec.title": recipe.name,
        "modelspec.resolution": "{}x{}".format(*recipe.buckets.size),
        "modelspec.trigger_phrase": trigger_of(context) or None,
        "safelight.lineage": json.dumps(lineage(context, train, checkpoint)),
        "safelight.settings": json.dumps(train.inputs),
    }
    return {name: str(value) for name, value in entries.items() if value is not None}
