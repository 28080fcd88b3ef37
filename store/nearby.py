"""Copies of a remote store's items on the local disk, up to a size."""

from __future__ import annotations

import contextlib
import os
import threading
import uuid
from pathlib import Path


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "safelight")


class Nearby:
    """Files are named by their checksums, which the reader tests; so any may be lost or damaged."""

    def __init__(self, folder: Path, limit: int) -> None:
        self._folder, self._limit = folder, limit
        self._lock = threading.Lock()
        self._used = self._trim(limit)

    def _path(self, name: str) -> Path:
        return self._folder / name[:2] / name

    def get(self, name: str) -> bytes | None:
        with contextlib.suppress(OSError):
            os.utime(self._path(name))
            return self._path(name).read_bytes()
        return None

    def put(self, name: str, data: bytes) -> None:
        if len(data) > self._limit // 4:
            return
        path = self._path(name)
        aside = path.with_name(uuid.uuid4().hex)
        with self._lock:
            if self._used + len(data) > self._limit:
                self._used = self._trim(self._limit * 3 // 4)  # by a quarter, as each trim lists every file
            self._used += len(data)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            aside.write_bytes(data)
            aside.replace(path)
        except OSError:  # a full disk only makes the next read slower
            with contextlib.suppress(OSError):
                aside.unlink()

    def _trim(self, size: int) -> int:
        """Delete the files that were used longest ago. Returns the bytes left."""
        files = []
        for path in self._folder.glob("*/*"):
            with contextlib.suppress(OSError):  # another process has just trimmed it
                status = path.stat()
                files.append((status.st_mtime_ns, status.st_size, str(path)))
        used = sum(length for _, length, _ in files)
        for _, length, name in sorted(files):
            if used <= size:
                break
            with contextlib.suppress(OSError):
                os.unlink(name)
            used -= length
        return used
