"""Taking turns on this machine's GPUs: a worker holds one for as long as it has a model on it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence

from filelock import FileLock, Timeout

from ...store.local_cache import cache_home

_POLL_SECONDS = 0.5


def _lock(name: str) -> FileLock:
    return FileLock(cache_home() / "gpus" / f"{name}.lock")


def _acquire(lock: FileLock, waiting: Callable[[], None]) -> None:
    while not lock.is_locked:
        try:
            lock.acquire(_POLL_SECONDS)
        except Timeout:
            waiting()


class GpuLock:
    """The system releases these locks when their process ends, however it ends."""

    def __init__(self) -> None:
        self._held: dict[str, FileLock] = {}

    def take(self, gpus: Sequence[str], waiting: Callable[[], None]) -> None:
        """`waiting` is called while another process has one of them, and raises to give up."""
        for name in sorted(set(gpus) - self._held.keys()):  # in one order, or two could wait for each other
            # Whoever waits holds a second lock, by which the holder knows of it.
            with contextlib.ExitStack() as stack:
                _acquire(queue := _lock(f"{name}-next"), waiting)
                stack.callback(queue.release)
                _acquire(lock := _lock(name), waiting)
            self._held[name] = lock

    @property
    def is_wanted(self) -> bool:
        """Whether another process waits for a GPU that this one holds."""
        try:
            for name in self._held:
                with _lock(f"{name}-next").acquire(0):
                    pass
        except Timeout:
            return True
        return False

    def release(self) -> None:
        while self._held:
            self._held.popitem()[1].release()
