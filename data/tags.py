"""A tagger's answers: how they are cached, and which of them make the caption."""

from __future__ import annotations

import fnmatch
import json
import re
from collections.abc import Iterable
from typing import NamedTuple

from ..configs.data import Autocaption
from ..configs.text import tidy
from ..store.packs import Arrays
from .autocaption import as_entry, from_entry

VERSION = 1
_GENERAL, _CHARACTER = 0, 4  # Danbooru's categories. Ratings, in 9, are no description


class Tag(NamedTuple):
    name: str
    category: int
    confidence: float


def tags_entry(tags: Iterable[Tag]) -> Arrays:
    """With their confidences, so that another threshold costs no pass."""
    return as_entry(json.dumps([(name, category, round(value, 4)) for name, category, value in tags]))


def _spelled(name: str) -> str:
    """With spaces, as models are prompted. A face such as `^_^` or `o_o` keeps its underscore."""
    return tidy(name.replace("_", " ") if re.search(r"[^\W_]{2}", name) else name)


def caption_of_tags(entry: Arrays, settings: Autocaption) -> str:
    """Characters first, and then the surest tags."""
    thresholds = {_CHARACTER: settings.character_threshold, _GENERAL: settings.tag_threshold}
    tags = [Tag(*row) for row in json.loads(from_entry(entry))]
    sure = [tag for tag in tags if tag.confidence > thresholds.get(tag.category, 1)]
    names = [_spelled(tag.name) for tag in sorted(sure, key=lambda tag: (-tag.category, -tag.confidence))]
    # Users paste lists with commas, and with the backslashes that prompts need.
    given = (part for text in settings.exclude_tags for part in re.sub(r"\\(?=[()])", "", text).split(","))
    patterns = [_spelled(part).lower() for part in given]
    return ", ".join(
        name
        for name in names
        if not any(name.lower() == each or fnmatch.fnmatchcase(name.lower(), each) for each in patterns)
    )
