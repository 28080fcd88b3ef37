"""Safelight's Prefect flows. The names in `__all__` are public; the modules are not."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._finetune import finetune, stage

__all__ = ["finetune", "stage"]


def __getattr__(name: str) -> Any:
    # On demand: `plan` walks the graph in this package, and imports no Prefect.
    if name in __all__:
        from . import _finetune

        return getattr(_finetune, name)
    raise AttributeError(name)
