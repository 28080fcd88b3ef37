"""Reading a recipe: the file, overrides from the command line, and messages for what is wrong in it."""

from __future__ import annotations

import contextlib
import difflib
import os
import re
import tomllib
import typing
from collections.abc import Iterator, Mapping, Sequence
from os import PathLike, fspath
from pathlib import Path, PurePosixPath
from typing import Any

from pydantic import BaseModel, ValidationError

from .errors import UserError
from .locations import absolute, anchored, is_url, parent
from .recipe import Export, Recipe
from .text import decode_text

RecipeSource = Recipe | Mapping[str, Any] | str | PathLike[str]
Overrides = Sequence[str] | Mapping[str, object]

MAX_RECIPE_BYTES = 2**20
# An override of one of these takes the other's place.
_ALTERNATIVES = {
    "steps": "epochs",
    "epochs": "steps",
    "save_every": "save_every_epochs",
    "save_every_epochs": "save_every",
}
# What other trainers call a setting, where no spelling is close.
_USUAL_NAMES = {
    "lr": "learning_rate",
    "unet_lr": "learning_rate",
    "text_encoder_lr": "text_encoder_learning_rate",
    "bs": "batch_size",
    "r": "rank",
    "dim": "rank",
    "network_dim": "rank",
    "network_alpha": "alpha",
    "max_steps": "steps",
    "max_train_steps": "steps",
    "max_train_epochs": "epochs",
    "gradient_accumulation_steps": "accumulation",
    "mixed_precision": "precision",
    "lr_scheduler": "schedule",
    "res": "resolution",
}


def load_recipe(source: RecipeSource, set: Overrides = ()) -> Recipe:
    """A checked recipe whose locations are absolute.

    `source` is a TOML file's path or URL, or the recipe itself, whose relative paths then start from the
    working folder. `set` holds overrides such as `["train.steps=500"]` or `{"train.steps": 500}`.
    """
    return _shallow(source, set)


def recipe_in(text: str, location: str) -> Recipe:
    """The recipe that the file at `location` would be, if it held that text."""
    return _shallow(location, (), text)


def _shallow(source: RecipeSource, overrides: Overrides, text: str | None = None) -> Recipe:
    try:
        return _load(source, overrides, text)
    except RecursionError:
        raise UserError("recipe: its lists or tables are nested far too deep. Remove that setting.") from None


def _load(source: RecipeSource, overrides: Overrides, text: str | None) -> Recipe:
    label, base, stem = "recipe", absolute("."), ""
    if isinstance(source, Recipe):
        settings = source.model_dump(mode="json", exclude_unset=True)
    elif isinstance(source, Mapping):
        settings = _copied(source)
    else:
        location = absolute(fspath(source))
        label, base = fspath(source), parent(location)
        settings = parsed_toml(read_recipe(location, label)[0] if text is None else text, label)
        stem = PurePosixPath(location.replace("\\", "/")).stem
    export = settings.get("export")
    own = export.get("to") if isinstance(export, dict) else None
    apply_overrides(settings, overrides)
    is_unnamed = bool(stem) and "name" not in settings
    recipe = checked_recipe({"name": stem, **settings} if stem else settings, label, base)
    home = recipe.export.side_copy_of or absolute(str(own or Export().to), base, "export.to")
    if home != recipe.export.to:
        recipe = recipe.model_copy(update={"export": recipe.export.model_copy(update={"side_copy_of": home})})
    if is_unnamed and not recipe.history and parent(recipe.store) != base:
        # Every project's file may be called recipe.toml. What tells them apart is where they publish.
        with contextlib.suppress(ValueError):  # on another drive
            if not (is_url(home) or is_url(recipe.store)):
                home = Path(os.path.relpath(home, recipe.store)).as_posix()
        recipe = recipe.model_copy(update={"history": f"{stem} in {home}"})
    return recipe


def checked_recipe(settings: Mapping[str, Any], label: str, base: str) -> Recipe:
    """`label` begins its messages, and relative paths start from `base`."""
    try:
        return anchored(Recipe.model_validate(settings), base)
    except ValidationError as error:
        raise UserError(f"{label}: {_explained(error)}") from None


