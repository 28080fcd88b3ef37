"""Leases, so that two runs which want the same result make it once.

A lease is a numbered file, created exclusively. The highest number counts, until it expires or is released.
Results are keyed by content, so a lease that fails costs repeated work and never a wrong result.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import socket
import time
from collections.abc import Callable, Iterator

import psutil

from .background import heartbeat
from .folder import Folder
from .keys import key_of

SECONDS = 60.0
_POLL_SECONDS = 1.0


class LeaseLost(RuntimeError):
    """Another run took this one for dead. A retry waits for it, and then finds its result."""


@functools.cache
def this_host() -> str:
    """Containers can share a host name and still number their processes apart."""
    with contextlib.suppress(OSError):
        return key_of([socket.gethostname(), os.readlink("/proc/self/ns/pid")])
    return key_of(socket.gethostname())


def has_died(host: str, pid: int) -> bool:
    """Known only for a process on this machine; the others have to expire."""
    try:
        return host == this_host() and psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.Error as error:
        return isinstance(error, psutil.NoSuchProcess)


class Lease:
    def __init__(self, home: Folder, name: str) -> None:
        self._home, self._folder = home, f"leases/{name}"
        self._file = ""

    def _newest(self) -> tuple[int, float]:
        """The newest lease's number, and when it was written."""
        files = self._home.walk(self._folder, skip=lambda name: name.startswith("."))
        numbered = ((int(name.rpartition("/")[2]), stat.modified) for name, stat in files.items())
        return max(numbered, default=(0, 0))

    def _is_free(self, number: int, written: float) -> bool:
        if not number:
            return True
        try:
            holder = json.loads(self._home.read(f"{self._folder}/{number}"))
            return holder["expires"] < time.time() or has_died(holder["host"], holder["pid"])
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            # Perhaps it is being written this instant.
            return written + min(SECONDS, 5) < time.time()

    def _content(self, seconds: float) -> bytes:
        return json.dumps(
            {"expires": time.time() + seconds, "host": this_host(), "pid": os.getpid()}
        ).encode()

    def _take(self) -> bool:
        number, written = self._newest()
        self._file = f"{self._folder}/{number + 1}"
        return self._is_free(number, written) and self._home.create(self._file, self._content(SECONDS))

    def wait_until_free(self, waiting: Callable[[], None]) -> None:
        while not self._is_free(*self._newest()):
            waiting()
            time.sleep(_POLL_SECONDS)

    def remove(self) -> None:
        """After it was held, to leave no file behind."""
        self._home.remove(self._file)

    def confirm(self) -> None:
        if f"{self._folder}/{self._newest()[0]}" != self._file:
            raise LeaseLost("another run has taken over this stage")

    @contextlib.contextmanager
    def held(self, waiting: Callable[[], None]) -> Iterator[None]:
        while not self._take():
            waiting()
            time.sleep(_POLL_SECONDS)
        try:
            with heartbeat(lambda: self._home.write(self._file, self._content(SECONDS)), SECONDS / 6):
                yield
        finally:
            with contextlib.suppress(Exception):
                self._home.write(self._file, self._content(-SECONDS))
