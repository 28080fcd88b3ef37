"""All that a person can do with Safelight. The names in `__all__` are public; the modules are not."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .datasets.inspection import inspect
    from .planning import plan
    from .run import Run, runs
    from .running import start
    from .sampling import sample

__all__ = ["Run", "inspect", "plan", "runs", "sample", "start"]
_MODULES = {
    "Run": "run",
    "inspect": "datasets.inspection",
    "plan": "planning",
    "runs": "run",
    "sample": "sampling",
    "start": "running",
}


def __getattr__(name: str) -> Any:
    if name in _MODULES:  # on demand, so that each command imports only what it needs
        return getattr(importlib.import_module(f".{_MODULES[name]}", __name__), name)
    raise AttributeError(name)
