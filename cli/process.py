"""Setting the process up for a command, and running it."""

from __future__ import annotations

import gc
import io
import signal
import sys
import warnings

from ..api.proxy import bypass_proxy_for_loopback
from .main import app


def run_command() -> None:
    bypass_proxy_for_loopback()
    warnings.filterwarnings("ignore", module=r"PIL\.")  # about odd metadata, with no file name to go by
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # Windows would write a pipe or a file in its ANSI code page. A console may lack a character.
            encoding = "utf-8" if sys.platform == "win32" else None
            stream.reconfigure(encoding=encoding, errors="backslashreplace")
    gc.set_threshold(100_000)  # a listing makes tuples by the million, and none is in a cycle
    if sys.platform == "win32":
        signal.signal(signal.SIGBREAK, signal.default_int_handler)
    try:
        app(prog_name="safelight")
    except SystemExit as ending:
        if ending.code == 130:  # how the parser ends on an interrupt outside a command's own handling
            raise KeyboardInterrupt from None
        # The parser ends the program itself, and leaves its error as the context.
        message = getattr(ending.__context__, "format_message", None)
        if message and "--json" in sys.argv:
            from .output.answers import failure, print_json

            print_json(failure(message()))
        raise
