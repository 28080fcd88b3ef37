"""Textual inversion (Gal et al. 2022): new rows for the text encoders' embedding tables."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from ...configs.errors import UserError
from ...configs.method import Token
from ...models.defaults import embedding_names
from ...models.files.weights import on_this_machine
from ...models.text import ClipChunks
from ..families.base import Components, Family
from ..objectives import decayed_norms
from ..schedule import EMBEDDINGS
from .base import Part


class ExtendedEmbedding(nn.Module):
    """The new rows are a tensor of their own, so no optimizer or decay can reach the old ones."""

    def __init__(self, old: nn.Embedding, rows: Tensor) -> None:
        super().__init__()
        self.old, self.rows = old, nn.Parameter(rows.to(old.weight.device, torch.float32))

    def forward(self, ids: Tensor) -> Tensor:
        size = self.old.num_embeddings
        known = self.old(ids.clamp(max=size - 1))
        # A sum over one-hot rows: a lookup's backward pass sorts ids, which a CUDA graph cannot always do.
        chosen = ids[..., None] == torch.arange(size, size + len(self.rows), device=ids.device)
        new = (chosen[..., None] * self.rows).sum(-2)
        return torch.where(ids[..., None] < size, known, new.to(known.dtype))


class Embeddings(Part):
    def __init__(self, family: Family, components: Components) -> None:
        super().__init__(family, components)
        self._tokenizers = ClipChunks(family.model, family.recipe)
        for name in filter(components.__contains__, family.encoders):
            encoder = components[name]
            table = (encoder.text_model if hasattr(encoder, "text_model") else encoder).embeddings
            rows = [self._start(token, name, table.token_embedding) for token in self.settings.tokens]
            table.token_embedding = ExtendedEmbedding(table.token_embedding, torch.cat(rows))
            self.groups.setdefault(EMBEDDINGS, {})[f"embeddings.{name}"] = table.token_embedding.rows

    def _start(self, token: Token, encoder: str, table: nn.Embedding) -> Tensor:
        if token.file:
            name, count = embedding_names(token.file, self.family.model)[encoder]
            tensors = load_file(on_this_machine(token.file, "method.tokens.file"))
            return tensors[name].float().reshape(count, -1)
        ids = self._tokenizers.pieces(token.init or "")[self.family.encoders.index(encoder)]
        if max(ids) >= table.num_embeddings:
            raise UserError(
                f"method.tokens: {token.token} cannot start from a new token. Set init to a known word."
            )
        words, count = table.weight[ids].float().cpu(), token.vectors or 1
        if len(words) <= count:
            return words[torch.arange(count) % len(words)]
        return torch.stack([part.mean(0) for part in words.tensor_split(count)])

    @torch.no_grad()
    def after_update(self, rates: Mapping[str, float]) -> None:
        if share := self.settings.embedding_decay * rates.get(EMBEDDINGS, 0):
            for rows in self.groups[EMBEDDINGS].values():
                rows.copy_(decayed_norms(rows, self.settings.embedding_norm, share))
