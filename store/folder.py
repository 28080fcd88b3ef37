"""A folder on any fsspec file system, with whole-file writes and fingerprints that betray a change."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from datetime import datetime
from pathlib import Path
from typing import IO, Any, NamedTuple

from ..configs.errors import UserError
from ..configs.installing import install_extra
from ..configs.locations import is_url, parent
from . import windows
from .windows import long_path, retry_while_locked

_CHUNK = 8 * 2**20
_OPTIONS: dict[str, dict[str, Any]] = {
    # Otherwise s3fs asks for each object's size before it reads it, and reads far ahead in archives.
    "s3": {"max_concurrency": 1, "default_block_size": 8 * 2**20},
    # It keeps its listings whatever `use_listings_cache` says, so an earlier run's instance is out of date.
    "hf": {"skip_instance_cache": True},
}
# What s3fs, gcsfs, adlfs, huggingface_hub and others call a file's time, and the tag of its content.
_TIMES = ("LastModified", "mtime", "updated", "last_modified", "created")
_TAGS = ("ETag", "etag", "blob_id", "xet_hash")
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}


class Stat(NamedTuple):
    size: int
    modified: float
    fingerprint: str
    """Differs whenever the bytes do. Empty if that cannot be promised, and then the file must be read."""


def _local_stat(path: str, now: int) -> Stat:
    """By path: on Windows a directory entry's own status has no inode, and its size and times can lag."""
    status = os.stat(path := long_path(path))
    changed = (
        (windows.change_time_ns(path) or status.st_mtime_ns) if windows.IS_WINDOWS else status.st_ctime_ns
    )
    # A second write within one tick of the file system's clock would leave the times as they are.
    tick = 2_000_000_000 if changed % 10_000_000 == 0 else 20_000_000
    settled = abs(now - changed) > tick
    fingerprint = f"{status.st_size}:{status.st_mtime_ns}:{changed}:{status.st_ino}" if settled else ""
    return Stat(status.st_size, status.st_mtime, fingerprint)


def _remote_stat(info: dict[str, Any]) -> Stat:
    when = next((info[n] for n in _TIMES if info.get(n)), None)
    if isinstance(when, str):
        when = datetime.fromisoformat(when)
    modified = when.timestamp() if isinstance(when, datetime) else float(when or time.time())
    tag = next((info[name] for name in _TAGS if info.get(name)), None)
    return Stat(info["size"], modified, f"{info['size']}:{tag}" if tag else "")


def _is_refusal(error: BaseException) -> bool:
    """Whether this is a 401 or 403. Only s3fs raises a PermissionError for it."""
    response = getattr(error, "response", None)  # of Azure's and the hub's errors
    status = getattr(response, "status_code", None) or getattr(error, "code", None)
    return status in (401, 403) or (type(error) is OSError and str(error).startswith("Forbidden"))  # gcsfs


def _replace(source: str, target: str) -> None:
    retry_while_locked(lambda: os.replace(source, target), target)


def _check_credentials(system: Any, url: str) -> None:
    """s3fs finds out only at its first request, and then says neither where nor what to do."""
    if url.startswith("s3") and not system.anon and not getattr(system, "has_credentials", False):
        from fsspec.asyn import sync

        system.connect()
        if not (system.key or sync(system.loop, system.session.get_credentials)):
            raise UserError(
                f"{url}: there are no S3 credentials. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
                "or name a Prefect block in the recipe's credentials."
            )
        system.has_credentials = True


