"""The model card: what was trained, and how to load it."""

from __future__ import annotations

import json
import re
import urllib.parse
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ...configs.errors import counted
from ...configs.locations import is_hub_id
from ...configs.summary import main_settings
from ...configs.text import inert
from ...data.captions import triggered
from ...models.defaults import sampler_defaults
from ...models.info import BaseModelInfo
from ...trainer.protocol.samples import SampleRequest
from ..engine.context import StageContext
from ..evaluation.prompts import rows_of
from ..evaluation.samples import label_of
from ..lineage import Lineage
from .metadata import lineage, trigger_of
from .snippet import loading_code

_PLACES = {
    "kohya": "ComfyUI's `models/loras` or A1111's `models/Lora`",
    "diffusers": "diffusers only",
    "sd-scripts": "sd-scripts or musubi-tuner",
    "embedding": "the UI's `embeddings` folder",
    "lllite": "ComfyUI's ControlNet-LLLite node, or `safelight sample --control`; diffusers cannot load it",
    "pipeline": "diffusers only",
    "checkpoint": "ComfyUI's `models/checkpoints` or A1111's `models/Stable-diffusion`",
}


def code(text: object) -> str:
    """The text as a Markdown code span, in which nothing is markup."""
    text = inert(" ".join(str(text).split()))
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"{fence}{text}{fence}"


def _sampler_note(model: BaseModelInfo) -> str:
    family, settings = model.family, sampler_defaults(model)
    steps, scale = settings["steps"], settings["guidance"] - family.guidance_offset
    shifted = ""
    if not model.scheduler.get("use_dynamic_shifting"):
        shifted = f", with ModelSamplingAuraFlow at {model.scheduler.get('shift', 1):.3g}"
    guidance = f"{family.guidance_argument}={scale:g}"
    if family.is_modular:
        guidance = f"pipe.update_components(guider=diffusers.ClassifierFreeGuidance({scale:g}))"
    return (
        f"On {code(model.label)}, sample with Euler and the simple schedule, for {steps:g} steps. In ComfyUI "
        f"set cfg to {settings['guidance']:g}{shifted}; in diffusers, {code(guidance)}."
    )


def usage_notes(context: StageContext) -> list[str]:
    """What has to be set by hand for the files to give the samples that were evaluated."""
    recipe, model, notes = context.recipe, context.model, []
    for token in recipe.method.tokens:
        notes.append(
            f"For {code(token.token)}, write {code(f'embedding:{token.stem}')} in ComfyUI, after a "
            f"space, and {code(token.stem)} in A1111."
        )
    if (skip := recipe.captions.clip_skip or 1) > 1:
        notes.append(f"It was trained with clip skip {skip}. In ComfyUI, add CLIP Set Last Layer at -{skip}.")
    if model.predicts_v:
        zsnr = ", with zsnr on" if model.scheduler["rescale_betas_zero_snr"] else ""
        notes.append(
            "The model predicts v, which ComfyUI does not always detect. "
            f"Add ModelSamplingDiscrete at v_prediction{zsnr}."
        )
    if vae := recipe.model.vae:
        notes.append(
            f"It was trained with the VAE {code(vae if is_hub_id(vae) else Path(vae).name)}. Load that."
        )
    if model.family.lora_prefix:
        notes += dict.fromkeys(map(_sampler_note, (model, model.for_samples)))
    if recipe.model.training_adapter:
        notes.append("It was trained beside a training adapter. Do not load that to sample.")
    if recipe.method.needs_control:
        notes.append("The control image must have exactly the size of the generated image.")
    if references := context.reference_count:
        width, height = recipe.buckets.size
        notes.append(
            f"It edits. It was trained with {counted(references, 'reference')} at about the area "
            f"of {width}×{height}, and does best near that. In diffusers, pass them as {code('image')}."
        )
    return notes


def _loads_in_diffusers(context: StageContext) -> bool:
    method = context.recipe.method
    return context.model.family.stock_reads_lokr if method.kind == "lokr" else not method.needs_control


def _front_matter(context: StageContext) -> list[str]:
    """The hub's metadata, which it reads from a repository's README.md. A JSON value is YAML too."""
    recipe, source = context.recipe, context.recipe.model.source
    kind = {"pivotal": "lora", "full": "dreambooth", "lllite": "controlnet"}.get(
        recipe.method.kind, recipe.method.kind
    )
    task = "image-to-image" if recipe.reference_count else "text-to-image"
    fields = {
        "base_model": is_hub_id(source) and source,
        "base_model_relation": is_hub_id(source) and ("finetune" if recipe.method.trains_base else "adapter"),
        "library_name": _loads_in_diffusers(context) and "diffusers",
        "pipeline_tag": task,
        "tags": [task, kind, "safelight"],
        "instance_prompt": inert(trigger_of(context)),
    }
    return ["---", *(f"{name}: {_yaml(value)}" for name, value in fields.items() if value), "---", ""]


