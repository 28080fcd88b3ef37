"""Commands that are printed for the user to paste into their shell."""

from __future__ import annotations

import json
import os
import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .section import flattened


def quoted(argument: object) -> str:
    """One argument. On Windows only double quotes are read by both cmd and PowerShell."""
    text = str(argument)
    if sys.platform != "win32":
        return shlex.quote(text)
    return text if re.fullmatch(r"[\w.:/\\=-]+", text) else f'"{text}"'


def assignment(variable: str, value: str) -> str:
    """The command that sets an environment variable; on Windows, PowerShell's."""
    return f'$env:{variable} = "{value}"' if sys.platform == "win32" else f"export {variable}={quoted(value)}"


@dataclass(frozen=True)
class Invocation:
    """How the user has named a recipe, so that a command for it can be printed."""

    location: str = "RECIPE"
    overrides: tuple[str, ...] = ()

    @classmethod
    def of(cls, source: object, overrides: Sequence[str] | Mapping[str, Any] = ()) -> Invocation:
        if not isinstance(source, str | os.PathLike):
            return cls()
        if isinstance(overrides, Mapping):
            flat = flattened(overrides).items()
            overrides = [
                f"{name}={json.dumps(value, ensure_ascii=False, default=str)}" for name, value in flat
            ]
        return cls(os.fspath(source), tuple(overrides))

    def command(self, verb: str, *arguments: object, set: str = "") -> str:
        """`set` is one more override, which replaces any of the same setting."""
        changed = set.partition("=")[0]
        overrides = [each for each in self.overrides if each.partition("=")[0].strip() != changed]
        settings = (word for each in (*overrides, set) if each for word in ("--set", each))
        return " ".join(map(quoted, ["safelight", verb, self.location, *settings, *arguments]))
