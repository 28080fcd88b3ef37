"""The `init` and `recipes` commands."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...configs import UserError
from ...configs.errors import some
from ...configs.locations import absolute, contains
from ...configs.recipe import Model
from ..output.shell import quoted
from ..output.terminal import Display, out, say, table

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


def _model_table(
    source: str, text_encoders: Sequence[str], vae: str | None
) -> tuple[dict[str, Any], list[str]]:
    """The recipe's `[model]`, with what a denoiser's file lacks looked for near it, and what was chosen."""
    from ...models.companions import find_companions, is_readable
    from ...models.sources import ModelFinder

    table: dict[str, Any] = {"source": source, "text_encoders": list(text_encoders), "vae": vae}
    notes = []
    if os.path.isfile(source):
        file = Path(absolute(source))
        for part, found in find_companions(file, ModelFinder(Model(source=str(file)))).items():
            if not found or (vae if part == "vae" else text_encoders):
                continue
            table |= {"vae": str(found[0])} if part == "vae" else {}
            table["text_encoders"] += [str(found[0])] * (part != "vae")
            if others := [other.name for other in found[1:] if is_readable(other)]:
                notes.append(f"Chose {found[0].name}; {some(others, 3)} would fit too.")
    return {name: value for name, value in table.items() if value}, notes


def init(
    photos: str,
    source: str,
    recipe: Path,
    caption: str | None,
    answer: dict[str, Any],
    text_encoders: Sequence[str] = (),
    vae: str | None = None,
    autocaption: bool = False,
) -> None:
    from ...models.sources import IncompleteModel
    from ...tasks.tools.first_recipe import first_recipe

    check_is_new(recipe)
    if caption and autocaption:
        raise UserError("--caption and --autocaption cannot go together. Keep one.")
    if contains(photos := absolute(photos), str(recipe.absolute())):
        raise UserError(
            f"{recipe} would lie among the photos, where nothing is ever written. "
            "Run this from the folder above."
        )

    def spell(location: str) -> str:
        return relative_to(location, recipe.parent) if os.path.exists(location) else location

    with Display() as display:
        display.working("looking")
        model, choices = _model_table(source, text_encoders, vae)
        try:
            text, found = first_recipe(photos, model, spell, caption, display, autocaption)
        except IncompleteModel as error:
            raise UserError(
                f"{error} They were not found in ComfyUI's folders near it: give --text-encoder and --vae."
            ) from None
    found += choices
    recipe.parent.mkdir(parents=True, exist_ok=True)
    recipe.write_text(text, "utf-8")
    answer.update(status="done", recipe=str(recipe.absolute()), notes=found)
    say(text, "dim")
    for line in found[1:]:
        say(line, "yellow")
    name = quoted(recipe)
    commands = f"inspect {name} --out dataset.html", f"doctor {name}", f"run {name}"
    say("\n  safelight ".join([f"Wrote {recipe}. Next:", *commands]))


def recipes(name: str | None) -> None:
    known = {path.stem: path.read_text("utf-8") for path in sorted(RECIPES.glob("*.toml"))}
    if name is None:
        rows = [(stem, text[2:].partition("\n")[0]) for stem, text in known.items()]
        out.print(table(("Name", "What it trains"), rows))
    elif name in known:
        print(known[name], end="")
    else:
        raise UserError(f"There is no recipe {name!r}. Choose from {', '.join(known)}.")
