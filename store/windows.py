"""Where local files on Windows differ: long paths, change times, and files that are locked while open."""

from __future__ import annotations

import ctypes
import errno
import functools
import ntpath
import sys
import time
from collections.abc import Callable
from typing import Any, TypeVar

IS_WINDOWS = sys.platform == "win32"
_LONG_PREFIX = "\\\\?\\"
_SHORT = 200  # MAX_PATH is 260, and a temporary file's name has to fit beside the path
_TICKS_TO_1970 = 116_444_736_000_000_000  # file times count 100 ns from 1601

Value = TypeVar("Value")


def long_path(path: str) -> str:
    """The path in a form that MAX_PATH does not limit."""
    if not IS_WINDOWS or len(path) < _SHORT or path.startswith(_LONG_PREFIX):
        return path
    path = ntpath.abspath(path)
    return _LONG_PREFIX + (f"UNC{path[1:]}" if path.startswith("\\\\") else path)


def retry_while_locked(action: Callable[[], Value], path: str, seconds: float = 5) -> Value:
    """Wait out another reader, or a virus scanner: Windows neither replaces nor deletes an open file."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            return action()
        except PermissionError as error:
            if not IS_WINDOWS:
                raise
            if time.monotonic() > deadline:
                why = "Another program has it open, or its permissions forbid this"
                raise PermissionError(errno.EACCES, why, path) from error
        time.sleep(0.02)


@functools.cache
def _kernel32() -> Any:
    library = ctypes.WinDLL("kernel32")  # type: ignore[attr-defined, unused-ignore]
    library.CreateFileW.restype = ctypes.c_void_p
    return library


def change_time_ns(path: str) -> int | None:
    """NTFS's counterpart of POSIX's ctime; Python's `st_ctime` is the creation time there. FAT has none."""
    kernel32, read_attributes, share_all, open_existing = _kernel32(), 0x80, 7, 3
    handle = ctypes.c_void_p(
        kernel32.CreateFileW(path, read_attributes, share_all, None, open_existing, 0, None)
    )
    if handle.value == ctypes.c_void_p(-1).value:
        return None
    info = (ctypes.c_int64 * 5)()  # FILE_BASIC_INFO: created, accessed, written, changed, attributes
    found = kernel32.GetFileInformationByHandleEx(handle, 0, info, ctypes.sizeof(info))
    kernel32.CloseHandle(handle)
    return (info[3] - _TICKS_TO_1970) * 100 if found and info[3] else None
