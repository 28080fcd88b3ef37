"""The model card: what was trained, and how to load it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from ..data.captions import triggered
from .provenance import lineage, trigger_of
from .run import Run

_PLACES = {
    "kohya": "ComfyUI's `models/loras` or A1111's `models/Lora`",
    "diffusers": "diffusers only",
    "embedding": "the UI's `embeddings` folder; there the file's name is the word to use",
    "lllite": "ComfyUI's ControlNet-LLLite node, or `safelight sample --control`; diffusers cannot load it",
    "pipeline": "diffusers only",
    "checkpoint": "ComfyUI's `models/checkpoints` or A1111's `models/Stable-diffusion`",
}


def code(text: object) -> str:
    """As a Markdown code span, in which nothing is markup."""
    text = " ".join(str(text).split())
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"{fence}{text}{fence}"


def _opening(run: Run, paths: Mapping[str, str]) -> tuple[str, str]:
    """The pipeline's class, and the call that loads it."""
    label = run.model.label
    if "pipeline" in paths:
        return "DiffusionPipeline", f"from_pretrained({paths['pipeline']!r})"
    if "checkpoint" in paths or label.endswith(".safetensors"):
        return run.model.family.pipeline, f"from_single_file({paths.get('checkpoint', label)!r})"
    return "DiffusionPipeline", f"from_pretrained({label!r})"


def _loading(run: Run, paths: Mapping[str, str]) -> list[str]:
    kind, call = _opening(run, paths)
    lines = [f"from diffusers import {kind}", "", f"pipe = {kind}.{call}"]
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


def model_card(run: Run, checkpoint: Mapping[str, Any], paths: Mapping[str, str]) -> str:
    recipe = run.recipe
    if trigger := trigger_of(run):
        usage = f"Trigger: {code(trigger)}"
    else:
        (example,) = run.corpus.take(run.corpus.training_rows[:1].tolist())
        caption = triggered(example.item.caption, recipe.captions, False)
        usage = f"Prompt it as it was trained: {code(caption or '(no caption)')}"
    method = recipe.method.kind.replace("_", " ")
    lines = [
        f"# {code(recipe.name)}",
        "",
        f"{code(run.model.label)} ({run.model.family.title}), tuned with Safelight: {method}, "
        f"{checkpoint['step']:,} steps on {run.summary['items']:,} images. The base model's licence applies.",
        "",
        usage,
        "",
        "## Loading",
        "",
        *(f"- {code(path)}: {_PLACES[name]}." for name, path in paths.items()),
    ]
    if "lllite" not in paths:
        lines += ["", "With diffusers, from this folder:", ""]
        lines += [f"    {line}".rstrip() for line in _loading(run, paths)]
    lines += ["", "## Lineage", ""]
    lines += [f"- {name}: {code(value)}" for name, value in lineage(run, checkpoint).items()]
    return "\n".join(lines) + "\n"
