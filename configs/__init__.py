"""The recipe: its schema, and how one is read."""

from .errors import SafelightError, UserError
from .loading import load_recipe
from .recipe import Recipe

__all__ = ["Recipe", "SafelightError", "UserError", "load_recipe"]
