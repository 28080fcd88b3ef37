"""Likeness in colours, which needs no model. DINOv2's features hardly tell a red thing from a blue one."""

from __future__ import annotations

import numpy as np
from PIL import Image

_LEVELS, _SIDE = 4, 64


def color_features(pixels: np.ndarray) -> np.ndarray:
    """The root of a soft RGB histogram. The product of two is their Bhattacharyya coefficient."""
    small = np.asarray(Image.fromarray(pixels).resize((_SIDE, _SIDE), Image.Resampling.BOX)).reshape(-1, 3)
    weights = np.maximum(0, 1 - abs(small[..., None] / 255 * (_LEVELS - 1) - np.arange(_LEVELS)))
    return np.sqrt(np.einsum("nr,ng,nb->rgb", *weights.transpose(1, 0, 2)).ravel() / len(small))
