"""Loss curves, for the report and for Prefect's artifacts."""

from __future__ import annotations

import base64
import io
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

_INK, _ACCENT = "#7d8590", "#2f81f7"  # legible on light and dark pages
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


def chart_url(
    title: str,
    points: Sequence[tuple[float, float]],
    marked: int,
    base: float | None = None,
    kind: str = "svg",
) -> str:
    """A curve by step as a `data:` URL, with guides at the `marked` step and at the base model's value."""
    from matplotlib.figure import Figure  # not pyplot, which would look for a display
    from matplotlib.ticker import MaxNLocator

    figure, file = Figure(figsize=(5.4, 2.3)), io.BytesIO()
    axes = figure.add_axes((0.14, 0.12, 0.82, 0.75))
    axes.plot(*zip(*points, strict=True), color=_ACCENT, marker="o" if len(points) < 25 else "", markersize=4)
    axes.axvline(marked, color=_INK, linestyle="--", linewidth=1)
    if base is not None:
        axes.axhline(base, color=_INK, linestyle="--", linewidth=1)
        axes.text(
            0.97,
            base,
            "base model",
            color=_INK,
            size=9,
            ha="right",
            va="top",
            transform=axes.get_yaxis_transform(),
        )
    axes.set_title(title, loc="left", color=_INK, size=11, y=1)
    axes.set_xlim(left=0)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.yaxis.set_major_locator(MaxNLocator(4))
    axes.yaxis.set_major_formatter("{x:.4g}")
    axes.tick_params(colors=_INK, labelsize=9, length=0)
    axes.grid(axis="y", color=_INK, alpha=0.25)
    axes.spines[:].set_visible(False)
    figure.savefig(file, format=kind, transparent=True)
    return f"data:image/{kind}{'+xml' * (kind == 'svg')};base64,{base64.b64encode(file.getvalue()).decode()}"
