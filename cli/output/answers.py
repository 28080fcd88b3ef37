"""How every command ends: its exit status, one message, and with `--json` one object."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import traceback
from collections.abc import Iterator
from typing import Any

from ...configs.errors import SafelightError, Stopped
from ...store.disk import full_disk_message
from ...tasks.workers.redaction import redacted


def print_json(answer: dict[str, Any]) -> None:
    print(json.dumps(answer, indent=1))


def failure(message: str, status: str = "failed") -> dict[str, Any]:
    return {"status": status, "error": message, "stages": [], "exports": {}, "items": [], "problems": []}


def message_of(error: BaseException) -> str:
    """The one message that the user gets for an error."""
    if isinstance(error, SafelightError):
        return redacted(str(error))
    if not isinstance(error, Exception):
        return "Stopped. The same command resumes from here."
    if message := full_disk_message(error):
        return message
    if isinstance(error, OSError) and error.strerror:
        what = error.filename or "A file or connection failed"
        return redacted(f"{what}: {error.strerror}. Fix that, and run the same command again.")
    return f"{redacted(str(error)) or type(error).__name__}. Set SAFELIGHT_DEBUG=1 to see where it came from."


@contextlib.contextmanager
def answering(as_json: bool) -> Iterator[dict[str, Any]]:
    """The command fills the answer. Whatever is in it is printed, on failure too."""
    from .terminal import err, say

    answer: dict[str, Any] = {}
    try:
        with contextlib.redirect_stdout(sys.stderr) if as_json else contextlib.nullcontext():
            yield answer
    except (BrokenPipeError, SystemExit):  # rich turns the one into the other
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # as after `| head`: nothing more can be said
        raise SystemExit(1) from None
    except BaseException as error:
        if os.environ.get("SAFELIGHT_DEBUG"):
            say(getattr(error, "log", "") + redacted(traceback.format_exc()), console=err)
        stopped = isinstance(error, Stopped) or not isinstance(error, Exception)
        say(message_of(error) if stopped else f"Error: {message_of(error)}", "red", err)
        if as_json:
            status = "stopped" if stopped else "failed"
            print_json({**failure(message_of(error)), **answer, "status": status})
        raise SystemExit(getattr(error, "exit_status", 1)) from None
    if as_json:
        print_json(answer)
