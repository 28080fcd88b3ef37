"""Safelight's Prefect tasks, to build flows from. The names in `__all__` are public; the modules are not."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .api import *  # noqa: F403

__all__ = "Reference priors scan caption curate mask bucket cache_latents cache_text".split()
__all__ += "train evaluate export read_items select".split()


def __getattr__(name: str) -> Any:
    if name in __all__:  # on demand, so that `plan` imports no Prefect
        from . import api

        return getattr(api, name)
    raise AttributeError(name)
