"""What a captioning model is shown, and how its answers are cached."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from ..configs.text import tidy
from ..store.packs import Arrays
from .cache_entries import scanned_bytes
from .images import decode_image
from .readers.source import Source

VERSION = 1
_SIDE = 1024
_MAX_CHARACTERS = 10_000


class Uncaptioned(NamedTuple):
    dataset: int
    path: str
    image: str
    image_blob: str

    def picture(self, sources: Sequence[Source]) -> Image.Image:
        image = decode_image(scanned_bytes(sources[self.dataset], self.image_blob, self.image), "#ffffff")
        image.thumbnail((_SIDE, _SIDE), Image.Resampling.LANCZOS)
        return image


def cleaned(answer: str, *, is_cut: bool) -> str:
    """One line, without a reasoning model's thoughts, or a last sentence that the token limit has cut."""
    answer = re.sub(r"<think>.*?(</think>|$)", "", answer[: 10 * _MAX_CHARACTERS], flags=re.DOTALL)
    text = tidy(re.sub("[\0-\x1f\x7f-\x9f\ud800-\ue000]", " ", answer))[:_MAX_CHARACTERS]
    return text[: text.rindex(". ") + 1] if is_cut and ". " in text and text[-1] != "." else text


def as_entry(caption: str) -> Arrays:
    return {"text": np.frombuffer(caption.encode(), np.uint8)}


def from_entry(entry: Arrays) -> str:
    return entry["text"].tobytes().decode()
