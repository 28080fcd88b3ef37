"""The class words: what a picture may show, by the names that a text encoder is asked about."""

from __future__ import annotations

import functools
from pathlib import Path

import numpy as np

from ...configs.text import tidy


@functools.cache
def class_of_names() -> dict[str, str]:
    """By each name, its class word."""
    found: dict[str, str] = {}
    for line in Path(__file__).with_name("class_words.txt").read_text("utf-8").splitlines():
        if line and not line.startswith("#"):
            word, _, others = line.rpartition(":")
            names = filter(None, [word, *map(tidy, others.split(","))])
            found |= {name: word or name for name in names}
    return found


def with_article(noun: str) -> str:
    if noun.endswith("s") and not noun.endswith(("ss", "us")):
        return noun
    return f"{'an' if noun[0] in 'aeiou' else 'a'} {noun}"


def class_prompts() -> list[str]:
    """One for each name, in their order."""
    return [f"a photo of {with_article(name)}." for name in class_of_names()]


def class_word(cosines: np.ndarray) -> str:
    """`cosines` has one for each of the `class_prompts`."""
    return list(class_of_names().values())[int(cosines.argmax())]