def _copied(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _copied(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_copied(item) for item in value]
    return fspath(value) if isinstance(value, PathLike) else value


def read_recipe(location: str, label: str) -> tuple[str, bytes]:
    """The file's text, and its bytes."""
    try:
        if is_url(location):
            import fsspec

            system, path = fsspec.url_to_fs(location)
            opened = system.open(path, "rb")
        else:
            opened = Path(location).open("rb")  # noqa: SIM115
        with opened as file:
            raw = file.read(MAX_RECIPE_BYTES + 1)
        if len(raw) > MAX_RECIPE_BYTES:
            raise ValueError("is too large to be a recipe; give the path of a TOML file")
        return decode_text(raw)[0], raw
    except FileNotFoundError:
        raise UserError(f"{label}: no such recipe. Check the path.") from None
    except IsADirectoryError:
        raise UserError(
            f"{label} is a folder. Give a recipe's TOML file; `safelight init` writes one for photos."
        ) from None
    except (OSError, ValueError, ImportError) as error:
        raise UserError(f"{label}: {error}") from None


def parsed_toml(text: str, label: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{label} is not valid TOML: {error}.{_syntax_hint(text, str(error))}") from None


def _syntax_hint(text: str, message: str) -> str:
    place = re.search(r"line (\d+)", message)
    line = text.split("\n")[int(place[1]) - 1] if place else ""
    if "\\" in line:
        return " Write Windows paths with / or in single quotes."
    if re.search("[“”‘’]", line):
        return ' Use straight quotes (") in place of curly ones.'
    if re.search("[\u00a0\u200b\ufeff]", line):
        return " That line holds an invisible character; retype it."
    return " Text needs quotes, and numbers a decimal point." if "Invalid value" in message else ""


def apply_overrides(settings: dict[str, Any], overrides: Overrides) -> None:
    pairs = _copied(overrides).items() if isinstance(overrides, Mapping) else map(_parsed, overrides)
    for name, value in pairs:
        assign(settings, name, value)


def _parsed(assignment: str) -> tuple[str, Any]:
    name, equals, text = assignment.partition("=")
    if not equals or not name.strip():
        raise UserError(
            f"--set {name.partition('://')[0]}: write it as SETTING=VALUE, such as train.steps=500."
        )
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        value = text  # the shell has eaten the quotes
    if (isinstance(value, int | float) and text.lstrip().startswith("+")) or name.strip().endswith(
        ("+", "-", "*")
    ):
        raise UserError(f"--set {name.strip(' +-*')}: a value cannot be added to. Give the whole new value.")
    return name, value


def assign(settings: dict[str, Any], name: str, value: Any) -> None:
    *tables, last = re.sub(r"\[(\d+)\]", r".\1", name.strip()).split(".")
    table: Any = settings
    try:
        for part in tables:
            table = table[int(part)] if isinstance(table, list) else table.setdefault(part, {})
        table[int(last) if isinstance(table, list) else last] = value
    except (ValueError, IndexError, AttributeError, TypeError):
        raise UserError(
            f"--set {name}: the recipe has no such place. Lists count from 0, as in datasets.0.repeats=2."
        ) from None
    if tables == ["train"] and last in _ALTERNATIVES:
        table.pop(_ALTERNATIVES[last], None)


def sections_in(annotation: Any) -> Iterator[type[BaseModel]]:
    """The tables that a field's type holds."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from sections_in(argument)


def _setting_names(section: type[BaseModel] = Recipe, prefix: str = "") -> Iterator[str]:
    for name, field in section.model_fields.items():
        yield prefix + name
        for inner in sections_in(field.annotation):
            yield from _setting_names(inner, f"{prefix}{name}.")


def _suggestion(setting: str) -> str:
    known = list(_setting_names())
    table, _, leaf = setting.lower().rpartition(".")
    beside = {name.rpartition(".")[2]: name for name in known if name.rpartition(".")[0] == table}
    leaf = _USUAL_NAMES.get(leaf, leaf)
    close = [beside[name] for name in difflib.get_close_matches(leaf, beside, 1, 0.7)]
    close += [name for name in known if name.rpartition(".")[2] == leaf]
    return f"Did you mean {close[0]}?" if close else f"Known here: {', '.join(beside)}."


def _explained(error: ValidationError) -> str:
    known = {*_setting_names()}
    messages: dict[str, str] = {}
    # A misspelt key also leaves a required one missing, so the misspelling is told first.
    for detail in sorted(error.errors(), key=lambda detail: detail["type"] != "extra_forbidden"):
        path = list(detail["loc"])
        if detail["type"] == "extra_forbidden":
            text = f"unknown setting. {_suggestion('.'.join(p for p in path if isinstance(p, str)))}"
        else:
            while path and ".".join(p for p in path if isinstance(p, str)) not in known:
                path.pop()  # the names of a union's branches
            text = _plainly(detail)
        setting = ".".join(map(str, path))
        if not (detail["type"] == "too_short" and any(other.startswith(setting) for other in messages)):
            messages.setdefault(setting, f"{setting}: {text}" if setting else text)
    return "\n  ".join(messages.values())


def _plainly(detail: Mapping[str, Any]) -> str:
    if detail["type"] == "missing":
        return "is required; add it."
    if detail["type"] == "value_error":
        return f"{detail['ctx']['error']}."
    if detail["loc"] == ("datasets",):
        return "needs at least one table headed [[datasets]], with two brackets."
    if detail["type"] == "tuple_type":
        return "should be a list in [brackets]."
    if detail["type"] == "model_type":
        return "should be a table of settings."
    value = detail["input"]
    is_shown = (
        isinstance(value, int | float | str)
        and not re.search("[@?#]", str(value))
        and not {"credentials", "key_variable"} & set(detail["loc"])
    )
    shown = f", not {value!r}" if is_shown else ""
    plain = {"int_parsing": "should be a whole number", "float_parsing": "should be a number such as 0.5"}
    return f"{plain.get(detail['type'], detail['msg'].removeprefix('Input '))}{shown[:80]}."
