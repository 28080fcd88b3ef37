"""The `init` and `recipes` commands."""

from __future__ import annotations

import os
import shlex
from pathlib import Path
from typing import Any

from ..configs import UserError
from ..configs.locations import absolute, contains, is_url
from .terminal import Display, out, say, table

RECIPES = Path(__file__).parents[1] / "configs" / "recipes"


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


def init(photos: str, source: str, recipe: Path, caption: str | None, answer: dict[str, Any]) -> None:
    from ..tasks.advice import first_recipe

    check_is_new(recipe)
    if contains(photos := absolute(photos), str(recipe.absolute())):
        raise UserError(
            f"{recipe} would lie among the photos, where nothing is ever written. "
            "Run this from the folder above."
        )
    written = (
        photos if is_url(photos) else relative_to(photos, recipe.parent),
        relative_to(source, recipe.parent) if os.path.exists(source) else source,
    )
    with Display() as display:
        display.working("looking")
        text, found = first_recipe(photos, source, written, caption, display)
    recipe.parent.mkdir(parents=True, exist_ok=True)
    recipe.write_text(text, "utf-8")
    answer.update(status="done", recipe=str(recipe.absolute()), notes=found)
    say(text, "dim")
    for line in found[1:]:
        say(line, "yellow")
    name = shlex.quote(str(recipe))
    say(f"Wrote {recipe}. Next:\n  safelight inspect {name} --previews previews\n  safelight run {name}")


def recipes(name: str | None) -> None:
    known = {path.stem: path.read_text("utf-8") for path in sorted(RECIPES.glob("*.toml"))}
    if name is None:
        rows = [(stem, text[2:].partition("\n")[0]) for stem, text in known.items()]
        out.print(table(("Name", "What it trains"), rows))
    elif name in known:
        print(known[name], end="")
    else:
        raise UserError(f"There is no recipe {name!r}. Choose from {', '.join(known)}.")
