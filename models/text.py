"""Text specs: how a caption becomes token ids, what is cached of it, and how a batch of them is padded."""

from __future__ import annotations

import functools
import json
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers

from ..configs.errors import UserError
from ..configs.recipe import Recipe
from ..store.keys import digest_chunks

if TYPE_CHECKING:
    from .info import BaseModelInfo
from .files.components import read_json

CHUNK = 75  # between the BOS and EOS tokens
_START, _END = "<|startoftext|>", "<|endoftext|>"
_WORDS = r"<\|startoftext\|>|<\|endoftext\|>|'s|'t|'re|'ve|'m|'ll|'d|[\p{L}]+|[\p{N}]|[^\s\p{L}\p{N}]+"
_FILES = ("tokenizer.json", "vocab.json", "merges.txt", "tokenizer_config.json", "special_tokens_map.json")

Arrange = Callable[[str, list[int]], list[int]]
"""Chooses which of a placeholder's vectors stand for it, and in what order."""


class Tokens(NamedTuple):
    ids: np.ndarray
    """[encoders, chunks, length]"""
    eos_positions: np.ndarray
    """[encoders]: the position of the first chunk's last real token."""


class TextInput(NamedTuple):
    """What a text encoder is given, and so what its entry is keyed by."""

    text: str
    images: tuple[str, ...] = ()
    """The keys of the pixels that it sees."""


def tokenizer_digest(folder: Path) -> str:
    return digest_chunks((folder / name).read_bytes() for name in _FILES if (folder / name).exists())


def _pad_token(folder: Path) -> str:
    for name in ("special_tokens_map.json", "tokenizer_config.json"):
        if (folder / name).exists() and (pad := read_json(folder / name).get("pad_token")):
            return str(pad["content"] if isinstance(pad, dict) else pad)
    return _END


def _clip_tokenizer(folder: Path) -> Tokenizer:
    """The same tokenizer that transformers builds from these files."""
    try:
        if (folder / "tokenizer.json").exists():
            saved = read_json(folder / "tokenizer.json")["model"]
            vocab, merges = saved["vocab"], saved["merges"]
        else:
            vocab = read_json(folder / "vocab.json")
            merges = (folder / "merges.txt").read_text("utf-8").splitlines()
            merges = [line for line in merges if line and not line.startswith("#version")]
    except (OSError, KeyError, TypeError) as error:
        raise UserError(f"{folder}: a tokenizer cannot be read ({error}). Download it again.") from None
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
    pad = _pad_token(folder)
    tokenizer.add_special_tokens([AddedToken(token, special=True) for token in (_START, _END, pad)])
    tokenizer.enable_padding(pad_id=tokenizer.token_to_id(pad) or 0)  # only to record the id
    return tokenizer


def _clip_row(tokenizer: Tokenizer, words: list[int], width: int) -> list[int]:
    bos, eos = (tokenizer.token_to_id(token) or 0 for token in (_START, _END))
    return [bos, *words, eos, *[(tokenizer.padding or {})["pad_id"]] * (width - len(words) - 2)]


def placeholder_pattern(token: str) -> str:
    return (
        (r"\b" if re.match(r"\w", token) else "")
        + re.escape(token)
        + (r"\b" if re.match(r"\w", token[-1]) else "")
    )


def saved_tokenizer(folder: Path) -> Tokenizer:
    tokenizer = Tokenizer.from_str(json.dumps(read_json(folder / "tokenizer.json")))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


class TextSpec(ABC):
    """How one model reads captions. Tokenizers are loaded on first use, which most plans never reach."""

    is_trainable = False
    """Whether the text encoders can run during training. Otherwise their output is always cached."""
    token_multiple = 1
    """`captions.max_tokens` has to be a multiple of this."""
    padding: Literal["empty", "mask"] = "empty"
    """A shorter caption's embeddings are followed by the empty caption's, or by masked zeros."""
    mixes_lengths = True
    """Whether the denoiser can take entries of unlike lengths in one pass."""
    sees_references = False

    def __init__(self, model: BaseModelInfo, recipe: Recipe) -> None:
        self._model, self._recipe = model, recipe
        self._folders = [model.tokenizer_folder(encoder) for encoder in model.family.encoders]
        self.limit = recipe.captions.max_tokens or CHUNK
        """The number of a caption's tokens that are kept."""

    @property
    def rules(self) -> dict[str, Any]:
        """What shapes every caption's entry, beside the encoders and tokenizers. It enters the text key."""
        return {}

    @property
    def width(self) -> int:
        """The number of values that are cached for each token."""
        return sum(self._model.components[name].config["hidden_size"] for name in self._model.family.encoders)

    def input(self, text: str, references: Sequence[str] = ()) -> TextInput:
        """For a caption, and the keys of its references' pixels. The other methods take its `text`."""
        return TextInput(text)

    @abstractmethod
    def count(self, text: str) -> int:
        """The number of tokens in the whole caption, without special tokens."""

    @abstractmethod
    def length(self, text: str) -> int:
        """The number of rows in the caption's cached embeddings."""

    def length_key(self, text: str) -> int:
        """The length as the key of the caption's entry holds it."""
        return self.length(text)

    def padded_length(self, length: int) -> int:
        """The length of a batch with that longest entry. Each distinct one costs a CUDA graph."""
        return length

    def attended_length(self, length: int) -> int:
        """The number of rows that the denoiser attends to, for an entry of that length and its padding."""
        return length

    @abstractmethod
    def encode(self, text: str, arrange: Arrange | None = None, length: int = 0) -> Tokens:
        """Tokenize a caption. A trainable spec pads it to `length`."""