class Folder:
    """Names are relative to the folder and use `/`. They are never taken as patterns."""

    def __init__(self, url: str) -> None:
        self.url = url
        self.is_local = not is_url(url)
        self._root = url
        if not self.is_local:
            import fsspec

            try:
                self._system, self._root = fsspec.url_to_fs(
                    url, use_listings_cache=False, **_OPTIONS.get(url.partition(":")[0], {})
                )
            except (ImportError, ValueError) as error:
                extra = _EXTRAS.get(url.partition(":")[0])
                fix = f"Install it with: {install_extra(extra)}" if extra else str(error)
                raise UserError(f"{url}: there is no driver for this kind of URL. {fix}") from None
            _check_credentials(self._system, url)

    @classmethod
    def of_file(cls, location: str) -> tuple[Folder, str]:
        folder = parent(location)
        return cls(folder), location[len(folder) :].lstrip("/\\")

    def location(self, name: str = "") -> str:
        if not name:
            return self.url
        return os.path.normpath(os.path.join(self.url, name)) if self.is_local else f"{self.url}/{name}"

    def _path(self, name: str) -> str:
        path = f"{self._root}/{name}" if name else self._root
        return long_path(path) if self.is_local else path

    @contextlib.contextmanager
    def _accessing(self, name: str) -> Iterator[None]:
        """Make a backend's refusal a PermissionError, which is explained to the user and not retried."""
        try:
            yield
        except Exception as error:
            if _is_refusal(error):
                why = "The credentials give no access to it"
                raise PermissionError(errno.EACCES, why, self.location(name)) from error
            raise

    def stat(self, name: str = "") -> Stat | None:
        """The file's size, time and fingerprint; None if there is no such file."""
        try:
            if self.is_local:
                now, path = time.time_ns(), self._path(name)
                return _local_stat(path, now) if os.path.isfile(path) else None
            with self._accessing(name):
                info = self._system.info(self._path(name))
        except FileNotFoundError:
            return None
        return _remote_stat(info) if info["type"] == "file" else None

    def exists(self) -> bool:
        with self._accessing(""):
            return os.path.exists(self._path("")) if self.is_local else bool(self._system.exists(self._root))

    def walk(self, under: str = "", skip: Callable[[str], bool] = lambda _: False) -> dict[str, Stat]:
        """Every file below `under`, by name from this folder. `skip` prunes by base name."""
        prefix = f"{under}/" if under else ""
        if self.is_local:
            return self._walk_local(prefix, skip)
        start = len(self._root.rstrip("/")) + 1
        with self._accessing(under):
            found = self._system.find(self._path(under), detail=True)
        names = {path[start:]: info for path, info in found.items() if info["type"] == "file"}
        return {
            name: _remote_stat(info)
            for name, info in names.items()
            if name.startswith(prefix) and name[-1:] not in ("", "/") and not any(map(skip, name.split("/")))
        }

    def _walk_local(self, prefix: str, skip: Callable[[str], bool]) -> dict[str, Stat]:
        found, seen = {}, set()
        pending = deque([prefix])
        now = time.time_ns()
        while pending:
            folder = pending.popleft()
            real = os.path.realpath(self._path(folder))
            if real in seen or not os.path.isdir(real):
                continue
            seen.add(real)
            links: list[str] = []
            folders: list[str] = []
            with contextlib.suppress(FileNotFoundError), os.scandir(real) as entries:
                for entry in entries:
                    if skip(entry.name):
                        continue
                    try:
                        if entry.is_file():
                            found[folder + entry.name] = _local_stat(entry.path, now)
                        elif entry.is_dir():
                            (links if entry.is_symlink() else folders).append(f"{folder}{entry.name}/")
                    except OSError:  # a link to nowhere or to itself, or a file just deleted
                        continue
            # Links wait their turn, so that a folder is known by its real name.
            # One that leads to a parent would take in everything around the folder.
            pending.extendleft(sorted(folders))
            for link in sorted(links):
                if not Path(real).is_relative_to(os.path.realpath(self._path(link))):
                    pending.append(link)
        return found

    def open(self, name: str) -> IO[bytes]:
        path = self._path(name)
        if self.is_local:  # briefly: a file is locked against readers only while it is being replaced
            return retry_while_locked(lambda: open(path, "rb"), path, seconds=0.2)
        with self._accessing(name):
            return self._system.open(path, "rb")

    def read(self, name: str, start: int = 0, size: int | None = None) -> bytes:
        if self.is_local:
            with self.open(name) as file:
                file.seek(start)
                return file.read(-1 if size is None else size)
        end = None if size is None else start + size
        with self._accessing(name):
            return self._system.cat_file(self._path(name), start=start or None, end=end) if size != 0 else b""

    def chunks(self, name: str, start: int = 0, size: float = float("inf")) -> Iterator[bytes]:
        with self._accessing(name), self.open(name) as file:
            file.seek(start)
            while size > 0 and (chunk := file.read(int(min(size, _CHUNK)))):
                size -= len(chunk)
                yield chunk

    @contextlib.contextmanager
    def _replacing(self, name: str) -> Iterator[IO[bytes]]:
        path = Path(self._path(name))
        path.parent.mkdir(parents=True, exist_ok=True)
        aside = path.with_name(f".{uuid.uuid4().hex}.partial")
        try:
            with aside.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            _replace(str(aside), str(path))
        finally:
            aside.unlink(missing_ok=True)

    def _make_room(self, name: str) -> None:
        if self.url.partition(":")[0] not in _EXTRAS:  # an object store would make a bucket
            self._system.makedirs(self._path(name).rpartition("/")[0], exist_ok=True)

    def write(self, name: str, data: bytes) -> None:
        """Readers see the old file or the new one, never a part."""
        if self.is_local:
            with self._replacing(name) as file:
                file.write(data)
        else:
            with self._accessing(name):
                self._make_room(name)
                self._system.pipe_file(self._path(name), data)

    def create(self, name: str, data: bytes) -> bool:
        """Write a file that does not exist yet. Of several who try at once, one gets True."""
        path = self._path(name)
        try:
            if self.is_local:
                os.makedirs(os.path.dirname(path), exist_ok=True)
            else:
                self._make_room(name)
            with (
                self._accessing(name),
                open(path, "xb") if self.is_local else self._system.open(path, "xb") as file,
            ):
                file.write(data)
        except (NotImplementedError, ValueError):  # a backend without exclusive writes
            self.write(name, data)
            return self.read(name) == data
        except OSError as error:
            # s3fs turns some servers' refusals into a plain OSError.
            if isinstance(error, FileExistsError) or self.stat(name):
                return False
            raise
        return True

    def put(self, name: str, source: Path, *, move: bool = False) -> None:
        """Like `write`, from a local file."""
        if not self.is_local:
            with self._accessing(name):
                self._make_room(name)
                self._system.put_file(str(source), self._path(name))
        elif move:
            os.makedirs(os.path.dirname(self._path(name)), exist_ok=True)
            _replace(long_path(str(source)), self._path(name))
        else:
            with source.open("rb") as original, self._replacing(name) as file:
                shutil.copyfileobj(original, file, _CHUNK)

    def fetch(self, name: str, target: Folder) -> None:
        """Copy a file to the same name in a local folder."""
        with self._accessing(name), self.open(name) as original, target._replacing(name) as file:
            shutil.copyfileobj(original, file, _CHUNK)

    def rename(self, name: str, new_name: str) -> None:
        if self.is_local:
            os.makedirs(os.path.dirname(self._path(new_name)), exist_ok=True)
            _replace(self._path(name), self._path(new_name))
        else:
            with self._accessing(new_name):
                self._system.cp_file(self._path(name), self._path(new_name))
            self.remove(name)

    def remove(self, name: str) -> None:
        path = self._path(name)
        with contextlib.suppress(FileNotFoundError), self._accessing(name):
            if self.is_local:
                retry_while_locked(lambda: os.unlink(path), path)
            else:
                self._system.rm_file(path)
