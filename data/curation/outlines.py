"""Finding the subject with no prompt: it is what the images of a set have in common.

DINOv2's patches say roughly where it is. Segment Anything is given a box around that, and draws outlines.
The thresholds are from half of DreamBooth's subjects; `benchmarks/masks.py` shows the others.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from PIL import Image
from scipy import ndimage

VERSION = 1
_LEAST_OVERLAP = 0.5
_LEAST_AREA, _MOST_AREA = 0.01, 0.9
_SPECK = 0.1  # of the largest part
_CRACK = 3  # pixels


class Doubtful(Exception):
    """The image gets no mask. The message goes on from its path."""


def _unit(vectors: np.ndarray) -> np.ndarray:
    vectors = vectors.astype(np.float32)
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-6)


def _standardised(values: np.ndarray) -> np.ndarray:
    return (values - values.mean()) / max(values.std(), 1e-6)


def subject_scores(own: np.ndarray, others: Sequence[np.ndarray]) -> np.ndarray:
    """A square grid. Each image is given as its class token, followed by its patches."""
    if not others:
        raise Doubtful("has no other image in its set to be compared with")
    own, others = _unit(own), [_unit(other) for other in others]
    matches = np.mean([(own[1:] @ other[1:].T).max(1) for other in others], 0)
    likeness = own[1:] @ np.mean([each[0] for each in (own, *others)], 0)
    side = round((len(own) - 1) ** 0.5)
    return ndimage.gaussian_filter(
        (_standardised(matches) + _standardised(likeness)).reshape(side, side), 0.7
    )


def _otsu(values: np.ndarray) -> float:
    """The threshold that parts them into the two most distinct groups (Otsu 1979)."""
    ordered = np.sort(values, axis=None)
    below = np.arange(1, len(ordered))
    sums, above = np.cumsum(ordered)[:-1], len(ordered) - below
    between = below * above * (sums / below - (ordered.sum() - sums) / above) ** 2
    return float(ordered[between.argmax()])


def _without_specks(region: np.ndarray) -> np.ndarray:
    labels, count = ndimage.label(region)
    sizes = np.bincount(labels.ravel())[1:]
    return np.isin(labels, 1 + np.flatnonzero(sizes >= _SPECK * sizes.max())) if count else region


def rough_region(scores: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Where the scores are high, at that width and height."""
    enlarged = np.asarray(Image.fromarray(scores).resize(size, Image.Resampling.BILINEAR))
    if not (region := _without_specks(enlarged > _otsu(scores))).any():
        raise Doubtful("has no part that stands out")
    return region


def box_around(region: np.ndarray) -> tuple[int, int, int, int]:
    rows, columns = np.nonzero(region)
    return int(columns.min()), int(rows.min()), int(columns.max()) + 1, int(rows.max()) + 1


def _filled(outline: np.ndarray) -> np.ndarray:
    padded = np.pad(outline, _CRACK, "edge")
    closed = ndimage.binary_closing(padded, iterations=_CRACK)[_CRACK:-_CRACK, _CRACK:-_CRACK]
    return ndimage.binary_fill_holes(_without_specks(closed))


def _overlap(first: np.ndarray, second: np.ndarray) -> float:
    return float((first & second).sum() / (first | second).sum())


def chosen_outline(candidates: np.ndarray, region: np.ndarray) -> np.ndarray:
    """The one that agrees most with the rough region."""
    outline = max(map(_filled, candidates), key=lambda each: _overlap(each, region))
    if (overlap := _overlap(outline, region)) < _LEAST_OVERLAP:
        raise Doubtful(f"has no outline that agrees with what the images share (only {overlap:.0%})")
    if not _LEAST_AREA <= outline.mean() <= _MOST_AREA:
        raise Doubtful(f"has a subject that would take {outline.mean():.0%} of it")
    return outline
