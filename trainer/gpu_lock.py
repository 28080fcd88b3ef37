"""Taking turns on this machine's GPUs. The system releases these locks when a process ends, however it ends.

A run holds a GPU's `turn` from its first model to its last, and its `memory` while it has a model there.
Brief work, such as `sample`, asks for the memory alone, and training pauses to lend it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path

from filelock import FileLock, Timeout

from ..store.local_cache import cache_home

_POLL_SECONDS = 0.5


def _file(name: str) -> Path:
    return cache_home() / "gpus" / name


def _acquire(name: str, waiting: Callable[[], None]) -> FileLock:
    lock = FileLock(_file(f"{name}.lock"))
    while not lock.is_locked:
        try:
            lock.acquire(_POLL_SECONDS)
        except Timeout:
            waiting()
    return lock


def _is_awaited(name: str) -> bool:
    try:
        with FileLock(_file(f"{name}-next.lock"), timeout=0):
            return False
    except Timeout:
        return True


class GpuLock:
    def __init__(self) -> None:
        self._held: dict[str, FileLock] = {}

    def take(
        self, gpus: Sequence[str], holder: str, waiting: Callable[[str], None], *, borrows: bool = False
    ) -> None:
        """`waiting` is called with the name of whoever has one of them, and raises to give up."""
        for part in ("memory",) if borrows else ("turn", "memory"):
            for gpu in sorted(gpus):  # in one order, or two could wait for each other
                if (name := f"{gpu}-{part}") not in self._held:
                    self._take(name, holder, waiting)

    def _take(self, name: str, holder: str, waiting: Callable[[str], None]) -> None:
        def wait() -> None:
            other = ""
            with contextlib.suppress(FileNotFoundError):
                other = _file(name).read_text("utf-8", errors="replace")
            waiting(other or "Another run")

        queue = _acquire(f"{name}-next", wait)  # by which the holder knows that someone waits
        try:
            self._held[name] = _acquire(name, wait)
            _file(name).write_text(holder, "utf-8")
        finally:
            queue.release()

    @property
    def is_wanted(self) -> bool:
        """Whether another process waits for a GPU that this one holds."""
        return any(map(_is_awaited, self._held))

    @property
    def is_asked_to_lend(self) -> bool:
        return any(_is_awaited(name) for name in self._held if name.endswith("memory"))

    def release(self, *, keeps_turn: bool = False) -> None:
        for name in list(self._held):
            if not (keeps_turn and name.endswith("turn")):
                self._held.pop(name).release()
