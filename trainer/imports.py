"""Importing a library without an optional one that it would load for nothing."""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def hidden(name: str) -> Iterator[None]:
    """Within this, the package seems not to be installed."""
    loaded = {name: sys.modules[name]} if name in sys.modules else {}
    sys.modules[name] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules[name]
        sys.modules.update(loaded)


@functools.cache
def bitsandbytes() -> Any:
    with hidden("kernels"):  # or it would ask the hub for a CPU kernel that nothing here calls
        return importlib.import_module("bitsandbytes")
