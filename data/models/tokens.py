"""Captions as CLIP token ids, in chunks, with placeholder tokens. Needs neither torch nor transformers."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers

from ...configs.errors import UserError
from ...configs.recipe import Recipe
from ...store.keys import digest_chunks
from .description import BaseModelInfo, read_json

CHUNK = 75  # between the start and end marks
_START, _END = "<|startoftext|>", "<|endoftext|>"
_WORDS = r"<\|startoftext\|>|<\|endoftext\|>|'s|'t|'re|'ve|'m|'ll|'d|[\p{L}]+|[\p{N}]|[^\s\p{L}\p{N}]+"
_FILES = ("tokenizer.json", "vocab.json", "merges.txt", "tokenizer_config.json", "special_tokens_map.json")

Arrange = Callable[[str, list[int]], list[int]]
"""Chooses which of a placeholder's vectors stand for it, and in what order."""


class Tokens(NamedTuple):
    ids: np.ndarray
    """[encoders, chunks, 77]"""
    ends: np.ndarray
    """[encoders]: where the first chunk's end mark is."""


def tokenizer_digest(folder: Path) -> str:
    return digest_chunks((folder / name).read_bytes() for name in _FILES if (folder / name).exists())


def _pad_token(folder: Path) -> str:
    for name in ("special_tokens_map.json", "tokenizer_config.json"):
        if (folder / name).exists() and (pad := read_json(folder / name).get("pad_token")):
            return str(pad["content"] if isinstance(pad, dict) else pad)
    return _END


def _clip_tokenizer(folder: Path) -> Tokenizer:
    """The same tokenizer that transformers builds from these files."""
    if (folder / "tokenizer.json").exists():
        saved = read_json(folder / "tokenizer.json")["model"]
        vocab, merges = saved["vocab"], saved["merges"]
    else:
        vocab = read_json(folder / "vocab.json")
        merges = (folder / "merges.txt").read_text("utf-8").splitlines()
        merges = [line for line in merges if line and not line.startswith("#version")]
    pairs = [(a, b) for a, b in (merge.split(" ") if isinstance(merge, str) else merge for merge in merges)]
    tokenizer = Tokenizer(
        models.BPE(vocab, pairs, continuing_subword_prefix="", end_of_word_suffix="</w>", unk_token=_END)
    )
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.NFC(), normalizers.Replace(Regex(r"\s+"), " "), normalizers.Lowercase()]
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex(_WORDS), "removed", invert=True), pre_tokenizers.ByteLevel(False)]
    )
    tokenizer.add_special_tokens(
        [AddedToken(mark, special=True) for mark in (_START, _END, _pad_token(folder))]
    )
    return tokenizer


def placeholder_pattern(token: str) -> str:
    return (
        (r"\b" if re.match(r"\w", token) else "")
        + re.escape(token)
        + (r"\b" if re.match(r"\w", token[-1]) else "")
    )


