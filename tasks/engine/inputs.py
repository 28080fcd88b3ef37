"""Inputs that several stages are keyed on."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from ...configs.recipe import Recipe
from ...data.dataset import is_held_out, triggered_captions
from ...models.text import tokenizer_digest
from ...store.folder import Folder
from ...store.keys import key_of
from ...store.results import Result
from ...trainer.checkpoint_manager import INT8_MARK, weights_digest
from .context import StageContext


def method_inputs(context: StageContext) -> dict[str, Any]:
    """The method's settings, with each file's digest in place of its location."""
    method = context.recipe.method.keyed("embedding_steps")
    for table, name in ((method, "init"), *((token, "file") for token in method.get("tokens", ()))):
        if name in table:
            table[name] = context.store.digests.of_file(*Folder.of_file(table[name]))
    return method | ({"references": True} if context.recipe.reference_count else {})  # FLUX.3 has more layers


def checkpoint_entry(checkpoint: Result) -> dict[str, Any]:
    """A checkpoint as the train stage lists it."""
    return {
        "step": checkpoint.info["step"],
        "manifest": checkpoint.manifest,
        "weights": weights_digest(checkpoint),
    }


def _remembered(context: StageContext, what: str, inputs: list[Any], compute: Callable[[], int]) -> int:
    """A number that takes reading every item, which an unchanged run must not do."""
    name = f"{what} of {context.session.history}"
    return int(context.store.digests.remembered(name, key_of(inputs), lambda: str(compute())))


def caption_inputs(context: StageContext, *left_out: str) -> dict[str, Any]:
    """The caption settings, with the default in place of each that changes no caption."""
    recipe, model = context.recipe, context.model
    captions, spec, default = (
        recipe.captions,
        model.family.text(model, recipe),
        model.family.max_tokens(model),
    )
    settings = captions.keyed(*left_out, *(() if captions.varies else ("variants", "keep_tags")))
    if captions.max_tokens != default and not captions.varies and "max_tokens" not in spec.rules:
        tokenizers = [tokenizer_digest(model.tokenizer_folder(name)) for name in model.family.encoders]
        inputs = [
            context.summary["captions"],
            captions.trigger,
            recipe.method.keyed().get("tokens"),
            tokenizers,
        ]
        texts = functools.partial(triggered_captions, recipe=recipe)
        longest = _remembered(
            context, "longest caption", inputs, lambda: max(map(spec.count, texts(context.items())))
        )
        if longest <= spec.limit:  # then every limit that cuts nothing is the same
            settings["max_tokens"] = max(default, -(-longest // spec.token_multiple) * spec.token_multiple)
    return settings


def validation_share(context: StageContext) -> float:
    """The share, or 0 if it holds out none of these images."""
    share = context.recipe.validation.share
    inputs = [context.summary["pairs"], share]
    holds_out = share and _remembered(
        context, "held out", inputs, lambda: int(is_held_out(context.items(), share).any())
    )
    return share if holds_out else 0.0


def has_old_int8(recipe: Recipe, train: Result) -> bool:
    """Whether it was trained with release 0.2's int8, which rounded outliers too. No key of `train` says."""
    return recipe.train.quantize == "int8" and INT8_MARK not in train.info