def _yaml(value: object) -> str:
    """With escapes for what a viewer that knows no front matter would take for markup."""
    text = json.dumps(value, ensure_ascii=False)
    return (
        text
        if isinstance(value, list)
        else re.sub(r"[<>\[\]`*&\x85\u2028\u2029]", lambda found: f"\\u{ord(found[0]):04x}", text)
    )


class CardPicture(NamedTuple):
    """The exported checkpoint's first sample, under the name that A1111 and Forge show beside a LoRA."""

    file: str
    png: bytes
    sample: SampleRequest


def card_picture(context: StageContext, step: int) -> CardPicture | None:
    evaluation, rows = context.result("evaluate"), rows_of(context)
    if not rows or rows[0].guides:  # that would be a likeness of an image, out of `forget`'s reach
        return None
    sample = rows[0].samples[0]
    name = f"{label_of(step)}/0-{sample.seed}.png"
    if name not in evaluation.files:
        return None
    # A flow may have evaluated with another recipe than it exports with.
    if json.loads(context.store.read(evaluation, "gallery.json"))[0]["prompt"] != sample.prompt:
        return None
    return CardPicture(f"{context.recipe.name}.preview.png", context.store.read(evaluation, name), sample)


def _prompting(context: StageContext, picture: CardPicture | None) -> list[str]:
    (example,) = context.dataset().take(context.dataset().training_rows[:1].tolist())
    caption = triggered(example.item.caption, context.recipe.captions, False)
    if trigger := trigger_of(context):
        lines = [f"Trigger: {code(trigger)}", ""]
    else:
        lines = [f"Prompt it as it was trained: {code(caption or '(no caption)')}", ""]
    if picture:
        sample = picture.sample
        lines += [
            f"![A sample]({urllib.parse.quote(picture.file)})",
            "",
            f"That is this prompt at {sample.width}×{sample.height}, with seed {sample.seed}, "
            f"{sample.steps} steps and guidance {sample.guidance:g}:",
            "",
        ]
    elif trigger:
        lines += ["A prompt to try:", ""]
    if picture or trigger:
        lines += [code(picture.sample.prompt if picture else caption), ""]
    return lines


def model_card(
    context: StageContext,
    checkpoint: Mapping[str, Any],
    paths: Mapping[str, str],
    ancestry: Lineage,
    others: Mapping[str, str],
    picture: CardPicture | None,
) -> str:
    recipe = context.recipe
    method, training = (
        recipe.method.kind.replace("_", " "),
        f"{checkpoint['step']:,} steps on {context.summary['items']:,} images",
    )
    if ancestry.parent:
        images = f"{'' if ancestry.complete else 'at least '}{len(ancestry.images['digest'].unique()):,}"
        parent = f"version {number}" if (number := ancestry.parent["version"]) else "a side copy"
        training = (
            f"{ancestry.total_steps:,} steps on {images} images in all. It continues {parent} with {training}"
        )
    shared = {"kohya": "ComfyUI's `models/loras`, or diffusers"} if context.model.family.lora_prefix else {}
    if not _loads_in_diffusers(context):
        shared = {"kohya": "ComfyUI's `models/loras`, or `safelight sample`; diffusers cannot load it"}
    if context.model.family.is_flow:
        shared["checkpoint"] = (
            "ComfyUI's `models/diffusion_models`, with the base model's VAE and text encoder"
        )
    places = _PLACES | shared
    lines = [
        *_front_matter(context),
        f"# {code(recipe.name)}",
        "",
        f"{code(context.model.label)} ({context.model.family.title}), tuned with Safelight: {method}, "
        f"{training}. The base model's licence applies. {context.model.family.licence}".rstrip(),
        "",
        *_prompting(context, picture),
        "## Settings",
        "",
        *(f"- {name}: {code(value)}" for name, value in main_settings(recipe, checkpoint["step"]).items()),
        "",
        "## Loading",
        "",
        *(f"- {code(path)}: {places[name]}." for name, path in paths.items()),
        *(f"- {code(path)}: the checkpoint of step {step}." for step, path in others.items()),
        *(f"- {note}" for note in usage_notes(context)),
    ]
    if _loads_in_diffusers(context) and paths.keys() - {"sd-scripts"}:
        lines += ["", "With diffusers, from this folder:", ""]
        lines += [f"    {line}".rstrip() for line in loading_code(context.recipe, context.model, paths)]
    lines += ["", "## Lineage", ""]
    lines += [
        f"- {name}: {code(value)}"
        for name, value in lineage(context, context.result("train"), checkpoint).items()
    ]
    return "\n".join(lines) + "\n"
