"""Turning another trainer's settings into a recipe."""

from __future__ import annotations

import contextlib
import copy
import itertools
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomlkit

from ...configs import UserError, load_recipe
from ...configs.data import ALPHA
from ...configs.importers import ai_toolkit, kohya_gui, onetrainer, reading, sd_scripts
from ...configs.importers.common import Find
from ...configs.importers.report import ImportReport
from ...configs.importers.values import location
from ...configs.locations import is_hub_id, is_url
from ...configs.text import inert
from .files import check_is_new, relative_to, write_recipe

_LOCATIONS = """source text_encoders vae training_adapter path images control references mask to init file
tensorboard""".split()
_MISREAD = ValueError, TypeError, AttributeError, KeyError, OverflowError
_MOST_TRIALS = 500
_FILES = (".toml", ".json", ".yaml", ".yml")


def _words(arguments: list[str]) -> list[str]:
    """The first argument's command, then the further flags, which win."""
    first, *flags = arguments
    if first == "-":
        return reading.command_words(sys.stdin.read()) + flags
    if not flags and re.search(r"(^|\s)--\w", first):
        return reading.command_words(first)
    if re.search(r"\s--\w", first):
        return reading.command_words(first) + flags
    if first.lower().endswith(_FILES) and not first.startswith("--"):
        return ["--config_file", first, *flags]
    if flags and not first.lower().endswith((".sh", ".bat", ".cmd", ".ps1", ".txt")):
        return arguments
    return reading.command_words(reading.read_text(Path(first))) + flags


def _rebased(value: Any, folder: Path, name: str = "") -> Any:
    """A trainer's paths start from the working folder, and a recipe's from its own."""
    if isinstance(value, dict):
        is_token = "token" in value
        return {
            key: item if is_token and key == "init" else _rebased(item, folder, key)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [_rebased(item, folder, name) for item in value]
    if (
        name not in _LOCATIONS
        or not isinstance(value, str)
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


def _translated(script: str, flags: dict[str, Any], launcher: list[str]) -> ImportReport:
    if not isinstance(flags.get("config_file", ""), str):
        raise UserError("--config_file takes one file. Put its path in quotes if it has spaces.")
    file = Path(location(flags["config_file"])) if "config_file" in flags else None
    beside = file.parent if file else Path()

    def find(name: Any) -> Path:
        """Also near the settings' file, for settings that were copied from another machine."""
        path = Path(location(name))
        places = (path, beside / path, beside.absolute().parent / path, beside / path.name)
        return next((found for found in places if os.path.exists(found)), path)

    tables, others = reading.read_tables(file) if file else {}, flags.copy()
    others.pop("config_file", None)
    try:
        return _by_its_tool(script, tables, others, launcher, find, file)
    except _MISREAD:
        pass
    # The importers trust each value's shape. The one at fault is that without which they get further.
    given = {"file": tables, "command": others}
    for path in itertools.islice(_paths(given), _MOST_TRIALS):
        with contextlib.suppress(*_MISREAD):
            rest = _without(given, path)
            with contextlib.suppress(UserError):
                _by_its_tool(script, rest["file"], rest["command"], launcher, find, file)
            where = f"{file}: " if path[0] == "file" else "--"
            raise UserError(
                f"{where}{'.'.join(map(str, path[1:]))} has a value, or names a file, that its trainer "
                "would not take. Correct it, or remove it."
            )
    raise UserError(
        f"{file or 'The command'} has several values that its trainer would not take. Check it there."
    )


def _paths(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[Any, ...]]:
    """The innermost first."""
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from _paths(item, (*path, index))
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _paths(item, (*path, key))
            if path:
                yield *path, key


def _without(value: Any, path: tuple[Any, ...]) -> Any:
    value = inner = copy.deepcopy(value)
    for key in path[:-1]:
        inner = inner[key]
    del inner[path[-1]]
    return value


def _by_its_tool(
    script: str,
    tables: dict[str, Any],
    others: dict[str, Any],
    launcher: list[str],
    find: Find,
    file: Path | None,
) -> ImportReport:
    tables, others = copy.deepcopy((tables, others))
    flags = others | ({"config_file": str(file)} if file else {})
    if ai_toolkit.is_job(tables):
        return ai_toolkit.translate(tables, others, find)
    if onetrainer.is_config(tables):
        return onetrainer.translate(tables, others, find)
    if file and file.suffix.lower() == ".json" and kohya_gui.is_gui_file(tables):
        return kohya_gui.translate(tables, others, find)
    if isinstance(tables.get("datasets"), list):  # sd-scripts' dataset file, given by itself
        return sd_scripts.translate(script, {"dataset_config": str(file)} | others, launcher, find)
    return sd_scripts.translate(script, reading.training_file(tables) | flags, launcher, find)


@dataclass(frozen=True)
class Imported:
    recipe: str
    tool: str
    notes: list[str]
    carried_over: dict[str, str]
    not_needed: dict[str, str]
    unsupported: dict[str, str]
    """Each of the three is by the trainer's option: its setting here, or why it has none."""


def import_settings(arguments: list[str], recipe: Path) -> Imported:
    check_is_new(recipe)
    script, flags, launcher, replaced = reading.command_line(_words(arguments))
    report = _translated(script, flags, launcher)
    report.unsupported |= replaced
    settings = _rebased(report.settings, recipe.parent)
    load_recipe(settings)
    left_out = (f"Not carried over: {name}, as {why}." for name, why in report.unsupported.items())
    lines = [f"Imported from {report.tool}.", *report.notes, *left_out]
    head = "".join(f"# {inert(' '.join(line.split()))}\n" for line in lines)
    write_recipe(recipe, f"{head}\n{tomlkit.dumps(settings)}")
    return Imported(
        str(recipe.absolute()),
        report.tool,
        report.notes,
        report.carried,
        report.not_needed,
        report.unsupported,
    )
