"""Trying on the device whether a recipe fits, and finding settings with which it would."""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from pydantic import ValidationError

from ..configs.recipe import Recipe
from .context import WorkerContext
from .device import Runtime, fits_in_memory, free_memory
from .encoding.text import PromptEncoder, padded, tensors_of
from .encoding.vae import Vae
from .executors.eager import EagerExecutor
from .executors.memory_plan import slack
from .executors.verify import weighted
from .families import family_of
from .families.base import Batch, named_references, references_in, split
from .model import TunedModel
from .optimizer_specs import OPTIMIZERS
from .protocol.requests import CheckDevice, FindFit
from .sizing import QUANTIZED_BYTES
from .weights.quantized import kernel_fault

_LOW_RANK = 4


def _at_size(row: Batch, model: TunedModel, size: tuple[int, int]) -> Batch:
    """The row's text, with a blank image of that width and height."""
    base, (width, height) = model.family.model, size
    latents = torch.zeros(
        1, base.latent_channels, height // base.vae_scale_factor, width // base.vae_scale_factor
    )
    blank = {
        "latents": latents,
        "noise": latents,
        "quantile": torch.tensor([0.5]),
        "time_ids": torch.zeros(1, 6),
    }
    if model.family.recipe.method.needs_control:
        blank["control"] = torch.zeros(1, 3, height, width)
    blank |= named_references([latents] * max(len(references_in(row)), model.family.recipe.reference_count))
    return {name: tensor for name, tensor in row.items() if name not in ("mask", "target")} | blank


def try_sampling(context: WorkerContext, model: TunedModel, batch: Batch) -> None:
    """Raise unless the largest sample can be denoised and decoded beside the model."""
    recipe, settings, device = context.recipe, context.recipe.evaluate, model.runtime.device
    if settings.prompts == ():
        return
    sizes = [prompt.size or recipe.buckets.size for prompt in settings.prompts or ()] or [recipe.buckets.size]
    guidance = max([settings.guidance or 0, *(prompt.guidance or 0 for prompt in settings.prompts or ())])
    row, held = _at_size(split(batch, 1)[0], model, max(sizes, key=math.prod)), slack(device)
    rows = context.model.for_samples.guidance_passes(guidance)
    with model.evaluating():
        model.loss({name: torch.cat([tensor] * rows).to(device) for name, tensor in row.items()})
    context.kept(Vae).decode(row["latents"])
    context.loaded.offload_vae()
    del held


def try_training(context: WorkerContext, model: TunedModel, batches: Sequence[Batch], reserved: int) -> None:
    """Raise unless all the method's weights can train at once in the leanest plan, `reserved` bytes aside.

    Samples must fit beside their gradients too.
    """
    weights = list(model.method.weights.values())
    for weight in weights:
        weight.requires_grad_()
    held = torch.empty(reserved, dtype=torch.uint8, device=model.runtime.device)
    eager = EagerExecutor(model.loss, weights)
    model.set_checkpointing(float(model.family.recipe.train.gradient_checkpointing is not False))
    for batch in batches:
        eager.backward(weighted(split(batch, 1)[0]))
    try_sampling(context, model, batches[0])
    for weight in weights:
        weight.grad = None
    del held


def _longest_text(context: WorkerContext, captions: Sequence[str] | None) -> Batch:
    """A batch's text for the longest caption or prompt. Raises if there is no room to encode it."""
    recipe, spec = context.recipe, context.model.family.text(context.model, context.recipe)
    prompts = [text or "" for p in recipe.evaluate.prompts or () for text in (p.prompt, p.negative)]
    texts = [*(captions or ["a " * spec.limit]), *prompts, recipe.evaluate.negative or ""]
    caption = max(texts, key=spec.length)
    if recipe.method.changes_text:  # its encoders, with any new tokens, are tried beside the denoiser
        row = dict(zip(("ids", "eos_positions"), map(torch.from_numpy, spec.encode(caption)), strict=True))
    else:
        row = tensors_of(PromptEncoder(context).encode([caption])[0])
        row = padded(row, spec, spec.padded_length(spec.length(caption)), lambda: row["prompt_embeds"])
    return {name: tensor[None] for name, tensor in row.items()}


def _try_images(context: WorkerContext, text: Batch) -> None:
    recipe, runtime = context.recipe, Runtime.of(context.recipe, context.model)
    width, height = recipe.buckets.size
    context.kept(Vae).encode([np.zeros((height, width, 3), np.uint8)])
    model = TunedModel(context, family_of(context.model, recipe, runtime.device), runtime)
    count = sum(weight.numel() for weight in model.method.weights.values())
    state = count * (OPTIMIZERS[recipe.train.optimizer].state_bytes + (4 if recipe.method.ema else 0))
    held = slack(runtime.device)
    try_training(context, model, [_at_size(text, model, (width, height))], state)
    del held


