"""The one message that the user gets for an error, in the terminal and in the run's record."""

from __future__ import annotations

from ..configs.errors import RESUMES, SafelightError
from ..configs.redaction import redacted
from .disk import full_disk_message


def message_of(error: BaseException) -> str:
    if isinstance(error, SafelightError):
        return redacted(str(error))
    if not isinstance(error, Exception):
        return RESUMES
    if message := full_disk_message(error):
        return message
    if isinstance(error, OSError) and error.strerror:
        what = error.filename or "A file or connection failed"
        return redacted(f"{what}: {error.strerror}. Fix that, and run the same command again.")
    return f"{redacted(str(error)) or type(error).__name__}. Set SAFELIGHT_DEBUG=1 to see where it came from."
