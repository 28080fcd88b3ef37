"""Recipes as files: the ready ones, and writing a new one."""

from __future__ import annotations

import os
from pathlib import Path

from ...configs import UserError

RECIPES = Path(__file__).parents[2] / "configs" / "recipes"


def check_is_new(recipe: Path) -> None:
    if recipe.exists():
        raise UserError(f"{recipe} exists already. Name another file with --out, or remove it.")


def relative_to(path: str, folder: Path) -> str:
    """As a recipe in `folder` spells it: relative if it is near, so that the two can move together."""
    try:
        relative = Path(os.path.relpath(path, folder)).as_posix()
    except ValueError:  # on another drive
        relative = "../../"
    return Path(path).absolute().as_posix() if relative.startswith("../../") else relative


def write_recipe(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, "utf-8")


def ready_recipes() -> dict[str, str]:
    """What each trains, by its name."""
    return {
        path.stem: path.read_text("utf-8")[2:].partition("\n")[0] for path in sorted(RECIPES.glob("*.toml"))
    }


def ready_recipe(name: str) -> str:
    if name not in (known := ready_recipes()):
        raise UserError(f"There is no recipe {name!r}. Choose from {', '.join(known)}.")
    return (RECIPES / f"{name}.toml").read_text("utf-8")
