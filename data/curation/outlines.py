"""Finding the subject with no prompt: it is what the images of a set have in common.

DINOv2's patches say roughly where it is. Segment Anything is given a box around that, and draws outlines.
The thresholds are from half of DreamBooth's subjects; `benchmarks/masks.py` shows the others.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image
from scipy import ndimage

VERSION = 1
_LEAST_OVERLAP = 0.5
_LEAST_MATCH = 0.5  # the mean cosine of its patches with their nearest in each other image
_RIDGE = 10
_LEAST_AREA, _MOST_AREA = 0.01, 0.9
_SPECK = 0.1  # of the largest part
_CRACK, _BLUR = 3, 6  # pixels: of gaps that are closed, and by which the rough region may be too wide


class Doubtful(Exception):
    """The image gets no mask. The message goes on from its path."""


def _unit(vectors: np.ndarray) -> np.ndarray:
    vectors = vectors.astype(np.float32)
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-6)


def _standardised(values: np.ndarray) -> np.ndarray:
    return (values - values.mean()) / max(values.std(), 1e-6)


def _smoothed(scores: np.ndarray) -> np.ndarray:
    return ndimage.gaussian_filter(scores.reshape(-1, math.isqrt(len(scores))), 0.7)


def subject_scores(own: np.ndarray, others: Sequence[np.ndarray]) -> np.ndarray:
    """A square grid. Each image is given as its class token, followed by its patches."""
    if not others:
        raise Doubtful("has no other image in its set to be compared with")
    everyone, side = [_unit(each) for each in (own, *others)], math.isqrt(len(own) - 1)
    patches, is_rim = everyone[0][1:], np.pad(np.zeros((side - 2,) * 2, bool), 1, constant_values=1).ravel()
    matches = np.mean([(patches @ other[1:].T).max(1) for other in everyone[1:]], 0)
    signs = (
        matches,
        patches @ np.mean([each[0] for each in everyone], 0),
        # The images may share their background too. What tells it apart is that it reaches their rims.
        -patches @ np.mean([each[1:][is_rim] for each in everyone], (0, 1)),
        -np.quantile(patches @ patches[is_rim].T, 0.6, axis=1),
    )
    first = _smoothed(np.sum(list(map(_standardised, signs)), 0)).ravel()
    if not (is_high := first > _otsu(first)).any():
        raise Doubtful("has no part that stands out")
    if matches[is_high].mean() < _LEAST_MATCH:
        raise Doubtful("shows nothing that the other images share")
    # A ridge regression on that guess takes in the parts that are like it, such as feet and tails.
    centred = patches - patches.mean(0)
    gram = centred.T @ centred + _RIDGE * np.eye(centred.shape[1])
    return _smoothed(centred @ np.linalg.solve(gram, centred.T @ (is_high - is_high.mean()))).astype(
        np.float32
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


def _overlap(outline: np.ndarray, region: np.ndarray) -> float:
    grown = ndimage.binary_dilation(outline, iterations=_BLUR)
    return float((grown & region).sum() / (grown | region).sum())


def chosen_outline(candidates: np.ndarray, region: np.ndarray) -> np.ndarray:
    """The one that agrees most with the rough region, and any part well inside that which it has missed."""
    outline = max(map(_filled, candidates), key=lambda each: _overlap(each, region))
    if (overlap := _overlap(outline, region)) < _LEAST_OVERLAP:
        raise Doubtful(f"has no outline that agrees with what the images share (only {overlap:.0%})")
    if not _LEAST_AREA <= outline.mean() <= _MOST_AREA:
        raise Doubtful(f"has a subject that would take {outline.mean():.0%} of it")
    return _filled(outline | ndimage.binary_erosion(region, iterations=_BLUR, border_value=1))
