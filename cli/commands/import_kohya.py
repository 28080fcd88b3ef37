"""The `import-kohya` command."""

from __future__ import annotations

import os
import re
import sys
from pathlib import Path
from typing import Any

import tomlkit

from ...configs import UserError, load_recipe
from ...configs.data import ALPHA
from ...configs.kohya import reading
from ...configs.kohya.options import location
from ...configs.kohya.translating import translate
from ...configs.locations import is_hub_id, is_url
from ..output.shell import quoted
from ..output.terminal import out, say, table
from .init import check_is_new, relative_to

_LOCATIONS = ("source", "vae", "path", "images", "control", "mask", "to", "init", "file", "tensorboard")


def _words(arguments: list[str]) -> list[str]:
    if len(arguments) > 1:
        return arguments
    (text,) = arguments
    if text == "-":
        return reading.command_words(sys.stdin.read())
    if re.search(r"(^|\s)--\w", text):
        return reading.command_words(text)
    if text.lower().endswith((".toml", ".json")):
        return ["--config_file", text]
    return reading.command_words(reading.read_text(Path(text)))  # a shell script or a batch file


def _rebased(value: Any, folder: Path, name: str = "") -> Any:
    """sd-scripts' paths start from the working folder, and a recipe's from its own."""
    if isinstance(value, dict):
        is_token = "token" in value
        return {
            key: item if is_token and key == "init" else _rebased(item, folder, key)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [_rebased(item, folder) for item in value]
    if (
        name not in _LOCATIONS
        or value == ALPHA
        or is_url(value)
        or re.match(r"/|~|[a-zA-Z]:/|miniature:", value)
    ):
        return value
    on_hub = (
        name in ("source", "vae")
        and is_hub_id(value)
        and not value.endswith(".safetensors")
        and not os.path.exists(value)
    )
    return value if on_hub else relative_to(value, folder)


def import_kohya(arguments: list[str], recipe: Path, answer: dict[str, Any]) -> None:
    check_is_new(recipe)
    script, options, launcher = reading.command_line(_words(arguments))
    config_file = options.get("config_file")
    beside = Path(location(config_file)).parent if isinstance(config_file, str) else Path()

    def find(name: Any) -> Path:
        """Also beside the training file, for settings that were copied from another machine."""
        path = Path(location(name))
        return next((found for found in (path, beside / path, beside / path.name) if found.exists()), path)

    try:
        report = translate(script, options, launcher, find)
    except (ValueError, TypeError, AttributeError) as error:
        raise UserError(
            f"These are not settings that sd-scripts would take ({error}). Check that value."
        ) from None
    settings = _rebased(report.settings, recipe.parent)
    load_recipe(settings)
    left_out = [
        f"# Not carried over: {' '.join(f'{name}, as {why}'.split())}.\n"
        for name, why in report.unsupported.items()
    ]
    recipe.parent.mkdir(parents=True, exist_ok=True)
    recipe.write_text(
        "".join(["# Imported from sd-scripts.\n", *left_out, "\n", tomlkit.dumps(settings)]), "utf-8"
    )
    lists = {
        "carried_over": report.carried,
        "not_needed": report.not_needed,
        "unsupported": report.unsupported,
    }
    answer.update(status="done", recipe=str(recipe.absolute()), **lists)
    titles = ("Carried over", "Not needed here", "Unsupported")
    for title, entries in zip(titles, lists.values(), strict=True):
        if entries:
            out.print(table((title, ""), entries.items()))
            say()
    say(f"Wrote {recipe}. Next: safelight plan {quoted(recipe)}")
