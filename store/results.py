"""The store, and the immutable results in it. docs/store.md describes the format."""

from __future__ import annotations

import contextlib
import json
import os
import tempfile
import time
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from ..configs.errors import Stale, UserError
from ..configs.locations import contains
from .digests import Digests
from .folder import Folder
from .keys import checksummed, digest, digest_chunks, verified_json
from .kinds import UndeclaredKind, kind_of
from .tables import table_from

FORMAT = 1
_MARKER = "store.json"


def new_generation() -> str:
    """A unique name that sorts by time."""
    return f"{time.time_ns():016x}-{uuid.uuid4().hex[:8]}"


def generation_at(moment: datetime) -> str:
    """A name that sorts before every generation since then."""
    return f"{int(moment.timestamp() * 1e6) * 1000:016x}"


class Damage(NamedTuple):
    path: str
    is_missing: bool = False

    @property
    def message(self) -> str:
        return "is missing" if self.is_missing else "is damaged"

    def __str__(self) -> str:
        return f"{self.path} {self.message}"


@dataclass(frozen=True)
class Result:
    """A manifest: what was made, from what, and the digest of each file that it needs."""

    kind: str
    key: str
    generation: str
    inputs: dict[str, Any]
    files: dict[str, str]
    """Its own files, by name within its folder."""
    uses: dict[str, str]
    """Files that it shares with other results, by name within the store."""
    info: dict[str, Any]

    @property
    def folder(self) -> str:
        return f"results/{self.kind}/{self.key}/{self.generation}"

    @property
    def manifest(self) -> str:
        return f"{self.folder}.json"

    @property
    def is_remnant(self) -> bool:
        """Whether it only keeps cache entries alive, for a result that `forget` has taken."""
        return "remnant" in self.info

    @property
    def needs(self) -> dict[str, str]:
        return {f"{self.folder}/{name}": value for name, value in self.files.items()} | self.uses


@dataclass
class Draft:
    """A result in the making. Files go into `folder`."""

    folder: Path
    uses: dict[str, str] = field(default_factory=dict)
    info: dict[str, Any] = field(default_factory=dict)
    entries: set[str] = field(default_factory=set)
    """The keys of the cache entries that were read for it."""
    generation: str = ""
    stored: dict[str, str] = field(default_factory=dict)
    """The digests of files that `Store.put_files` has written under that generation, on any machine."""


def is_manifest(name: str) -> bool:
    parts = name.split("/")
    return len(parts) == 4 and parts[0] == "results" and name.endswith(".json")


class _StoreFolder(Folder):
    def write(self, name: str, data: bytes) -> None:
        kind_of(name)
        super().write(name, data)

    def create(self, name: str, data: bytes) -> bool:
        kind_of(name)
        return super().create(name, data)

    def put(self, name: str, source: Path, *, move: bool = False) -> None:
        kind_of(name)
        super().put(name, source, move=move)


