"""Digests of large files, remembered for as long as their fingerprints stay the same."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection

from .folder import Folder, Stat
from .keys import checksummed, digest_chunks, verified_json

_FILE = "memo/digests.json"


class Digests:
    def __init__(self, home: Folder) -> None:
        self._home = home
        self._known = self._load()
        self._changed: dict[str, list[str] | None] = {}

    def _load(self) -> dict[str, list[str]]:
        """Only a memo: if it is damaged, or has no checksum as in release 0.2, the files are read again."""
        try:
            return verified_json(self._home.read(_FILE)) or {}
        except (FileNotFoundError, NotADirectoryError):
            return {}

    def recall(self, name: str, fingerprint: str) -> str | None:
        known = self._known.get(name)
        return known[1] if fingerprint and known and known[0] == fingerprint else None

    def remembered(self, name: str, fingerprint: str, compute: Callable[[], str]) -> str:
        if not (value := self.recall(name, fingerprint)):
            self.remember(name, fingerprint, value := compute())
        return value

    def remember(self, name: str, fingerprint: str, value: str) -> None:
        if fingerprint:
            self._known[name] = self._changed[name] = [fingerprint, value]

    def note_written(self, folder: Folder, name: str, value: str) -> None:
        """Spares a download of what was just uploaded."""
        if stat := folder.stat(name):
            self.remember(folder.location(name), stat.fingerprint, value)

    def of_file(self, folder: Folder, name: str, stat: Stat | None = None) -> str | None:
        """A file's digest; None if the file is not there."""
        stat = stat or folder.stat(name)
        if stat is None:
            return None
        try:
            return self.remembered(
                folder.location(name), stat.fingerprint, lambda: digest_chunks(folder.chunks(name))
            )
        except FileNotFoundError:
            return None

    def forget(self, location: str) -> None:
        self._known.pop(location, None)
        self._changed[location] = None

    def trim(self, present: Collection[str]) -> None:
        """Forget the store's own results and packs, but for those that are `present`."""
        prefixes = tuple(map(self._home.location, ("results", "packs")))
        for name in self._known.keys() - set(map(self._home.location, present)):
            if name.startswith(prefixes):
                self.forget(name)

    def distrust(self) -> None:
        """Read every file again: rot leaves a fingerprint as it was."""
        self._known = {}

    def reload(self) -> None:
        """Take in what other processes have learnt meanwhile."""
        self._known = {name: entry for name, entry in {**self._load(), **self._changed}.items() if entry}

    def save(self) -> None:
        if self._changed:
            self.reload()
            with contextlib.suppress(OSError):  # only a memo, and the store may be read-only
                self._home.write(_FILE, checksummed(self._known))
                self._changed = {}