class Tokenizers:
    """The tokenizers of one model. A placeholder's vectors get the ids that follow the vocabulary."""

    length = CHUNK + 2
    """Of one chunk, as the model sees it."""

    def __init__(self, model: BaseModelInfo, recipe: Recipe) -> None:
        encoders = model.family.encoders[:1] if model.family.has_t5 else model.family.encoders
        folders = [model.tokenizer_folder(encoder) for encoder in encoders]
        try:
            self._tokenizers = [_clip_tokenizer(folder) for folder in folders]
        except (OSError, KeyError, TypeError, json.JSONDecodeError) as error:
            raise UserError(
                f"{folders[0].parent}: a tokenizer cannot be read ({error}). Download it again."
            ) from None
        self._pads = [
            t.token_to_id(_pad_token(f)) or 0 for t, f in zip(self._tokenizers, folders, strict=True)
        ]
        self._sizes = [model.components[encoder].config["vocab_size"] for encoder in encoders]
        self.limit = recipe.captions.max_tokens or CHUNK
        self._rows: dict[str, list[int]] = {}
        for token in recipe.method.tokens:
            if any(tokenizer.token_to_id(token.token) is not None for tokenizer in self._tokenizers):
                raise UserError(f"method.tokens: the model already has {token.token}. Use <{token.token}>.")
            first = sum(map(len, self._rows.values()))
            self._rows[token.token.lower()] = list(range(first, first + (token.vectors or 1)))
        patterns = [placeholder_pattern(token) for token in sorted(self._rows, key=len, reverse=True)]
        self._placeholders = re.compile(f"({'|'.join(patterns) or '(?!)'})")

    def pieces(self, text: str, arrange: Arrange | None = None) -> list[list[int]]:
        """Each encoder's ids for the whole text, without start and end marks."""
        found: list[list[int]] = [[] for _ in self._tokenizers]
        for position, part in enumerate(self._placeholders.split(text.lower()) if self._rows else [text]):
            rows = self._rows[part] if position % 2 else None
            if rows and arrange:
                rows = arrange(part, rows)
            for ids, tokenizer, size in zip(found, self._tokenizers, self._sizes, strict=True):
                ids += [size + row for row in rows] if rows else tokenizer.encode(part).ids
        return found

    def count(self, text: str) -> int:
        return max(map(len, self.pieces(text)))

    def chunks(self, text: str) -> int:
        return self._chunks_for(self.count(text))

    def _chunks_for(self, count: int) -> int:
        return max(1, math.ceil(min(count, self.limit) / CHUNK))

    def encode(self, text: str, arrange: Arrange | None = None, at_least: int = 1) -> Tokens:
        """Each chunk has its own start and end marks. Chunks past the text's end are the empty caption."""
        pieces = [ids[: self.limit] for ids in self.pieces(text, arrange)]
        chunks = max(at_least, self._chunks_for(max(map(len, pieces))))
        ids = np.empty((len(pieces), chunks, CHUNK + 2), np.int64)
        for rows, piece, tokenizer, pad in zip(ids, pieces, self._tokenizers, self._pads, strict=True):
            rows[:] = pad
            for chunk, row in enumerate(rows):
                words = piece[chunk * CHUNK : (chunk + 1) * CHUNK]
                row[: len(words) + 2] = [tokenizer.token_to_id(_START), *words, tokenizer.token_to_id(_END)]
        return Tokens(ids, np.array([min(len(piece), CHUNK) + 1 for piece in pieces]))


class WithT5(Tokenizers):
    """One chunk each of CLIP and T5, padded to the longer. CLIP only sums up, so it is cut at 75."""

    def __init__(self, model: BaseModelInfo, recipe: Recipe) -> None:
        super().__init__(model, recipe)
        saved = read_json(model.tokenizer_folder("text_encoder_2") / "tokenizer.json")
        self._t5 = Tokenizer.from_str(json.dumps(saved))
        self._t5.no_padding()
        self._t5.no_truncation()
        self.length, self.limit = self.limit, self.limit - 1  # the end mark takes one place

    def count(self, text: str) -> int:
        return len(self._t5.encode(text).ids) - 1

    def chunks(self, text: str) -> int:
        return 1

    def encode(self, text: str, arrange: Arrange | None = None, at_least: int = 1) -> Tokens:
        clip = self.pieces(text)[0][:CHUNK]
        *words, end = self._t5.encode(text).ids
        marks = [self._tokenizers[0].token_to_id(mark) or 0 for mark in (_START, _END)]
        ids = np.empty((2, 1, max(self.length, CHUNK + 2)), np.int64)
        ids[0], ids[1] = self._pads[0], self._t5.token_to_id("<pad>") or 0
        ids[0, 0, : len(clip) + 2] = [marks[0], *clip, marks[1]]
        ids[1, 0, : len(words[: self.limit]) + 1] = [*words[: self.limit], end]
        return Tokens(ids, np.array([len(clip) + 1, min(len(words), self.limit)]))


def tokenizers_of(model: BaseModelInfo, recipe: Recipe) -> Tokenizers:
    return (WithT5 if model.family.has_t5 else Tokenizers)(model, recipe)
