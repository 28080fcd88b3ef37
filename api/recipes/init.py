"""Writing a first recipe for some photos."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...configs import UserError
from ...configs.errors import some
from ...configs.loading import apply_overrides
from ...configs.locations import absolute, contains, is_url
from ...configs.recipe import Model
from ...models.companions import find_companions, is_readable
from ...models.sources import IncompleteModel, ModelFinder
from ...store.events import Listener, ignore
from .files import check_is_new, relative_to, write_recipe
from .first_recipe import Wishes, first_recipe


@dataclass(frozen=True)
class NewRecipe:
    recipe: str
    notes: list[str]
    """What was found. The first is a summary."""
    text: str


def _model_table(
    source: str, text_encoders: Sequence[str], vae: str | None
) -> tuple[dict[str, Any], list[str]]:
    """The recipe's `[model]`, with what a denoiser's file lacks looked for near it, and what was chosen."""
    table: dict[str, Any] = {"source": source, "text_encoders": list(text_encoders), "vae": vae}
    notes = []
    if os.path.isfile(source):
        file = Path(absolute(source))
        for part, found in find_companions(file, ModelFinder(Model(source=str(file)))).items():
            if not found or (vae if part == "vae" else text_encoders):
                continue
            if part == "vae":
                table["vae"] = str(found[0])
            else:
                table["text_encoders"].append(str(found[0]))
            if others := [other.name for other in found[1:] if is_readable(other)]:
                notes.append(f"Chose {found[0].name}; {some(others, 3)} would fit too.")
    return {name: value for name, value in table.items() if value}, notes


def init(
    photos: str,
    source: str,
    recipe: Path,
    *,
    caption: str | None = None,
    autocaption: bool = False,
    curate: bool | None = None,
    references: Sequence[str] = (),
    text_encoders: Sequence[str] = (),
    vae: str | None = None,
    name: str | None = None,
    trigger: str | None = None,
    export_to: str | None = None,
    overrides: Sequence[str] = (),
    listener: Listener = ignore,
) -> NewRecipe:
    check_is_new(recipe)
    if caption and autocaption:
        raise UserError("--caption and --autocaption cannot go together. Keep one.")
    if trigger is not None and not trigger.strip():
        raise UserError("--trigger is empty. Give a rare word, such as sks.")
    if contains(photos := absolute(photos), str(recipe.absolute())):
        raise UserError(
            f"{recipe} would lie among the photos, where nothing is ever written. "
            "Run this from the folder above."
        )

    def spell(location: str) -> str:
        return relative_to(location, recipe.parent) if os.path.exists(location) else location

    model, choices = _model_table(source, text_encoders, vae)
    # These decide how the model is read, so the look at it needs them.
    of_model = [override for override in overrides if override.lstrip().startswith("model.")]
    apply_overrides({"model": model}, of_model)
    if export_to and not is_url(export_to):
        export_to = relative_to(absolute(export_to, setting="--export-to"), recipe.parent)
    others = [override for override in overrides if override not in of_model]
    trigger, folders = trigger and trigger.strip(), [absolute(folder) for folder in references]
    wishes = Wishes(recipe, caption, autocaption, name, trigger, export_to, others, curate, folders)
    try:
        text, found = first_recipe(photos, model, spell, wishes, listener)
    except IncompleteModel as error:
        raise UserError(
            f"{error} They were not found in ComfyUI's folders near it: give --text-encoder and --vae."
        ) from None
    write_recipe(recipe, text)
    return NewRecipe(str(recipe.absolute()), found + choices, text)