class _Remedy(NamedTuple):
    table: str
    name: str
    value: Any
    words: str = ""
    """What the user is told, if not the setting as a recipe spells it."""

    def __str__(self) -> str:
        return self.words or f"{self.table}.{self.name} = {json.dumps(self.value)}"


def _remedies(recipe: Recipe, runtime: Runtime) -> Iterator[_Remedy]:
    """What lessens the memory for images, the mildest first. Each is tried on top of those before it."""
    train, method, buckets = recipe.train, recipe.method, recipe.buckets
    if train.gradient_checkpointing is False:
        yield _Remedy("train", "gradient_checkpointing", True)
    if any(math.prod(p.size or ()) > math.prod(buckets.size) for p in recipe.evaluate.prompts or ()):
        yield _without_sizes(recipe)
    if method.trains_base and train.optimizer != "adafactor":
        yield _Remedy("train", "optimizer", "adafactor")
    if not method.trains_base:
        for kind in ["float8", "nf4"]:
            is_smaller = QUANTIZED_BYTES[kind] < QUANTIZED_BYTES.get(train.quantization or "", math.inf)
            if is_smaller and not kernel_fault(kind, runtime.device, runtime.dtype):
                yield _Remedy("train", "quantize", kind)
    if buckets.progressive:
        yield _Remedy("buckets", "progressive", [])
    step = buckets.step or 1
    for share in (0.75, 0.5):
        width, height = (max(step, int(share * side) // step * step) for side in buckets.size)
        yield _Remedy("buckets", "resolution", width if width == height else [width, height])
    if any(prompt.size for prompt in recipe.evaluate.prompts or ()):
        yield _without_sizes(recipe)
    if (method.rank or 0) > _LOW_RANK and not method.init:
        yield _Remedy("method", "rank", _LOW_RANK)


def _without_sizes(recipe: Recipe) -> _Remedy:
    prompts = [prompt.keyed("size") for prompt in recipe.evaluate.prompts or ()]
    return _Remedy("evaluate", "prompts", prompts, "no size in evaluate.prompts")


def _advice(context: WorkerContext, captions: Sequence[str] | None, more: str) -> str:
    """It names changes with which the recipe has been tried, and fits. `more` is how to get more memory.

    The trials use blank weights, so they read no file, and can come before a download.
    """
    blank = context.model.model_copy(update={"is_blank": True, "training_adapter": None})
    chosen: dict[tuple[str, str], _Remedy] = {}
    text: Batch = {}

    def trial() -> WorkerContext:
        context.progress(0, 1, "looking for settings that fit")
        context.end_if_stopped("Stopped.")
        free_memory()
        settings = context.recipe.keyed()
        for table, name, value, _ in chosen.values():
            settings.setdefault(table, {})[name] = value
        job = context.job.model_copy(update={"recipe": Recipe.model_validate(settings), "model": blank})
        return WorkerContext(job)

    def text_fits() -> bool:
        return fits_in_memory(lambda: text.update(_longest_text(trial(), captions)))

    def images_fit() -> bool:
        try:
            return fits_in_memory(functools.partial(_try_images, trial(), text))
        except ValidationError:  # a remedy contradicts another setting
            return False

    if not text_fits():
        chosen["cache", "quantize_text"] = _Remedy("cache", "quantize_text", True)
        if not (blank.family.large_encoders and text_fits()):
            return f"Its text encoder does not fit. Use a smaller model, or {more}."
    doubt = ""
    if not chosen and images_fit():
        doubt = "Its steps and samples fit in a trial, so first run it again, with other programs closed. "
    remedies = _remedies(context.recipe, Runtime.of(context.recipe, context.model))
    while not (chosen and images_fit()):
        if not (remedy := next(remedies, None)):
            other = 'method.kind = "lora"' if context.recipe.method.trains_base else "a smaller model"
            return doubt.strip() or f"It does not fit at half the resolution either. Use {other}, or {more}."
        chosen[remedy.table, remedy.name] = remedy
    return f"{doubt}It fits with {' and '.join(map(str, chosen.values()))}. Set that, or {more}."


def fitting_advice(context: WorkerContext, request: FindFit | CheckDevice) -> str:
    has_budget = context.recipe.train.memory_gib
    more = "raise train.memory_gib" if has_budget else "close other programs that use the GPU"
    return _advice(context, request.longest_captions, more)
