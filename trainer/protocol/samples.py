"""A sample to be generated, and the key that it is cached under."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Self

from pydantic import BaseModel, model_serializer

from ...configs.recipe import Recipe
from ...models.info import BaseModelInfo
from ...models.text import tokenizer_digest
from ...store.keys import key_of

VERSION = 1


class SampleRequest(BaseModel, frozen=True):
    prompt: str
    negative: str | None
    width: int
    height: int
    guidance: float
    steps: int
    seed: int
    control: str | None = None
    """The key of the control's pixels, in the same cache as the sample."""
    references: tuple[str, ...] = ()
    """Likewise."""

    @model_serializer(mode="wrap")
    def _as_keyed(self, dump: Callable[[Self], dict[str, Any]]) -> dict[str, Any]:
        """Without references, it has the key that it had before there were any."""
        return {name: value for name, value in dump(self).items() if value or name != "references"}

    @property
    def images(self) -> tuple[str, ...]:
        """The keys of all that guide it."""
        return (self.control,) if self.control else self.references

    def key(self, namespace: str, weights: Any) -> str:
        return key_of([namespace, weights, self.model_dump()])


def model_inputs(recipe: Recipe, model: BaseModelInfo, digests: Mapping[str, str]) -> dict[str, Any]:
    """All about the base model that shapes what it predicts."""
    folders = [model.tokenizer_folder(name) for name in model.family.encoders]
    rules = model.family.text(model, recipe).rules
    return {
        **digests,
        "tokenizers": key_of(list(map(tokenizer_digest, folders))),
        "prediction": model.scheduler["prediction_type"],
        "noise schedule": key_of(model.scheduler),
        "clip_skip": recipe.captions.clip_skip or 1,
        "precision": recipe.train.precision,
        **recipe.train.keyed_quantization,
        **model.family.text_quantization(recipe),
        **{name: rule for name, rule in rules.items() if name != "max_tokens"},
    }


def sampling_inputs(recipe: Recipe, model: BaseModelInfo, digests: Mapping[str, str]) -> dict[str, Any]:
    return {
        "version": VERSION,
        "model": model_inputs(recipe, model, digests),
        "zeroes negative": model.zeroes_negative,
        "max_tokens": recipe.captions.max_tokens,
        "cache precision": recipe.cache.precision,
    }
