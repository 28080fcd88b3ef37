"""What an export's files say about themselves: their lineage, and the metadata that UIs read."""

from __future__ import annotations

import json
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from importlib import metadata
from typing import Any

from ..data.captions import triggered
from ..data.models.tokens import placeholder_pattern
from ..store.keys import key_of
from .run import Run

_LIBRARIES = ("safelight", "torch", "diffusers", "transformers", "peft")
_TAGS = 200


def trigger_of(run: Run) -> str:
    trigger = run.recipe.captions.trigger or ""
    tokens = (token.token for token in run.recipe.method.tokens)
    others = [token for token in tokens if not re.search(placeholder_pattern(token), trigger, re.IGNORECASE)]
    return ", ".join(filter(None, [trigger, *others]))


def _version(library: str) -> str:
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:
        return "unknown"


def lineage(run: Run, checkpoint: Mapping[str, Any]) -> dict[str, str]:
    return {
        "data": run.summary["pairs"],
        "base model": key_of(run.digests),
        "recipe": run.result("train").key,
        "checkpoint": checkpoint["weights"],
        **{library: _version(library) for library in _LIBRARIES},
    }


def _tag_frequency(run: Run) -> dict[str, dict[str, int]]:
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for row in run.items.select(["dataset", "caption", "is_class"]).slice(0, 100_000).to_pylist():
        caption = triggered(row["caption"], run.recipe.captions, row["is_class"])
        group = "class" if row["is_class"] else f"dataset {row['dataset']}"
        counts[group].update(filter(None, map(str.strip, caption.split(","))))
    return {name: dict(tags.most_common(_TAGS)) for name, tags in counts.items()}


def file_metadata(run: Run, checkpoint: Mapping[str, Any]) -> dict[str, str]:
    """It names no location on the user's machine."""
    recipe, corpus, train = run.recipe, run.corpus, run.result("train")
    sizes = Counter(zip(corpus.column("width").tolist(), corpus.column("height").tolist(), strict=True))
    buckets = {
        str(n): {"resolution": size, "count": count} for n, (size, count) in enumerate(sorted(sizes.items()))
    }
    entries = {
        "ss_output_name": recipe.name,
        "ss_sd_model_name": run.model.label,
        "ss_steps": checkpoint["step"],
        "ss_seed": recipe.seed,
        "ss_learning_rate": recipe.train.learning_rate,
        "ss_resolution": recipe.buckets.size,
        "ss_clip_skip": recipe.captions.clip_skip,
        "ss_num_train_images": corpus.epoch.views,
        "ss_training_started_at": train.info["started"],
        "ss_tag_frequency": json.dumps(_tag_frequency(run)),
        "ss_bucket_info": json.dumps({"buckets": buckets}),
        "modelspec.sai_model_spec": "1.0.1",
        "modelspec.implementation": "diffusers",
        "modelspec.title": recipe.name,
        "modelspec.resolution": "{}x{}".format(*recipe.buckets.size),
        "modelspec.trigger_phrase": trigger_of(run) or None,
        "safelight.lineage": json.dumps(lineage(run, checkpoint)),
        "safelight.settings": json.dumps(train.inputs),
    }
    return {name: str(value) for name, value in entries.items() if value is not None}
