"""Judging the sets of a dataset from cached vectors, a part at a time, so that memory stays level."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ...configs.errors import counted
from ...configs.text import tidy
from ...models.text import placeholder_pattern
from ...store.keys import digest
from ..captions import alternatives
from . import mismatches
from .classes import class_of_names, class_word, with_article
from .sets import FEWEST_IMAGES, ImageSet, digests_in, image_sets, references
from .strangers import Subject, find_subject, hold_another_subject

VERSION = 1
STRANGER, MISMATCH = "stranger", "mismatch"
_REFERENCES, _PART, _COMPARED_STRANGERS = 64, 4096, 512
_ONE_CLASS = 0.06  # the most that the set's class word may lie below an image's best, for most images
_LITTLE_VARIETY, _ENOUGH_IMAGES = 0.05, 10

Vectors = Callable[[Sequence[str]], np.ndarray]
"""Gives a row for each key: an image's digest, or a `text_key`."""


class Flag(NamedTuple):
    dataset: int
    path: str
    flag: str
    reason: str
    """It goes on from the path."""


@dataclass
class Findings:
    flags: dict[tuple[int, str], Flag] = field(default_factory=dict)
    """By the item's row and the flag."""
    class_words: list[str | None] = field(default_factory=list)
    """For each set that has enough images; None if it has no one subject."""
    notes: dict[int, list[str]] = field(default_factory=lambda: defaultdict(list))
    """By dataset, one for each of its sets."""


def shown_text(caption: str, trigger: str | None) -> str:
    """What the model reads of a caption. It does not know the trigger's own word."""
    text, rare = alternatives(caption)[0], tidy(trigger or "").partition(" ")[0]
    if rare and rare.lower() not in class_of_names():
        text = re.sub(placeholder_pattern(rare), "", text, flags=re.I)
    return tidy(text).strip(", ")


def text_key(text: str) -> str:
    return digest(f"text {text}".encode())


class Curator:
    def __init__(self, items: pa.Table, trigger: str | None, vectors: Vectors, classes: np.ndarray) -> None:
        """`classes` has the vectors of the class prompts."""
        self._items, self._trigger, self._vectors = items, trigger, vectors
        self._classes, self._digests = classes.astype(np.float32), digests_in(items)
        self._captions = items["caption"].combine_chunks()
        self._names = list(class_of_names())
        self._found = Findings()

    def findings(self, progress: Callable[[int, int], None]) -> Findings:
        done, sets = 0, image_sets(self._items)
        total = sum(len(each.rows) for each in sets)
        for each in sets:
            for judged in self._judge(each):
                progress(done := done + judged, total)
        return self._found

    def _texts(self, rows: np.ndarray) -> list[str]:
        return [shown_text(caption, self._trigger) for caption in self._captions.take(rows).to_pylist()]

    def _image_vectors(self, rows: np.ndarray) -> np.ndarray:
        return self._vectors(self._digests[rows].astype(str).tolist())

    def _flag(self, row: int, flag: str, reason: str) -> None:
        dataset, path = (self._items[name][row].as_py() for name in ("dataset", "path"))
        self._found.flags[row, flag] = Flag(dataset, path, flag, reason)

    def _subject(self, own: ImageSet) -> tuple[Subject, str] | None:
        """With its class word."""
        texts = [self._trigger or "", *self._captions.take(own.rows[:_REFERENCES]).to_pylist()]
        say_style = [bool(re.search(r"\bstyle\b", text.replace("_", " "), re.I)) for text in texts]
        if say_style[0] or np.mean(say_style[1:]) > 0.5:
            return None
        if not (subject := find_subject(self._vectors(references(self._digests[own.rows], _REFERENCES)))):
            return None
        cosines = subject.vectors @ self._classes.T
        gaps = cosines.max(1) - cosines[:, cosines.mean(0).argmax()]
        return (subject, class_word(cosines.mean(0))) if np.quantile(gaps, 0.75) <= _ONE_CLASS else None

    def _judge(self, own: ImageSet) -> Iterator[int]:
        """Yields the number of images in each part that it has been through."""
        subject, word = self._subject(own) or (None, None)
        strangers: dict[int, str] = {}
        for start in range(0, len(own.rows), _PART):
            vectors = self._image_vectors(rows := own.rows[start : start + _PART])
            classes = vectors @ self._classes.T
            self._check_captions(rows, vectors, classes)
            if subject and word:
                distances = subject.distances(vectors)
                for index in np.flatnonzero(distances > subject.limit):
                    seen = class_word(classes[index])
                    strangers[int(rows[index])] = _stranger_reason(seen, word, distances[index], subject)
            yield len(rows)
        if subject and strangers:
            compared = sorted({self._digests[row].decode() for row in strangers})[:_COMPARED_STRANGERS]
            if hold_another_subject(self._vectors(compared), subject, len(strangers) / len(own.rows)):
                subject, word, strangers = None, None, {}
        for row, reason in strangers.items():
            self._flag(row, STRANGER, reason)
        if (count := len(np.unique(self._digests[own.rows]))) >= FEWEST_IMAGES:
            self._found.class_words.append(word)
        count -= len({self._digests[row] for row in strangers})
        self._found.notes[own.dataset].append(_set_note(own, subject, word, count))

    def _check_captions(self, rows: np.ndarray, vectors: np.ndarray, classes: np.ndarray) -> None:
        texts = self._texts(rows)
        if not (captioned := [index for index, text in enumerate(texts) if text]):
            return
        cosines = np.full(len(rows), np.inf)
        text_vectors = self._vectors([text_key(texts[index]) for index in captioned])
        cosines[captioned] = (vectors[captioned] * text_vectors).sum(1)
        usual = float(np.median(cosines[captioned]))
        for index in np.flatnonzero(mismatches.fits_badly(cosines, classes)):
            named = mismatches.named_in(texts[index])
            if mismatches.is_mismatch(named, cosines[index], classes[index], usual):
                seen = with_article(class_word(classes[index]))
                said = "is about something else"
                if named.subject is not None:
                    said = f"names {with_article(self._names[named.subject])}"
                self._flag(int(rows[index]), MISMATCH, f"looks like {seen}, but its caption {said}")


def _stranger_reason(seen: str, word: str, distance: float, subject: Subject) -> str:
    what = f"another {word} than the others show"
    if seen != word:
        what = f"{with_article(seen)}, and the others like {with_article(word)}"
    return (
        f"looks like {what} (its likeness to them is {1 - distance:.2f}; theirs is {1 - subject.usual:.2f})"
    )


def _set_note(own: ImageSet, subject: Subject | None, word: str | None, count: int) -> str:
    """What the set shows, and what it lacks."""
    images = counted(count, "different image")
    if count < FEWEST_IMAGES and not subject:
        return f"{own.name} has only {images}, which is too few to tell a stranger."
    if not (subject and word):
        return f"{own.name} shows a style or several subjects, so none of its {images} counts as a stranger."
    lines = [f"{own.name} shows {with_article(word)} in {images}."]
    if subject.usual < _LITTLE_VARIETY:
        lines.append(
            "They lack variety, so their background and pose will be learned too. "
            "Add some from other places, sides and distances."
        )
    elif count < _ENOUGH_IMAGES:
        lines.append(f"That is few; {_ENOUGH_IMAGES} to 30 give a more flexible result.")
    return " ".join(lines)
