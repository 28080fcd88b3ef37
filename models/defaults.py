"""A recipe completed with the defaults that follow its model and method, and checked against the model."""

from __future__ import annotations

import math
from typing import Any

from ..configs.errors import UserError, some
from ..configs.method import KINDS, Token
from ..configs.recipe import Recipe
from .families import FAMILIES
from .files.headers import read_header
from .files.weights import on_this_machine
from .info import BaseModelInfo


def default_step(size: tuple[int, int]) -> int:
    return 64 if math.prod(size) >= 512**2 else 32


def size_multiple(recipe: Recipe, model: BaseModelInfo) -> int:
    return 32 if recipe.method.needs_control else model.family.size_multiple(model)


def sampler_defaults(model: BaseModelInfo) -> dict[str, float]:
    return {"steps": 12, "guidance": 2.0} if model.is_toy else model.family.sampler_settings(model)


def _has_pipeline(model: BaseModelInfo) -> bool:
    """A flow model's `pipeline` export is its base's folder, with another denoiser."""
    return not model.family.is_flow or model.is_one_folder


def _usual_formats(recipe: Recipe, model: BaseModelInfo) -> tuple[str, ...]:
    formats = KINDS[recipe.method.kind].formats
    if recipe.method.trains_base:
        return formats if _has_pipeline(model) else ("checkpoint",)
    return model.family.lora_formats or formats


def with_defaults(recipe: Recipe, model: BaseModelInfo) -> Recipe:
    _check_fit(recipe, model)
    settings = recipe.model_dump(mode="json", exclude_defaults=True)
    method = recipe.method

    def fill(table: str, **defaults: Any) -> None:
        settings[table] = {**defaults, **settings.get(table, {})}

    fill("buckets", resolution=model.resolution)
    side = settings["buckets"]["resolution"]
    width, height = (side, side) if isinstance(side, int) else side
    settings["buckets"]["resolution"] = [width, height]
    fill("buckets", step=default_step((width, height)))

    fill("train", learning_rate=recipe.train.usual_rate(method.kind))
    if not recipe.train.epochs:
        fill("train", steps=1000)
    if "lora" in method.parts:
        fill("method", rank=16, alpha=float(method.rank or 16))
    if "lokr" in method.parts:
        fill("method", factor=8)
    if "lllite" in method.parts:
        fill("method", rank=64)
    if method.kind == "pivotal":
        fill("method", embedding_learning_rate=recipe.train.usual_rate("textual_inversion"))
    for token, table in zip(method.tokens, settings.get("method", {}).get("tokens", ()), strict=True):
        table["vectors"] = _vectors(token, model)

    fill("captions", max_tokens=model.family.max_tokens(model))
    fill("evaluate", **sampler_defaults(model.for_samples))
    if recipe.prior:
        fill("prior", **sampler_defaults(model))
    fill("export", formats=_usual_formats(recipe, model))
    completed = Recipe.model_validate(settings)
    _check_sizes(completed, model)
    return completed


