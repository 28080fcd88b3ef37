"""Loss curves, for the report and for Prefect's artifacts."""

from __future__ import annotations

import base64
import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

_INK, _ACCENT = "#7d8590", "#2f81f7"  # legible on light and dark pages
COLOURS = (_ACCENT, "#e3742f", "#2da44e", "#bf5ae0", "#d4a72c", "#e5534b", "#1b9aaa", _INK)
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


def _axes() -> Any:
    from matplotlib.figure import Figure  # not pyplot, which would look for a display

    return Figure(figsize=(5.4, 2.3)).add_axes((0.14, 0.12, 0.82, 0.75))


def curves_url(title: str, curves: Mapping[int, Sequence[tuple[float, float]]]) -> str:
    """Several runs' curves as a `data:` URL, each in the colour of its number."""
    axes = _axes()
    for number, points in curves.items():
        colour, marker = COLOURS[number % len(COLOURS)], "o" if len(points) < 25 else ""
        axes.plot(*zip(*points, strict=True), color=colour, marker=marker, markersize=3, linewidth=1.3)
    values = [value for points in curves.values() for _, value in points]
    if 0 < 20 * min(values) < max(values):  # a run that diverged would flatten the others
        axes.set_yscale("log")
    return _url(axes, title, "svg")


def chart_url(
    title: str,
    points: Sequence[tuple[float, float]],
    marked: int,
    base: float | None = None,
    kind: str = "svg",
) -> str:
    """A curve by step as a `data:` URL, with guides at the `marked` step and at the base model's value."""
    axes = _axes()
    axes.plot(*zip(*points, strict=True), color=_ACCENT, marker="o" if len(points) < 25 else "", markersize=4)
    axes.axvline(marked, color=_INK, linestyle="--", linewidth=1)
    if base is not None:
        axes.axhline(base, color=_INK, linestyle="--", linewidth=1)
        axes.text(
            0.75,
            base,
            "base model",
            color=_INK,
            size=9,
            ha="right",
            va="top",
            transform=axes.get_yaxis_transform(),
        )
    return _url(axes, title, kind)


def _url(axes: Any, title: str, kind: str) -> str:
    from matplotlib.ticker import MaxNLocator

    axes.set_title(title, loc="left", color=_INK, size=11, y=1)
    axes.set_xlim(left=0)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    if axes.get_yscale() == "linear":
        axes.yaxis.set_major_locator(MaxNLocator(4))
    axes.minorticks_off()
    axes.yaxis.set_major_formatter("{x:.4g}")
    axes.tick_params(colors=_INK, labelsize=9, length=0)
    axes.grid(axis="y", color=_INK, alpha=0.25)
    axes.spines[:].set_visible(False)
    axes.figure.savefig(file := io.BytesIO(), format=kind, transparent=True)
    subtype = "svg+xml" if kind == "svg" else kind
    return f"data:image/{subtype};base64,{base64.b64encode(file.getvalue()).decode()}"
