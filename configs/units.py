"""Sizes and times as people read them."""

from __future__ import annotations

from rich.filesize import decimal


def size_text(size: float) -> str:
    return decimal(round(size))


def time_text(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes} min {seconds:02d} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60:02d} min"