def _check_fit(recipe: Recipe, model: BaseModelInfo) -> None:
    family, skip = model.family, recipe.captions.clip_skip
    if recipe.method.kind not in family.methods:
        raise UserError(
            f"method.kind: {recipe.method.kind} does not work with {family.title}. "
            f"Use another model, or one of {', '.join(family.methods)}."
        )
    if why := family.why_untrainable(model):
        raise UserError(f"model.source: {model.label} {why}.")
    has_prompt_references = any(prompt.references for prompt in recipe.evaluate.prompts or ())
    for kind in filter(None, [recipe.conditioning, has_prompt_references and "references"]):
        if kind not in family.conditioning:
            able = " or ".join(each.title for each in FAMILIES.values() if kind in each.conditioning)
            raise UserError(f"{family.title} takes no {kind}. Remove that setting, or use {able}.")
    if not family.text.is_trainable and not recipe.caches_text:
        raise UserError(
            f"{family.title}'s text encoders are always frozen and cached. "
            "Remove method.text_encoders and cache.text."
        )
    if (recipe.captions.max_tokens or 0) % (chunk := family.text.token_multiple):
        raise UserError(
            f"captions.max_tokens: {family.title} reads chunks of {chunk} tokens. Use a multiple of that."
        )
    if family.lora_prefix and (recipe.captions.max_tokens or 16) < 16:
        raise UserError(f"captions.max_tokens: {family.title} counts its template too. Use at least 16.")
    if family.is_flow and (recipe.train.min_snr_gamma or recipe.method.conv):
        raise UserError(f"train.min_snr_gamma and method.conv do not apply to {family.title}. Remove them.")
    if not family.is_flow and (given := recipe.train.keyed().keys() & {"shift", "timestep_distribution"}):
        raise UserError(
            f"train.{min(given)} is for flow models, and {family.title} draws its timesteps uniformly. "
            "Remove it; train.timestep_bias favours high or low noise."
        )
    if family.overflows_in_float16 and recipe.train.precision == "float16" and not model.is_toy:
        raise UserError(
            f"train.precision: {family.title} gives NaN in float16. Remove the setting, and it runs in "
            "bfloat16, or in float32 on a GPU without that."
        )
    if "sd-scripts" in recipe.export.formats and not family.lora_prefix:
        raise UserError(
            f'export.formats: sd-scripts reads {family.title}\'s kohya file. Use "kohya" for "sd-scripts".'
        )
    if "sd-scripts" in recipe.export.formats and not family.kohya_module:
        raise UserError(f'export.formats: sd-scripts has no {family.title}. Remove "sd-scripts".')
    if "pipeline" in recipe.export.formats and not _has_pipeline(model):
        raise UserError(
            f"export.formats: a pipeline of {family.title} needs a base model that is one diffusers folder. "
            'Use "checkpoint", or give such a folder as model.source, and no other files.'
        )
    if skip and not family.has_clip_skip:
        raise UserError(
            f"captions.clip_skip: {family.title} always uses one fixed layer. Remove the setting."
        )
    if skip and skip > (layers := model.components["text_encoder"].config["num_hidden_layers"]):
        raise UserError(f"captions.clip_skip: the text encoder has only {layers} layers. Use 1 or 2.")


def _check_sizes(recipe: Recipe, model: BaseModelInfo) -> None:
    buckets, step = recipe.buckets, recipe.buckets.step or 0
    if any(side % step for side in (*buckets.size, *buckets.progressive)):
        raise UserError(
            f"buckets.resolution and buckets.progressive must be multiples of buckets.step, which is {step}. "
            "Change the one or the other."
        )
    if any(side**2 >= math.prod(buckets.size) for side in buckets.progressive):
        raise UserError("buckets.progressive: each size must be below buckets.resolution. Remove the others.")
    sizes = [side for prompt in recipe.evaluate.prompts or () for side in prompt.size or ()]
    unit = size_multiple(recipe, model)
    if any(side % unit for side in (step, *sizes)):
        raise UserError(f"buckets.step and the prompts' sizes must be multiples of {unit} here. Change them.")


def embedding_names(path: str, model: BaseModelInfo) -> dict[str, tuple[str, int]]:
    """For each text encoder, its tensor in an embedding file, and the number of vectors."""
    tensors = read_header(on_this_machine(path, "method.tokens.file"), "method.tokens.file").tensors
    encoders = model.family.encoders
    shapes = {name: [1, *entry["shape"]][-2:] for name, entry in tensors.items() if entry["shape"]}
    found = {}
    for encoder, usual in zip(encoders, ("clip_l", "clip_g"), strict=False):
        width = model.components[encoder].config["hidden_size"]
        fitting = [name for name, shape in shapes.items() if shape[1] == width]
        named = [name for name in fitting if name in (usual, encoder, "emb_params")]
        if len(named or fitting) > 1:
            raise UserError(
                f"method.tokens.file: in {path}, any of {some(fitting)} could be the embedding of {encoder}. "
                f"Name that one {usual}."
            )
        for name in named or fitting:
            found[encoder] = name, shapes[name][0]
    names, counts = ({entry[index] for entry in found.values()} for index in (0, 1))
    is_half = len(encoders) == 1 and "clip_g" in shapes  # SDXL's clip_l has SD1's width
    if len(names) != len(encoders) or len(counts) != 1 or is_half:
        raise UserError(f"method.tokens.file: {path} is no embedding for this {model.family.title} model.")
    return found


def _vectors(token: Token, model: BaseModelInfo) -> int:
    if not token.file:
        return token.vectors or 1
    _, count = next(iter(embedding_names(token.file, model).values()))
    if token.vectors not in (None, count):
        raise UserError(
            f"method.tokens: {token.file} has {count} vectors, not {token.vectors}. Remove vectors."
        )
    return count
