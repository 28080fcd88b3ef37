"""Which export of a recipe is the published one: a single file, replaced atomically, with its history."""

from __future__ import annotations

import json
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from ..configs.errors import SafelightError
from ..configs.recipe import Recipe
from .keys import key_of
from .leases import Lease
from .results import Result, Store

Version = dict[str, Any]


def pointer_file(name: str) -> str:
    return f"promoted/{key_of(name)}.json"


def pointer_files(store: Store) -> list[str]:
    return sorted(store.folder.walk("promoted", skip=lambda name: name.startswith(".")))


def histories(store: Store) -> Iterator[Promotions]:
    return (Promotions(store, "", file) for file in pointer_files(store))


def history_name(store: Store, recipe: Recipe) -> str:
    """Release 0.1 filed every recipe under its name. That history stays the recipe's if it published last."""
    if recipe.history and not Promotions(store, recipe.history).versions:
        current = Promotions(store, recipe.name).current
        if current and current["place"] == key_of(recipe.export.side_copy_of or recipe.export.to):
            return recipe.name
    return recipe.history or recipe.name


class Promotions:
    """Changes are made under its `lease`, and are written by `save`."""

    def __init__(self, store: Store, name: str, file: str = "") -> None:
        self._store, self._file = store, file or pointer_file(name)
        try:
            self._pointer = dict(json.loads(store.folder.read(self._file)))
            self.name, _ = self._pointer["name"], self.current
        except (FileNotFoundError, NotADirectoryError):
            self.name, self._pointer = name, {"name": name, "current": 0, "versions": []}
        except (ValueError, TypeError, LookupError):
            raise SafelightError(
                f"{store.folder.location(self._file)} is damaged. "
                "Restore it, or delete it to start a new history."
            ) from None

    @property
    def lease(self) -> Lease:
        return Lease(self._store.folder, f"export-{key_of(self.name)}")

    @property
    def versions(self) -> list[Version]:
        """All versions, from number 1 on."""
        return self._pointer["versions"]

    @property
    def published(self) -> list[Version]:
        """The versions, then the side copies: exports, snapshots and checkpoints' files without a number."""
        return [*self.versions, *self._pointer.get("side copies", ())]

    @property
    def current(self) -> Version | None:
        return self.versions[self._pointer["current"] - 1] if self.versions else None

    @property
    def written(self) -> dict[str, dict[str, list[str]]]:
        """For each place that was published to, the digests that each of our files there may have."""
        return self._pointer.setdefault("written", {})

    def snapshots(self, place: str) -> dict[str, list[str]]:
        """For each of our snapshots there: its digest, and its checkpoint's kind and key."""
        return self._pointer.setdefault("snapshots", {}).setdefault(place, {})

    @property
    def unfinished(self) -> list[str]:
        """The places where a publication has begun and not ended."""
        return self._pointer.setdefault("unfinished", [])

    @property
    def lost(self) -> list[str]:
        """The files of its versions that `verify --repair` has given up."""
        return self._pointer.setdefault("lost", [])

    def export_of(self, version: Version) -> Result | None:
        """The version's files, if the store has them intact."""
        result = self._store.latest("export", version["export"])
        return result if result and not self._store.damage(result) else None

    def withdrawn(self, export: str) -> Version | None:
        """This export's version, if the user has gone back from it. No run may publish that again."""
        return next((v for v in self.versions if v["export"] == export and v["withdrawn"]), None)

    def add(self, export: str, *, is_side_copy: bool = False, **facts: Any) -> None:
        now, number = datetime.now(UTC).isoformat(timespec="seconds"), len(self.versions) + 1
        version = {"version": number, "time": now, "export": export, "withdrawn": False, **facts}
        if is_side_copy:
            self._pointer.setdefault("side copies", []).append(version | {"version": None})
        else:
            self.versions.append(version)
            self._pointer["current"] = number

    def go_to(self, number: int) -> None:
        leaving, target = self.current, self.versions[number - 1]
        for version in self.versions:
            if version["export"] == target["export"]:
                version["withdrawn"] = False
            elif version is leaving and number < version["version"]:
                version["withdrawn"] = True
        self._pointer["current"] = number

    def save(self) -> None:
        self._store.folder.write(self._file, json.dumps(self._pointer, indent=1).encode())
