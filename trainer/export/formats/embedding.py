"""Textual-inversion files: one for each token, named after it."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from ....configs.method import Token
from ...families.base import Family
from .base import Format, Weights


def _keys(family: Family) -> dict[str, str]:
    """The tensor of each text encoder."""
    names = ["emb_params"] if len(family.encoders) == 1 else ["clip_l", "clip_g"]
    return dict(zip(family.encoders, names, strict=True))


def token_tensors(family: Family, weights: Weights) -> Iterator[tuple[Token, dict[str, Tensor]]]:
    first = 0
    for token in family.recipe.method.tokens:
        rows = slice(first, first := first + (token.vectors or 1))
        yield token, {key: weights[f"embeddings.{encoder}"][rows] for encoder, key in _keys(family).items()}


class Embedding(Format):
    part = "embeddings"
    default_dtype = torch.float32
    kind = "/textual-inversion"

    def _file(self, path: Path, token: Token) -> Path:
        return path / f"{token.stem}.safetensors" if len(self.recipe.method.tokens) > 1 else path

    def write(self, weights: Weights, path: Path) -> None:
        for token, vectors in token_tensors(self.family, weights):
            metadata = {"modelspec.trigger_phrase": token.token}
            self._save(self._cast(vectors), self._file(path, token), **metadata)

    def apply(self, pipeline: Any, path: Path) -> None:
        for token in self.recipe.method.tokens:
            tensors = load_file(self._file(path, token))
            for encoder, key in _keys(self.family).items():
                pipeline.load_textual_inversion(
                    tensors[key],
                    token=token.token,
                    text_encoder=getattr(pipeline, encoder),
                    tokenizer=getattr(pipeline, encoder.replace("text_encoder", "tokenizer")),
                )

    def loaded_weights(self, pipeline: Any, weights: Weights) -> Weights:
        loaded = {}
        for encoder in self.family.encoders:
            name, end = (
                f"embeddings.{encoder}",
                len(getattr(pipeline, encoder.replace("text_encoder", "tokenizer"))),
            )
            loaded[name] = (
                getattr(pipeline, encoder).get_input_embeddings().weight[end - len(weights[name]) : end]
            )
        return loaded
