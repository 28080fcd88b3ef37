"""A user's file that is edited here, and perhaps elsewhere at the same time."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from ..configs import UserError
from ..store.folder import Folder
from ..store.keys import digest

_writing = threading.RLock()


class Changed(UserError):
    """The file is no longer the one that was opened."""


def content_of(location: str, most: int) -> bytes | None:
    """None if there is no such file."""
    folder, name = Folder.of_file(location)
    try:
        return folder.read(name, 0, most + 1) if folder.is_local else folder.read(name)
    except FileNotFoundError:
        return None


def version_of(content: bytes | None) -> str:
    return "absent" if content is None else digest(content)


@contextmanager
def no_other_edit() -> Iterator[None]:
    with _writing:
        yield


def replace_file(location: str, version: str, content: bytes | None, most: int = 2**20) -> None:
    """Write the file, or with None remove it, unless it has changed since it had that version."""
    folder, name = Folder.of_file(location)
    with no_other_edit():
        if version_of(content_of(location, most)) != version:
            raise Changed(f"{name} has changed since it was opened, so nothing was saved.")
        if content is None:
            folder.remove(name)
        else:
            folder.write(name, content)
