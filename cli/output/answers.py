"""How every command ends: its exit status, one message, and with `--json` one object."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import traceback
from collections.abc import Iterator

from ...api.values import as_json, message_of
from ...configs.errors import is_stop
from ...configs.redaction import redacted
from .terminal import err, say

Fields = dict[str, object]


def print_json(fields: object) -> None:
    print(json.dumps(fields, indent=1))


def failure(message: str) -> Fields:
    return {"status": "failed", "error": message, "stages": [], "exports": {}, "items": [], "problems": []}


class Answer:
    """What `--json` prints."""

    def __init__(self, as_json: bool = False) -> None:
        self.is_json = as_json
        self.fields: Fields = {}
        self.advice: list[str] = []
        """Lines for after an error's message."""

    def give(self, value: object = None, **more: object) -> None:
        """`value` is a dataclass, whose fields become the object's."""
        self.fields |= {"status": "done", **(as_json(value) or {}), **as_json(more)}

    def ended_by(self, error: BaseException) -> Fields:
        return {
            **failure(message_of(error)),
            **self.fields,
            "status": "stopped" if is_stop(error) else "failed",
        }

    def show_error(self, error: BaseException) -> None:
        if os.environ.get("SAFELIGHT_DEBUG"):
            say(getattr(error, "log", "") + redacted("".join(traceback.format_exception(error))), console=err)
        if is_stop(error):
            say(message_of(error), "yellow", err)
        else:
            say(f"Error: {message_of(error)}", "red", err)
        for line in self.advice:
            say(line, console=err)


@contextlib.contextmanager
def answering(as_json: bool) -> Iterator[Answer]:
    """Whatever the command has given is printed, on failure too."""
    answer = Answer(as_json)
    try:
        with contextlib.redirect_stdout(sys.stderr) if as_json else contextlib.nullcontext():
            yield answer
    except (BrokenPipeError, SystemExit):  # rich turns the one into the other
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # as after `| head`: nothing more can be said
        raise SystemExit(1) from None
    except BaseException as error:
        answer.show_error(error)
        if as_json:
            print_json(answer.ended_by(error))
        raise SystemExit(getattr(error, "exit_status", 1)) from None
    if as_json:
        print_json(answer.fields)
