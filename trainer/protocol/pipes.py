"""The pipes between a subprocess and its parent, kept away from the libraries that it loads."""

from __future__ import annotations

import os
from typing import TextIO


def take_pipes() -> tuple[TextIO, TextIO]:
    """Return private copies of standard input and output. Libraries get the null device and the log.

    They would print into the messages. And on Windows a DLL that inspects standard input as it loads, as
    scipy's Fortran runtime does, waits forever behind a pending read of the same pipe.
    """
    incoming = os.fdopen(os.dup(0), "r", encoding="ascii")
    outgoing = os.fdopen(os.dup(1), "w", encoding="ascii")
    with open(os.devnull, "rb") as null:
        os.dup2(null.fileno(), 0)
    os.dup2(2, 1)
    return incoming, outgoing
