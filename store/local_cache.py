"""Copies of a remote store's items on the local disk, up to a size."""

from __future__ import annotations

import contextlib
import os
import shutil
import sqlite3
import warnings
from collections.abc import Collection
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


def keep_only(home: Path, names: Collection[str]) -> None:
    """Delete every other entry, since those that `gc` has taken from a store cannot be told apart."""
    shutil.rmtree(home / "items", ignore_errors=True)
    if names and (home / "entries").exists():
        with contextlib.suppress(*_FAULTS), diskcache.Cache(home / "entries", disk=_BytesOnly) as cache:
            for name in [name for name in cache if name not in names]:
                cache.delete(name)
            with warnings.catch_warnings(action="ignore"):  # about each folder that is empty now
                cache.check(fix=True)  # which vacuums the database, where small entries lie
            return
    shutil.rmtree(home / "entries", ignore_errors=True)
