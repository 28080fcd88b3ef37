"""Curves as coordinates for the report's inline SVG."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import Image, ImageDraw, ImageFont

WIDTH, HEIGHT = 440, 170
_POINTS = 120


def series(metrics: pa.Table, name: str) -> list[tuple[float, float]]:
    """(step, value), as means over stretches of steps if there are many."""
    if name not in metrics.column_names:
        return []
    known = metrics.select(["step", name]).drop_null()
    if not len(known):
        return []
    pairs = np.stack([column.to_numpy().astype(float) for column in known.columns], axis=1)
    parts = np.array_split(pairs, len(pairs) if len(pairs) < 40 else min(_POINTS, len(pairs) // 8))
    return [(float(part[:, 0].mean()), float(part[:, 1].mean())) for part in parts]


def _ticks(low: float, high: float) -> list[float]:
    rough = (high - low) / 4
    size = 10 ** math.floor(math.log10(rough))
    size *= next(factor for factor in (1, 2, 5, 10) if factor * size >= rough)
    return [n * size for n in range(math.floor(low / size), math.ceil(high / size) + 1)]


def chart(
    title: str, points: Sequence[tuple[float, float]], steps: int, marked: int, base: float | None = None
) -> dict[str, Any]:
    values = [value for _, value in points] + ([] if base is None else [base])
    pad = max(abs(max(values)) * 1e-3, 1e-12) * (max(values) - min(values) < abs(max(values)) * 1e-3 + 1e-12)
    ticks = _ticks(min(values) - pad, max(values) + pad)

    def x(step: float) -> float:
        return round(WIDTH * step / steps, 1)

    def y(value: float) -> float:
        return round(HEIGHT * (ticks[-1] - value) / (ticks[-1] - ticks[0]), 1)

    return {
        "title": title,
        "points": [(x(step), y(value)) for step, value in points],
        "y_ticks": [(y(tick), f"{tick:.4g}") for tick in ticks],
        "x_ticks": [
            (x(tick), f"{tick:,.0f}") for tick in _ticks(0, steps) if tick <= steps and tick == int(tick)
        ],
        "base": None if base is None else y(base),
        "marked": x(marked),
    }


def picture(title: str, points: Sequence[tuple[float, float]]) -> np.ndarray:
    """The same curve as pixels, for a place that shows no SVG."""
    drawn = chart(title, points, max(1, round(points[-1][0])), 0)
    left, top = 60, 30
    image = Image.new("RGB", (WIDTH + 80, HEIGHT + 55), "white")
    pen, font = ImageDraw.Draw(image), ImageFont.load_default(12)
    pen.text((left, 6), title, "black", font)
    for y, text in drawn["y_ticks"]:
        pen.line([(left, top + y), (left + WIDTH, top + y)], "#d9dde2")
        pen.text((left - 6, top + y), text, "#606770", font, anchor="rm")
    for x, text in drawn["x_ticks"]:
        pen.text((left + x, top + HEIGHT + 6), text, "#606770", font, anchor="mt")
    pen.line([(left + x, top + y) for x, y in drawn["points"]], "#0b62d6", 2)
    return np.asarray(image)
