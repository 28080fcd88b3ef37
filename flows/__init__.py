"""Safelight's Prefect flows."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._finetune import finetune

__all__ = ["finetune"]


def __getattr__(name: str) -> Any:
    # On demand: the command line starts a server through this package before it imports Prefect's engine.
    if name == "finetune":
        from ._finetune import finetune

        return finetune
    raise AttributeError(name)
