"""Generated masks, as items carry them. An outline is small enough to take the place of a file's name."""

from __future__ import annotations

import base64
import io

import numpy as np
from PIL import Image
from scipy import ndimage

VERSION = 1
GENERATED = "generated:"
SIDE = 256
"""An outline's longer side, in pixels."""
_GROWTH, _SOFTNESS = 0.025, 0.01  # of that side. To hide a part of the subject is worse than to show a rim


def outline_png(outline: np.ndarray) -> bytes:
    Image.fromarray(outline).save(buffer := io.BytesIO(), "PNG", optimize=True)
    return buffer.getvalue()


def mask_blob(png: bytes, background: float) -> str:
    return f"{GENERATED}{VERSION}:{background}:{base64.b64encode(png).decode()}"


def loss_weights(blob: str) -> np.ndarray:
    """The outline grown and softened, over the background's weight. As uint8 [H, W]."""
    *_, background, data = blob.split(":")
    outline = np.asarray(Image.open(io.BytesIO(base64.b64decode(data))), bool)
    distance = ndimage.distance_transform_edt(~outline) / SIDE
    # All of the outline keeps its full weight, and the slope begins outside it.
    inside = np.clip((_GROWTH - distance) / (2 * _SOFTNESS) + 0.5, 0, 1)
    return (255 * (inside + (1 - inside) * float(background))).round().astype(np.uint8)
