"""Recognising a full disk, whichever library reports it."""

from __future__ import annotations

import errno
import re

_NUMBERS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# safetensors and SQLite raise types of their own, without an errno. 39 and 112 are Windows' codes, which
# come with a translated text.
_TEXT = re.compile(
    r"No space left|File too large|[Dd]is[ck] quota exceeded|disk is full"
    r"|(os error|WinError) 112\b|WinError 39\b"
)


def full_disk_message(error: BaseException) -> str | None:
    """What to tell the user, if a full disk is behind this error or one that it was raised from."""
    if getattr(error, "errno", None) not in _NUMBERS and not _TEXT.search(str(error)):
        return full_disk_message(error.__cause__) if error.__cause__ else None
    return (
        f"A file could not be written ({error}). "
        "Make room, for instance with `safelight gc`, and run the same command again."
    )
