"""Which export of a recipe is the published one: a single file, replaced atomically, with its history."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator
from datetime import UTC, datetime
from typing import Any

from ..configs.errors import SafelightError
from .keys import key_of
from .results import Store


def pointer_file(name: str) -> str:
    return f"promoted/{key_of(name)}.json"


def _read(store: Store, file: str) -> dict[str, Any] | None:
    try:
        return dict(json.loads(store.folder.read(file)))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, TypeError):
        raise SafelightError(
            f"{store.folder.location(file)} is damaged. Restore it, or delete it to start a new history."
        ) from None


def recent_versions(store: Store, keep: int, without: Collection[str]) -> Iterator[dict[str, Any]]:
    """Each published version and the `keep` before it, but for those of the recipes named in `without`."""
    files = store.folder.walk("promoted", skip=lambda name: name.startswith("."))
    for file in files.keys() - set(map(pointer_file, without)):
        pointer = _read(store, file) or {"versions": []}
        for version in pointer["versions"]:
            if version["version"] >= pointer["current"] - keep:
                yield version


class Promotions:
    def __init__(self, store: Store, name: str) -> None:
        self._store, self._file = store, pointer_file(name)
        self._pointer = _read(store, self._file) or {"name": name, "current": 0, "versions": []}

    @property
    def versions(self) -> list[dict[str, Any]]:
        """The first is version 1."""
        return self._pointer["versions"]

    @property
    def current(self) -> dict[str, Any] | None:
        return self.versions[self._pointer["current"] - 1] if self.versions else None

    def withdrawn(self, export: str) -> dict[str, Any] | None:
        """This export's version, if the user has gone back from it. No run may publish that again."""
        return next((v for v in self.versions if v["export"] == export and v["withdrawn"]), None)

    def promote(self, export: str, **facts: Any) -> None:
        if not (self.current and self.current["export"] == export):
            now = datetime.now(UTC).isoformat(timespec="seconds")
            number = len(self.versions) + 1
            self.versions.append(
                {"version": number, "time": now, "export": export, "withdrawn": False, **facts}
            )
            self._point_at(number)
        elif self.current["place"] != facts["place"]:
            self.current["place"] = facts["place"]
            self._point_at(self.current["version"])

    def previous(self) -> int | None:
        """The latest version before the current one that has not been withdrawn."""
        earlier = self.versions[: self._pointer["current"] - 1]
        return next((version["version"] for version in reversed(earlier) if not version["withdrawn"]), None)

    def go_to(self, number: int) -> None:
        leaving, target = self.current, self.versions[number - 1]
        for version in self.versions:
            if version["export"] == target["export"]:
                version["withdrawn"] = False
            elif version is leaving and number < version["version"]:
                version["withdrawn"] = True
        self._point_at(number)

    def _point_at(self, number: int) -> None:
        self._pointer["current"] = number
        self._store.folder.write(self._file, json.dumps(self._pointer, indent=1).encode())
