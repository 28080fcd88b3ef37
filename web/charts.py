"""The geometry of a line chart, for an SVG that takes the page's colours."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 404, 10, 156


@dataclass(frozen=True)
class Chart:
    lines: list[list[tuple[float, float]]]
    x_ticks: dict[str, float]
    y_ticks: dict[str, float]
    """The place of each label."""


def _ticks(low: float, high: float, least: float = 0) -> list[float]:
    """About four round numbers."""
    rough = max((high - low) / 5, least)
    unit = 10 ** math.floor(math.log10(rough))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    return [number * step for number in range(math.ceil(low / step), math.floor(high / step) + 1)]


def chart(curves: Sequence[Sequence[tuple[float, float]]], steps: int | None = None) -> Chart:
    """The steps run to `steps`, or to the curves' end."""
    curves = [[point for point in points if math.isfinite(point[1])] for points in curves]
    values = [value for points in curves for _, value in points] or [0]
    last = max(1, steps or 0, *(step for points in curves for step, _ in points))
    margin = 0.08 * (max(values) - min(values)) or abs(values[0]) / 10 or 1
    low, high = min(values) - margin, max(values) + margin

    def x(step: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * step / last, 1)

    def y(value: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (value - low) / (high - low), 1)

    return Chart(
        [[(x(step), y(value)) for step, value in points] for points in curves],
        {f"{step:,.0f}": x(step) for step in _ticks(0, last, 1)},
        {f"{value:.4g}": y(value) for value in _ticks(low, high)},
    )