class Store:
    def __init__(self, url: str) -> None:
        self.folder: Folder = _StoreFolder(url)
        self.exists = self._check_format()
        self.digests = Digests(self.folder)

    def _check_format(self) -> bool:
        marker = self.folder.location(_MARKER)
        try:
            version = int(json.loads(self.folder.read(_MARKER))["format"])
        except (FileNotFoundError, NotADirectoryError):
            return False
        except PermissionError:
            raise UserError(
                f"store: {marker} cannot be read. Check the credentials and permissions."
            ) from None
        except (ValueError, KeyError, TypeError):
            raise UserError(f'store: {marker} is damaged. It should hold {{"format": {FORMAT}}}.') from None
        if version > FORMAT:
            raise UserError(f"store: {self.folder.url} was written by a newer Safelight. Upgrade to open it.")
        return True

    def check_place(self) -> None:
        """`gc` deletes what it does not know, so a store never moves in with other files."""
        if self.exists:
            return
        has_files = self.folder.walk(skip=lambda name: name.startswith("."))
        if has_files and not self._check_format():  # another run may just have made it
            raise UserError(f"store: {self.folder.url} holds other files. Choose a new or empty folder.")

    def create(self) -> None:
        if self.exists:
            return
        try:
            self.folder.write(_MARKER, json.dumps({"format": FORMAT}).encode())
        except (PermissionError, NotADirectoryError, FileExistsError, FileNotFoundError) as error:
            why = error.strerror or error
            raise UserError(
                f"store: {self.folder.url} cannot be written ({why}). Choose another place."
            ) from None
        self.exists = True

    def manifest(self, name: str) -> Result | None:
        """The manifest of that name; None if it is missing or damaged."""
        try:
            fields = verified_json(self.folder.read(name))
            return Result(**fields) if fields else None
        except (FileNotFoundError, TypeError):
            return None

    def required(self, name: str) -> Result:
        """A manifest that an earlier stage has vouched for."""
        if result := self.manifest(name):
            return result
        raise self.stale(name)

    def results(self, kind: str, key: str = "", *, remnants: bool = False) -> list[Result]:
        """The newest generation under each key, in the keys' order. Their files are not checked."""
        names = sorted(filter(is_manifest, self.folder.walk(f"results/{kind}/{key}".rstrip("/"))))
        newest = map(self.manifest, {name.split("/")[2]: name for name in names}.values())
        return [result for result in newest if result and (remnants or not result.is_remnant)]

    def latest(self, kind: str, key: str, *, remnants: bool = False) -> Result | None:
        return next(iter(self.results(kind, key, remnants=remnants)), None)

    def damage(self, result: Result) -> list[Damage]:
        """The files of the result that are not intact."""
        found = {name: self.digests.of_file(self.folder, name) for name in result.needs}
        return [
            Damage(name, not found[name])
            for name, expected in result.needs.items()
            if found[name] != expected
        ]

    @contextlib.contextmanager
    def scratch(self) -> Iterator[Path]:
        """A temporary local folder; inside a local store, so that its files can be renamed into place."""
        inside = Path(self.folder.location("scratch")) if self.folder.is_local else None
        if inside:
            inside.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="safelight-", dir=inside, ignore_cleanup_errors=True) as path:
            yield Path(path)

    @contextlib.contextmanager
    def draft(self) -> Iterator[Draft]:
        with self.scratch() as folder:
            yield Draft(folder)

    def put_files(self, kind: str, key: str, generation: str, folder: Path) -> dict[str, str]:
        """Move a folder's files to where that result will have them. Returns their digests."""
        local = Folder(str(folder))
        files = {name: digest_chunks(local.chunks(name)) for name in sorted(local.walk())}
        for name in files:
            self.folder.put(f"results/{kind}/{key}/{generation}/{name}", folder / name, move=True)
        return files

    def publish(self, kind: str, key: str, inputs: Mapping[str, Any], draft: Draft) -> Result:
        """Data first and the manifest last, so that a result is either intact or absent."""
        for pack in (name for name in draft.uses if name.startswith("packs/")):
            if kind not in kind_of(pack).used_by:
                raise UndeclaredKind(f"store/kinds.py does not say that {kind} uses {pack}")
        generation = draft.generation or new_generation()
        files = self.put_files(kind, key, generation, draft.folder) | draft.stored
        made = Result(kind, key, generation, dict(inputs), files, draft.uses, draft.info)
        fields = json.loads(json.dumps(asdict(made)))  # as a later run will read them
        result = Result(**fields)
        for name, value in files.items():
            self.digests.note_written(self.folder, f"{result.folder}/{name}", value)
        self.folder.write(result.manifest, checksummed(fields, indent=1))
        return result

    def remove_generations(self, kind: str, key: str, but: Result | None = None) -> None:
        """The older ones go first, or one of them would count again."""
        names = self.folder.walk(f"results/{kind}/{key}")
        for name in sorted(names, key=lambda name: (not is_manifest(name), name)):
            if not (but and name.startswith(but.folder)):
                self.remove(name)

    def leave_remnant(self, kind: str, key: str) -> None:
        """Delete a result, but keep the cache entries that it has read alive."""
        result = remnant = self.latest(kind, key, remnants=True)
        if result and not result.is_remnant:
            with self.draft() as draft:
                draft.uses, draft.info = result.uses, {"remnant": True, "entries": result.info.get("entries")}
                remnant = self.publish(kind, key, {}, draft) if result.uses else None
        self.remove_generations(kind, key, but=remnant)

    def discard(self, result: Result) -> None:
        for name in (result.manifest, *(f"{result.folder}/{name}" for name in result.files)):
            self.remove(name)

    def remove(self, name: str) -> None:
        self.folder.remove(name)
        self.digests.forget(self.folder.location(name))

    def contains(self, name: str) -> bool:
        """Whether the file lies in the store, and not behind a link that leads out of it."""
        return not self.folder.is_local or contains(
            self.folder.url, os.path.dirname(self.folder.location(name))
        )

    def location(self, result: Result, name: str = "") -> str:
        return self.folder.location(f"{result.folder}/{name}".rstrip("/"))

    def stale(self, name: str) -> Stale:
        return Stale(f"{name} is damaged or missing", self.folder.location(name))

    def read(self, result: Result, name: str) -> bytes:
        path = f"{result.folder}/{name}"
        with contextlib.suppress(FileNotFoundError):
            if digest(data := self.folder.read(path)) == result.files[name]:
                return data
        raise self.stale(path)

    def table(self, result: Result, name: str) -> pa.Table:
        return table_from(self.read(result, name))

    @contextlib.contextmanager
    def local_file(self, result: Result, name: str) -> Iterator[Path]:
        """A checked file on this machine, for one that is too large to hold in memory."""
        path = f"{result.folder}/{name}"
        with self.scratch() as scratch:
            local = self.folder if self.folder.is_local else Folder(str(scratch))
            try:
                if local is not self.folder:
                    self.folder.fetch(path, local)
                whole = digest_chunks(local.chunks(path)) == result.files[name]
            except FileNotFoundError:
                whole = False
            if not whole:
                raise self.stale(path)
            yield Path(local.location(path))
