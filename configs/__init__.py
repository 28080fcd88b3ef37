"""The recipe: its schema, and how one is read."""

from .errors import GateFailed, SafelightError, Stale, Stopped, UserError
from .loading import load_recipe
from .recipe import Recipe

__all__ = ["GateFailed", "Recipe", "SafelightError", "Stale", "Stopped", "UserError", "load_recipe"]
