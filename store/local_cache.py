"""Copies of a remote store's items on the local disk, up to a size."""

from __future__ import annotations

import contextlib
import os
import shutil
import sqlite3
from pathlib import Path
from typing import Any

import diskcache

_FAULTS = OSError, sqlite3.Error, diskcache.Timeout  # a full disk or a busy database only makes reads slower


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "safelight")


class _BytesOnly(diskcache.Disk):
    def fetch(self, mode: int, *arguments: Any) -> Any:
        return None if mode == diskcache.core.MODE_PICKLE else super().fetch(mode, *arguments)


class LocalCache:
    """Entries are named by their checksums, which the reader tests; so any may be lost or damaged."""

    def __init__(self, home: Path, limit: int) -> None:
        shutil.rmtree(home / "items", ignore_errors=True)  # release 0.1's, which nothing would trim
        self._cache: Any = {}
        with contextlib.suppress(*_FAULTS):
            options = {"size_limit": limit, "eviction_policy": "least-recently-used"}
            self._cache = diskcache.Cache(home / "entries", timeout=1, disk=_BytesOnly, **options)

    def get(self, name: str) -> bytes | None:
        with contextlib.suppress(*_FAULTS):
            return self._cache.get(name)
        return None

    def put(self, name: str, data: bytes) -> None:
        if isinstance(self._cache, diskcache.Cache):
            with contextlib.suppress(*_FAULTS):
                self._cache.set(name, data)
