"""The recipe: its schema, and how one is read."""

from .errors import GateFailed, SafelightError, Stale, UserError
from .loading import load_recipe
from .recipe import Recipe

__all__ = ["GateFailed", "Recipe", "SafelightError", "Stale", "UserError", "load_recipe"]
