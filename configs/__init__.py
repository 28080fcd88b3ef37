"""The recipe: its schema, and how one is read."""

from .errors import GateFailed, SafelightError, UserError
from .loading import load_recipe
from .recipe import Recipe

__all__ = ["GateFailed", "Recipe", "SafelightError", "UserError", "load_recipe"]
