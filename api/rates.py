"""The pace of a count, from which the time left follows."""

from __future__ import annotations


class RateMeter:
    """Counts per second, since the count first rose. Until then models load, and graphs are captured."""

    def __init__(self) -> None:
        self._start: tuple[float, int, str] | None = None
        self._has_risen = False

    def rate(self, counted: str, done: int, now: float) -> float | None:
        """It starts again when something else is `counted`."""
        if self._start is None or counted != self._start[2] or done < self._start[1]:
            self._start, self._has_risen = (now, done, counted), False
        elif done > self._start[1] and not self._has_risen:
            self._start, self._has_risen = (now, done, counted), True
        began, first, _ = self._start
        return (done - first) / (now - began) if now > began else None
