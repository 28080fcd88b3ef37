"""Downloading one large file from the hub so that it resumes, which the hub's client does not do."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Protocol, TypeVar

from tenacity import RetryCallState, Retrying, retry_if_exception

from ...configs.errors import Stopped

_WAITS = (1, 2, 4, 8, 15)  # seconds between attempts
_BUSY = (408, 429, 500, 502, 503, 504)
_CHUNK = 2**20

Answer = TypeVar("Answer")


class DownloadListener(Protocol):
    def note(self, message: str) -> None: ...

    def downloading(self, name: str, done: int, total: int) -> None: ...


class CorruptDownload(OSError):
    pass


def status_of(error: BaseException) -> int | None:
    """The HTTP status behind an error, which the hub's client may have wrapped in another."""
    status = getattr(getattr(error, "response", None), "status_code", None)
    return status or (status_of(error.__cause__) if error.__cause__ else None)


def is_busy(error: Exception) -> bool:
    return status_of(error) in _BUSY


def is_transient(error: Exception) -> bool:
    """Anything but the hub's refusal, or an error of the local disk, which has an errno."""
    if isinstance(error, Stopped):
        return False
    return is_busy(error) or not (status_of(error) or getattr(error, "errno", None))


def retried(
    attempt: Callable[[], Answer],
    should_retry: Callable[[Exception], bool] = is_transient,
    progress: Callable[[], int] = lambda: 0,
) -> Answer:
    """Retry with backoff. The count starts over whenever `progress` reaches a new height."""
    furthest, earlier_attempts = progress(), 0

    def note_progress(state: RetryCallState) -> None:
        nonlocal furthest, earlier_attempts
        if (reached := progress()) > furthest:
            furthest, earlier_attempts = reached, state.attempt_number - 1

    def failures(state: RetryCallState) -> int:
        return state.attempt_number - earlier_attempts

    return Retrying(
        retry=retry_if_exception(lambda error: isinstance(error, Exception) and should_retry(error)),
        after=note_progress,
        wait=lambda state: _WAITS[min(failures(state), len(_WAITS)) - 1],
        stop=lambda state: failures(state) > len(_WAITS),
        reraise=True,
    )(attempt)


def size_of(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _append(url: str, partial: Path, size: int, report: Callable[[int], None]) -> None:
    from huggingface_hub import constants, utils

    headers = {**utils.build_hf_headers(), "Accept-Encoding": "identity"}
    if start := size_of(partial):
        headers["Range"] = f"bytes={start}-"
    timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
    with utils.get_session().stream("GET", url, headers=headers, timeout=timeout) as response:
        utils.hf_raise_for_status(response)
        with partial.open("ab" if response.status_code == 206 else "wb") as file:  # a mirror may ignore Range
            report(file.tell())
            for chunk in response.iter_bytes():
                before = file.tell()
                file.write(chunk)
                if file.tell() // _CHUNK > before // _CHUNK or file.tell() == size:
                    report(file.tell())


def download(url: str, partial: Path, size: int, sha256: str, report: Callable[[int], None]) -> None:
    """Complete `partial`, from wherever an earlier process left it, and check its hash."""

    def attempt() -> None:
        if size_of(partial) < size:
            _append(url, partial, size, report)
        if size_of(partial) < size:
            raise ConnectionError("the connection closed early")
        with partial.open("rb") as file:
            is_intact = hashlib.file_digest(file, "sha256").hexdigest() == sha256
        if not is_intact:
            partial.unlink()
            raise CorruptDownload("the file arrived damaged")

    def resumed() -> None:
        retried(attempt, lambda e: is_transient(e) and not isinstance(e, CorruptDownload), progress)

    def progress() -> int:
        return size_of(partial)

    try:
        resumed()
    except CorruptDownload:  # only once more: each try costs the whole file
        resumed()