class ClipChunks(TextSpec):
    """CLIP, on as many chunks of 75 tokens as a caption needs. Placeholders' ids follow the vocabulary."""

    is_trainable = True
    token_multiple = CHUNK

    def __init__(self, model: BaseModelInfo, recipe: Recipe) -> None:
        super().__init__(model, recipe)
        self._rows: dict[str, list[int]] = {}
        for token in recipe.method.tokens:
            first = sum(map(len, self._rows.values()))
            self._rows[token.token.lower()] = list(range(first, first + (token.vectors or 1)))
        patterns = [placeholder_pattern(token) for token in sorted(self._rows, key=len, reverse=True)]
        self._placeholders = re.compile(f"({'|'.join(patterns) or '(?!)'})")

    @functools.cached_property
    def _tokenizers(self) -> list[Tokenizer]:
        tokenizers = list(map(_clip_tokenizer, self._folders))
        for token in self._recipe.method.tokens:
            if any(tokenizer.token_to_id(token.token) is not None for tokenizer in tokenizers):
                raise UserError(f"method.tokens: the model already has {token.token}. Use <{token.token}>.")
        return tokenizers

    def pieces(self, text: str, arrange: Arrange | None = None) -> list[list[int]]:
        """Each encoder's ids for the whole text, without special tokens."""
        sizes = [self._model.components[name].config["vocab_size"] for name in self._model.family.encoders]
        found: list[list[int]] = [[] for _ in sizes]
        for position, part in enumerate(self._placeholders.split(text.lower()) if self._rows else [text]):
            rows = self._rows[part] if position % 2 else None
            if rows and arrange:
                rows = arrange(part, rows)
            for ids, tokenizer, size in zip(found, self._tokenizers, sizes, strict=True):
                ids += [size + row for row in rows] if rows else tokenizer.encode(part).ids
        return found

    def count(self, text: str) -> int:
        return max(map(len, self.pieces(text)))

    def _chunks_for(self, count: int) -> int:
        return max(1, math.ceil(min(count, self.limit) / CHUNK))

    def length_key(self, text: str) -> int:
        """The number of chunks and not the limit, so a new limit encodes only the captions that it cuts."""
        # No token is shorter than a byte, and most captions are short: this spares tokenizing them.
        is_short = not self._rows and len(text.lower().encode()) <= CHUNK
        return 1 if is_short else self._chunks_for(self.count(text))

    def length(self, text: str) -> int:
        return (CHUNK + 2) * self.length_key(text)

    def encode(self, text: str, arrange: Arrange | None = None, length: int = 0) -> Tokens:
        """Each chunk has its own BOS and EOS. Chunks past the text's end are the empty caption."""
        pieces = [ids[: self.limit] for ids in self.pieces(text, arrange)]
        chunks = max(length // (CHUNK + 2), self._chunks_for(max(map(len, pieces))))
        ids = [
            [_clip_row(tokenizer, piece[n * CHUNK : (n + 1) * CHUNK], CHUNK + 2) for n in range(chunks)]
            for piece, tokenizer in zip(pieces, self._tokenizers, strict=True)
        ]
        return Tokens(np.array(ids, np.int64), np.array([min(len(piece), CHUNK) + 1 for piece in pieces]))


class ClipAndT5(TextSpec):
    """T5 at a fixed length, and one chunk of CLIP for the pooled embedding."""

    def __init__(self, model: BaseModelInfo, recipe: Recipe) -> None:
        super().__init__(model, recipe)
        self.limit -= 1  # EOS takes one place

    @functools.cached_property
    def _tokenizers(self) -> tuple[Tokenizer, Tokenizer]:
        return _clip_tokenizer(self._folders[0]), saved_tokenizer(self._folders[1])

    @property
    def rules(self) -> dict[str, Any]:
        return {"max_tokens": self._recipe.captions.max_tokens}

    @property
    def width(self) -> int:
        return self._model.components["text_encoder_2"].config["d_model"]

    def count(self, text: str) -> int:
        return len(self._tokenizers[1].encode(text).ids) - 1

    def length(self, text: str) -> int:
        return self.limit + 1

    def length_key(self, text: str) -> int:
        return 1

    def encode(self, text: str, arrange: Arrange | None = None, length: int = 0) -> Tokens:
        clip, t5 = self._tokenizers
        short, (*words, eos) = clip.encode(text).ids[:CHUNK], t5.encode(text).ids
        words, width = words[: self.limit], max(self.limit + 1, CHUNK + 2)
        row = [*words, eos, *[t5.token_to_id("<pad>") or 0] * (width - len(words) - 1)]
        ids = np.array([[_clip_row(clip, short, width)], [row]], np.int64)
        return Tokens(ids, np.array([len(short) + 1, len(words)]))


class TemplatedText(TextSpec):
    """One language model, on the caption inside a template. Only real tokens are cached."""

    padding = "mask"
    template = "{caption}"
    multiple = 32
    """Batches are padded to a multiple of this."""

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer:
        return saved_tokenizer(self._folders[0])

    @property
    def rules(self) -> dict[str, Any]:
        return {"template": self.template, "max_tokens": self.limit}

    def _ids(self, text: str) -> list[int]:
        return self._tokenizer.encode(self.template.replace("{caption}", text)).ids

    def count(self, text: str) -> int:
        return len(self._ids(text))

    def length(self, text: str) -> int:
        return min(self.count(text), self.limit)

    def padded_length(self, length: int) -> int:
        return math.ceil(length / self.multiple) * self.multiple

    def encode(self, text: str, arrange: Arrange | None = None, length: int = 0) -> Tokens:
        ids = self._ids(text)[: self.limit]
        return Tokens(np.array([[ids]], np.int64), np.array([len(ids) - 1]))
