"""Commands that are printed for the user to paste into their shell."""

from __future__ import annotations

import re
import shlex
import sys


def quoted(argument: object) -> str:
    """One argument. On Windows only double quotes are read by both cmd and PowerShell."""
    text = str(argument)
    if sys.platform != "win32":
        return shlex.quote(text)
    return text if re.fullmatch(r"[\w.:/\\-]+", text) else f'"{text}"'


def assignment(variable: str, value: str) -> str:
    """The command that sets an environment variable; on Windows, PowerShell's."""
    return f'$env:{variable} = "{value}"' if sys.platform == "win32" else f"export {variable}={quoted(value)}"
