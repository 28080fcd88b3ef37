"""What an export says about itself: the metadata that UIs read, and its model card."""

from __future__ import annotations

import json
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from importlib import metadata
from typing import Any

from ..data.captions import triggered
from ..store.keys import key_of
from .run import Run

_LIBRARIES = ("safelight", "torch", "diffusers", "transformers", "peft")
_TAGS = 200


def trigger_of(run: Run) -> str:
    words = [run.recipe.captions.trigger, *(token.token for token in run.recipe.method.tokens)]
    return ", ".join(dict.fromkeys(filter(None, words)))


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
        counts["class" if row["is_class"] else f"dataset {row['dataset']}"].update(
            filter(None, map(str.strip, caption.split(",")))
        )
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


def code(text: object) -> str:
    """As a Markdown code span, in which nothing is markup."""
    text = " ".join(str(text).split())
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"{fence}{text}{fence}"


def _loading(run: Run, paths: Mapping[str, str]) -> list[str]:
    whole, lines = paths.get("pipeline"), ["from diffusers import DiffusionPipeline", ""]
    lines.append(f"pipe = DiffusionPipeline.from_pretrained({whole or run.model.label!r})")
    if "checkpoint" in paths and not whole:
        kind = run.model.family.pipeline
        lines = [
            f"from diffusers import {kind}",
            "",
            f"pipe = {kind}.from_single_file({paths['checkpoint']!r})",
        ]
    elif not whole and run.model.label.endswith(".safetensors"):
        kind = run.model.family.pipeline
        lines = [f"from diffusers import {kind}", "", f"pipe = {kind}.from_single_file({run.model.label!r})"]
    if lora := paths.get("diffusers") or paths.get("kohya"):
        lines.append(f"pipe.load_lora_weights('.', weight_name={lora!r})")
    for token in run.recipe.method.tokens:
        file = f"embeddings/{token.stem}.safetensors"
        if len(run.model.family.encoders) == 1:
            lines.append(f"pipe.load_textual_inversion({file!r}, token={token.token!r})")
            continue
        lines = ["from safetensors.torch import load_file", *lines] if "load_file" not in lines[0] else lines
        for key, n in (("clip_l", ""), ("clip_g", "_2")):
            parts = f"text_encoder=pipe.text_encoder{n}, tokenizer=pipe.tokenizer{n}"
            lines.append(
                f"pipe.load_textual_inversion(load_file({file!r})[{key!r}], token={token.token!r}, {parts})"
            )
    return lines


_PLACES = {
    "kohya": "ComfyUI's `models/loras` or A1111's `models/Lora`",
    "diffusers": "diffusers only",
    "embedding": "the UI's `embeddings` folder; there the file's name is the word to use",
    "lllite": "ComfyUI's ControlNet-LLLite node, or `safelight sample --control`; diffusers cannot load it",
    "pipeline": "diffusers only",
    "checkpoint": "ComfyUI's `models/checkpoints` or A1111's `models/Stable-diffusion`",
}


def model_card(run: Run, checkpoint: Mapping[str, Any], paths: Mapping[str, str]) -> str:
    recipe, trigger = run.recipe, trigger_of(run)
    example = triggered(
        run.corpus.take(run.corpus.training_rows[:1].tolist())[0].item.caption, recipe.captions, False
    )
    lines = [
        f"# {code(recipe.name)}",
        "",
        f"{code(run.model.label)} ({run.model.family.title}), tuned with Safelight: "
        f"{recipe.method.kind.replace('_', ' ')}, "
        f"{checkpoint['step']:,} steps on {run.summary['items']:,} images. The base model's licence applies.",
        "",
        f"Trigger: {code(trigger)}"
        if trigger
        else f"Prompt it as it was trained: {code(example or '(no caption)')}",
        "",
        "## Loading",
        "",
        *(f"- {code(path)}: {_PLACES[name]}." for name, path in paths.items()),
    ]
    if "lllite" not in paths:
        lines += [
            "",
            "With diffusers, from this folder:",
            "",
            *(f"    {line}".rstrip() for line in _loading(run, paths)),
        ]
    lines += [
        "",
        "## Lineage",
        "",
        *(f"- {name}: {code(value)}" for name, value in lineage(run, checkpoint).items()),
    ]
    return "\n".join(lines) + "\n"
