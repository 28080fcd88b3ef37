"""Many images in one grid, with labels."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

_GAP, _LINE = 4, 20


def image_grid(
    rows: Sequence[Sequence[np.ndarray]],
    cell: int,
    *,
    title: str = "",
    heads: Sequence[str] = (),
    labels: Sequence[Sequence[str]] = (),
) -> np.ndarray:
    """Lay images out in rows, with a `title` or `heads` above and `labels` under each row or each cell."""
    columns = max(map(len, rows))
    top = _LINE if heads or title else 0
    pitch = cell + _GAP
    drop = pitch + (_LINE if labels else 0)
    canvas = Image.new("RGB", (_GAP + columns * pitch, top + _GAP + len(rows) * drop), "#202124")
    pen, font = ImageDraw.Draw(canvas), ImageFont.load_default(13)

    def write(text: str, column: int, y: int, width: int) -> None:
        text = " ".join(text.split())[:400]
        if pen.textlength(text, font) > width:
            while text and pen.textlength(f"{text}...", font) > width:
                text = text[:-1]
            text += "..."
        pen.text((_GAP + column * pitch, y), text, "#e8eaed", font)

    write(title, 0, _GAP, columns * pitch - _GAP)
    for column, head in enumerate(heads):
        write(head, column, _GAP, cell)
    for number, row in enumerate(rows):
        y = top + _GAP + number * drop
        for column, pixels in enumerate(row):
            image = Image.fromarray(pixels)
            image.thumbnail((cell, cell), Image.Resampling.LANCZOS)
            canvas.paste(
                image, (_GAP + column * pitch + (cell - image.width) // 2, y + (cell - image.height) // 2)
            )
        texts = labels[number] if labels else ()
        for column, text in enumerate(texts):
            write(text, column, y + cell + 2, cell if len(texts) > 1 else len(row) * pitch - _GAP)
    return np.asarray(canvas)


def side_by_side(images: Sequence[np.ndarray]) -> np.ndarray:
    """At the last one's height, with a white line between."""
    *others, last = images
    parts, height = [], len(last)
    for pixels in others:
        width = max(1, pixels.shape[1] * height // len(pixels))
        parts.append(np.asarray(Image.fromarray(pixels).resize((width, height), Image.Resampling.LANCZOS)))
        parts.append(np.full((height, 1 + height // 50, 3), 255, np.uint8))
    return np.hstack([*parts, last])
