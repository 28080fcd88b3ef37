"""Noticing steps that have become far slower, as they do when a driver pages VRAM out to the host."""

from __future__ import annotations

_WINDOW = 20  # steps, over which buckets, and steps that overlap on the device, even out
_FACTOR = 3


class SlowdownWatch:
    def __init__(self) -> None:
        self._steps: list[tuple[float, int]] = []
        self._fastest: tuple[float, float] | None = None
        self._has_warned = False

    def warning(self, seconds: float, latents: int) -> str | None:
        """Count a step over so many latents. The first window that is far slower gets a message."""
        self._steps.append((seconds, latents))
        if len(self._steps) < _WINDOW or self._has_warned:
            del self._steps[_WINDOW:]
            return None
        total, size = map(sum, zip(*self._steps, strict=True))
        self._steps = []
        pace = total / max(size, 1), total
        self._fastest = min(self._fastest or pace, pace)
        # Larger images take longer for each step, and smaller ones for each latent. Paging slows both.
        factor = min(now / best for now, best in zip(pace, self._fastest, strict=True))
        if factor < _FACTOR:
            return None
        self._has_warned = True
        return (
            f"Steps have become {factor:.0f} times slower. Another program may have taken VRAM, so that the "
            "driver moves this run's to RAM. Close it, or stop and run again, which plans for what is left."
        )
