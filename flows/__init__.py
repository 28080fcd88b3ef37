"""Safelight's Prefect flows."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._finetune import finetune, stage

__all__ = ["finetune", "stage"]


def __getattr__(name: str) -> Any:
    # On demand: the command line starts a server through this package before it imports Prefect's engine.
    if name in __all__:
        from . import _finetune

        return getattr(_finetune, name)
    raise AttributeError(name)
