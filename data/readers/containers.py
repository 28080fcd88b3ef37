"""Reading single images out of the files that hold many: Parquet, Arrow and zip."""

from __future__ import annotations

import contextlib
import threading
import weakref
import zipfile
import zlib
from typing import Any

import pyarrow as pa

from ...configs.errors import UserError
from ...store.folder import Folder
from ..images import LFS_ADVICE, LFS_POINTER

# The last two are how zipfile refuses a password, and a compression that it lacks.
_ZIP_FAULTS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, NotImplementedError)


def unreadable(folder: Folder, name: str, what: str) -> UserError:
    is_pointer = folder.read(name, 0, len(LFS_POINTER)) == LFS_POINTER
    return UserError(f"{folder.location(name)} {LFS_ADVICE if is_pointer else what}.")


def read_arrow(folder: Folder, name: str) -> pa.Table:
    """A stream, as `datasets` saves it. It has no index, so one that is not on this disk is read whole."""
    data = pa.memory_map(folder.location(name)) if folder.is_local else pa.BufferReader(folder.read(name))
    return pa.ipc.open_stream(data).read_all()


def _row_group(folder: Folder, name: str, column: str, row: int) -> tuple[int, Any]:
    """The first row of the group that holds `row`, and the group's cells."""
    import pyarrow.parquet as pq

    if name.lower().endswith(".arrow"):
        return 0, read_arrow(folder, name)[column]
    with folder.open(name) as file:
        parquet, first = pq.ParquetFile(file), 0
        for group in range(parquet.num_row_groups):
            rows = parquet.metadata.row_group(group).num_rows
            if row < first + rows:
                return first, parquet.read_row_group(group, [column])[column]
            first += rows
    return 0, ()


class Containers:
    """Keeps the last zip file open, and the last row group of each column, which is decoded whole."""

    def __init__(self) -> None:
        self._cells: dict[tuple[str, str], tuple[int, Any]] = {}
        self._zip: tuple[str, zipfile.ZipFile, dict[str, zipfile.ZipInfo]] | None = None
        self._opened = contextlib.ExitStack()
        self._lock = threading.Lock()
        weakref.finalize(self, self._opened.close)

    def cell(self, folder: Folder, name: str, column: str, row: int) -> bytes:
        with self._lock:
            first, cells = self._cells.get((name, column), (0, ()))
            if not first <= row < first + len(cells):
                self._cells = {key: kept for key, kept in self._cells.items() if key[0] == name}
                first, cells = self._cells[name, column] = _row_group(folder, name, column, row)
            value = cells[row - first].as_py() if row - first < len(cells) else None
        return (value.get("bytes") if isinstance(value, dict) else value) or b""

    def _open(self, folder: Folder, name: str) -> tuple[zipfile.ZipFile, dict[str, zipfile.ZipInfo]]:
        if not self._zip or self._zip[0] != name:
            self._zip = None
            self._opened.close()
            archive = zipfile.ZipFile(self._opened.enter_context(folder.open(name)))
            members = {info.filename.replace("\\", "/"): info for info in archive.infolist()}
            self._zip = name, archive, {path: info for path, info in members.items() if path[-1:] != "/"}
        return self._zip[1:]

    def members(self, folder: Folder, name: str) -> dict[str, int]:
        """The unpacked size of each member of a zip file."""
        try:
            with self._lock:
                return {path: info.file_size for path, info in self._open(folder, name)[1].items()}
        except (*_ZIP_FAULTS, UnicodeDecodeError) as error:
            raise unreadable(
                folder, name, f"cannot be read as a zip ({error}). Replace or unpack it"
            ) from None

    def member(self, folder: Folder, name: str, path: str, size: int) -> bytes:
        """No more than its declared size is unpacked, which the scan has compared with the limits."""
        try:
            with self._lock:
                archive, members = self._open(folder, name)
                with archive.open(members[path]) as file:
                    return file.read(size if size >= 0 else members[path].file_size)
        except KeyError:
            raise FileNotFoundError(path) from None
        except _ZIP_FAULTS as error:
            why = "it has a password" if "password" in str(error) else error
            raise ValueError(f"cannot be unpacked ({why}); unpack {name} yourself") from None
