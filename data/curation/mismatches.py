"""Captions that do not fit their images, by SigLIP's cosines.

A trigger word alone lowers a right caption's cosine about as much as a wrong subject does. So a caption that
fits badly counts only if the things that it names are not in the image either.
"""

from __future__ import annotations

import functools
import re
from typing import NamedTuple

import numpy as np

from .classes import class_of_names

_GAP = 0.055  # below the best class prompt. Right class words are within 0.045 of it
_GAP_WITHOUT_NAME, _BELOW_OTHERS = 0.1, 0.06
# What follows one of these is the setting, which may well be small in the image.
_END_OF_SUBJECT = re.compile(
    r"\b(?:in|on|at|with|by|near|next|beside|under|behind|inside|against|among|(?!paint|draw)\w{3,}ing)\b"
)


class Named(NamedTuple):
    """The class names in a caption, by their places among the class prompts."""

    subject: int | None
    everything: list[int]


@functools.cache
def _places() -> dict[str, int]:
    places = {name: place for place, name in enumerate(class_of_names())}
    return {name + ending: place for name, place in places.items() for ending in ("es", "s")} | places


def _names_in(text: str) -> list[int]:
    words, places, found = re.findall(r"[\w-]+", text), _places(), []
    while words:
        length = next((n for n in (3, 2, 1) if " ".join(words[:n]) in places), 0)
        found += [places[" ".join(words[:length])]] if length else []
        del words[: length or 1]
    return found


def named_in(caption: str) -> Named:
    text = caption.lower().replace("_", " ").replace(" can see ", " ")
    start = ",".join(text.split(",")[:2])  # the trigger may be a tag of its own
    subjects = _names_in(_END_OF_SUBJECT.split(start, maxsplit=1)[0])
    return Named(subjects[-1] if subjects else None, _names_in(text))


def fits_badly(cosine: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """`cosine` is each image's with its caption, and `classes` has those with the class prompts."""
    return classes.max(-1) - cosine > _GAP


def is_mismatch(named: Named, cosine: float, classes: np.ndarray, usual_cosine: float) -> bool:
    """Of one image whose caption `fits_badly`. `usual_cosine` is that of its set's other captions."""
    best = classes.max()
    if named.everything and best - classes[named.everything].max() <= _GAP:
        return False
    if named.subject is not None:
        return True
    # Its words may be unknown, or of another language. Then it has to be far worse than the others.
    return bool(best - cosine > _GAP_WITHOUT_NAME and usual_cosine - cosine > _BELOW_OTHERS)
