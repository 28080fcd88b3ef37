"""The loss of a run that is going on, in bounded memory."""

from __future__ import annotations

from statistics import fmean

from ...store.events import Step

_POINTS = 120


class LossCurve:
    """Means over stretches of steps, which double in length whenever there are too many."""

    def __init__(self) -> None:
        self._means: list[tuple[float, float]] = []
        self._open: list[tuple[float, float]] = []
        self._stretch = 1

    def add(self, event: Step) -> None:
        self._open.append((event.step, event.loss))
        if len(self._open) == self._stretch:
            self._means, self._open = [*self._means, _mean(self._open)], []
        if len(self._means) == 2 * _POINTS:
            self._means = [_mean(self._means[first : first + 2]) for first in range(0, 2 * _POINTS, 2)]
            self._stretch *= 2

    def points(self, most: int = _POINTS) -> list[tuple[float, float]]:
        """(step, loss), as so many means at most."""
        means = self._means
        count = min(most, len(means))
        return [_mean(means[n * len(means) // count : (n + 1) * len(means) // count]) for n in range(count)]


def _mean(points: list[tuple[float, float]]) -> tuple[float, float]:
    return fmean(step for step, _ in points), fmean(loss for _, loss in points)
