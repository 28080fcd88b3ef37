"""Failures that come with a message for the user. Any other exception is taken as transient and retried."""

from __future__ import annotations

from collections.abc import Sequence

RESUMES = "Stopped. The same command resumes from here."


class SafelightError(Exception):
    """A failure that trying again would not fix."""

    exit_status = 1


class UserError(SafelightError):
    """The recipe, the data or the model is at fault. The message names which, and the fix."""

    exit_status = 2


class GateFailed(SafelightError):
    """The run finished, and its result is not good enough to publish."""

    exit_status = 3


class Stopped(SafelightError):
    """The work was asked to stop, and has saved what it had."""


class Stale(SafelightError):
    """A file or a result is not what an earlier stage saw. Running the flow again cures it."""

    def __init__(self, message: str, location: str) -> None:
        super().__init__(message, location)
        self.location = location

    def __str__(self) -> str:
        return str(self.args[0])


def is_stop(error: BaseException) -> bool:
    """Whether the work was asked to stop, by a request or by a signal, and did not fail."""
    return isinstance(error, Stopped) or not isinstance(error, Exception)


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def some(names: Sequence[str], limit: int = 5, separator: str = ", ") -> str:
    """The first few of many names, for a message."""
    rest = f"{separator}and {len(names) - limit:,} more" if len(names) > limit else ""
    return separator.join(names[:limit]) + rest
