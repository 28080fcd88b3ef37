"""The commands that messages give for installing. They name this Python, whichever environment is active."""

from __future__ import annotations

import sys


def _python() -> str:
    return f'"{sys.executable}"' if " " in sys.executable else sys.executable


def reinstall_torch(backend: str = "auto") -> str:
    return f"uv pip install --python {_python()} --reinstall-package torch torch --torch-backend {backend}"


def install_extra(extra: str) -> str:
    quote = '"' if sys.platform == "win32" else "'"
    return f"{_python()} -m pip install {quote}safelight[{extra}]{quote}"
