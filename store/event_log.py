"""A run's events as lines of JSON, in numbered segments, since S3 cannot append.

Every segment but the last has `SEGMENT` events, so an event's number says where it lies. The last is
replaced as it grows. Readers therefore see whole lines only, and all see the same ones.
"""

from __future__ import annotations

import contextlib
import json
import threading
from collections.abc import Iterator

from .events import EVENTS, Event
from .folder import Folder

SEGMENT = 500


def _segment(log: str, number: int) -> str:
    return f"{log}/{number:08d}.jsonl"


class EventWriter:
    def __init__(self, folder: Folder, log: str) -> None:
        self._folder, self._log = folder, log
        self._lines: list[bytes] = []
        """From the start of the first segment that is not yet written in full."""
        self._flushing = threading.Lock()
        self.written = 0

    def append(self, event: Event) -> None:
        """It touches no file, so a slow store holds up no run."""
        self._lines.append(json.dumps(vars(event)).encode() + b"\n")

    def flush(self) -> None:
        with self._flushing:
            while len(lines := self._lines[:SEGMENT]) > self.written % SEGMENT:
                number = self.written // SEGMENT
                self._folder.write(_segment(self._log, number), b"".join(lines))
                self.written = number * SEGMENT + len(lines)
                if len(lines) == SEGMENT:
                    del self._lines[:SEGMENT]


class EventReader:
    def __init__(self, folder: Folder, log: str, position: int = 0) -> None:
        self._folder, self._log = folder, log
        self.position = position
        """The number of the next event."""

    def new_events(self) -> Iterator[Event]:
        """Those that have been written since the last call."""
        while True:
            number, start = divmod(self.position, SEGMENT)
            try:
                lines = self._folder.read(_segment(self._log, number)).splitlines()
            except FileNotFoundError:
                return
            for line in lines[start:]:
                self.position += 1
                with contextlib.suppress(ValueError):  # damaged, or of a later release's kind
                    yield EVENTS.validate_python(json.loads(line))
            if len(lines) < SEGMENT:
                return
