"""Where a job's time goes. Needs no torch."""

from __future__ import annotations

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextvars import ContextVar

START_UP, OTHER = "start-up", "other"
_ORDER = (
    *(
        START_UP,
        "loading",
        "class images",
        "scanning",
        "captioning",
        "curating",
        "masking",
        "caching",
        "checks",
        "autotuning",
    ),
    *("steps", "previews", "evaluation", "export", OTHER),
)


class _Stopwatch:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self.open: list[str] = []
        self._since = 0.0

    def lap(self) -> None:
        since, self._since = self._since, time.perf_counter()
        if self.open:
            self.seconds[self.open[-1]] += self._since - since


# A thread that works in the background starts without one, and so counts nothing twice.
_stopwatch: ContextVar[_Stopwatch | None] = ContextVar("stopwatch", default=None)


@contextlib.contextmanager
def timed(activity: str) -> Iterator[None]:
    """Count the time inside towards the activity, but for that of the activities nested in it."""
    stopwatch = _stopwatch.get() or _Stopwatch()
    stopwatch.lap()
    stopwatch.open.append(activity)
    try:
        yield
    finally:
        stopwatch.lap()
        stopwatch.open.pop()


def reassign(seconds: Mapping[str, float]) -> None:
    """Another process has spent part of the open activity's time on these."""
    if stopwatch := _stopwatch.get():
        for activity, own in seconds.items():
            stopwatch.seconds[activity] += own
            stopwatch.seconds[stopwatch.open[-1]] -= own


@contextlib.contextmanager
def recording(rest: str) -> Iterator[dict[str, float]]:
    """Yields what has each activity's seconds in the end. All that is not timed counts towards `rest`."""
    token, found = _stopwatch.set(stopwatch := _Stopwatch()), dict[str, float]()
    try:
        with timed(rest):
            yield found
    finally:
        found.update({name: seconds for name, seconds in stopwatch.seconds.items() if seconds > 0})
        _stopwatch.reset(token)


def in_order(seconds: Mapping[str, float]) -> dict[str, float]:
    return {activity: seconds[activity] for activity in _ORDER if seconds.get(activity, 0) > 0}
