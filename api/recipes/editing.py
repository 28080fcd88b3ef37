"""Changing a recipe's file, with its comments and its order kept."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError

from ...configs import Recipe, UserError, form
from ...configs.loading import MAX_RECIPE_BYTES, assign, parsed_toml, read_recipe, recipe_in
from ...configs.redaction import redacted
from ...configs.text import composed
from ...data.captions import mentions
from ...store.run_records import RunRecord
from ..edited_files import no_other_edit, replace_file, version_of

_TABLES = {"caption": "autocaption", "curate": "curate", "mask": "automask"}
_STRING_OR_COMMENT = re.compile(
    r'"""(?:\\.|[^\\])*?"{3,5}|"(?:\\.|[^"\\])*"|#[^\r\n]*|' r"'''.*?'{3,5}|'[^']*'", re.DOTALL
)


def _at(settings: Any, name: str) -> Any:
    try:
        for part in filter(None, name.split(".")):
            settings = settings[int(part) if isinstance(settings, list) else part]
    except (LookupError, ValueError, TypeError):
        return None
    return settings


def _comments(text: str) -> dict[str, str]:
    """Each comment, with the line that it ends."""
    found = (each for each in _STRING_OR_COMMENT.finditer(text) if each[0].startswith("#"))
    return {each[0]: text[text.rfind("\n", 0, each.start()) + 1 : each.end()].strip() for each in found}


@dataclass(frozen=True)
class RecipeFile:
    """As it was when it was opened."""

    location: str
    text: str
    version: str
    line_end: str

    @classmethod
    def open(cls, location: str) -> RecipeFile:
        text, raw = read_recipe(location, os.path.basename(location))
        return cls(location, text, version_of(raw), "\r\n" if b"\r\n" in raw else "\n")

    @property
    def has_credentials(self) -> bool:
        return redacted(self.text) != self.text

    def _document(self) -> tomlkit.TOMLDocument:
        name = os.path.basename(self.location)
        try:
            parsed_toml(self.text, name)
            return tomlkit.parse(self.text)
        except (RecursionError, TOMLKitError):
            raise UserError(f"{name}: its lists or tables are nested far too deep. Remove those.") from None

    def groups(self) -> list[form.Group]:
        datasets = self._document().get("datasets")
        return form.groups(len(datasets) if isinstance(datasets, list) else 0)

    def _fields(self) -> dict[str, form.Field]:
        return {field.name: field for group in self.groups() for field in group.fields}

    def texts(self) -> dict[str, str]:
        """That of each field whose setting is given, without any credential."""
        document = self._document()
        texts = (
            (name, form.text_of(each.kind, _at(document, name))) for name, each in self._fields().items()
        )
        return {name: redacted(text) for name, text in texts if text}

    def save_text(self, text: str, version: str) -> None:
        """It has to be a valid recipe."""
        content = text.replace("\r\n", "\n").replace("\n", self.line_end).encode(errors="replace")
        if len(content) > MAX_RECIPE_BYTES:
            raise UserError(f"A recipe has at most {MAX_RECIPE_BYTES:,} bytes. Shorten it.")
        recipe_in(text, self.location)
        replace_file(os.path.realpath(self.location), version, content, MAX_RECIPE_BYTES)

    def save_values(self, values: Mapping[str, Any], version: str) -> None:
        """None removes a setting."""
        document = self._document()
        for name, value in values.items():
            table, _, last = name.rpartition(".")
            if value is not None:
                assign(document, name, value)
            elif _at(document, name) is not None:
                del _at(document, table)[last]
        text = tomlkit.dumps(document)
        # What goes, or is written anew, takes its comments along. They stay at the end, with their lines.
        if lost := [line for comment, line in _comments(self.text).items() if comment not in text]:
            text = "\n".join([text, *(line if line[0] == "#" else f"# {line}" for line in lost), ""])
        self.save_text(text, version)

    def save_texts(self, texts: Mapping[str, str], version: str) -> None:
        """Those of the fields that have been edited."""
        fields, values = self._fields(), dict[str, Any]()
        if unknown := texts.keys() - fields.keys():
            raise UserError(f"{min(unknown)}: the recipe has no such setting. Open it again.")
        for name in (name for name in fields if name in texts):  # a table comes before its settings
            if values.get(name.partition(".")[0], True) is not None:
                values[name] = form.value_of(fields[name].kind, texts[name])
        self.save_values(values, version)


def by_setting(message: str, names: list[str]) -> dict[str, str]:
    """Each line of a refusal under the first of the settings' `names` that it is about, or else under ""."""
    found: dict[str, str] = {}
    for line in re.sub(r"^.*?\.toml: ", "", message, count=1, flags=re.IGNORECASE).split("\n  "):
        place, _, text = line.partition(": ")
        if own := next((name for name in names if f"{place}.".startswith(f"{name}.")), None):
            found[own] = text[:1].upper() + text[1:]
            continue
        # A rule of a whole table names its settings without the table.
        words = re.findall(r"[\w.]*\w", line)
        named = {word for word in words if "." in word} | {f"{place}.{word}" for word in words}
        own = next((name for name in names if name in named), "")
        found[own] = f"{found.get(own, '')} {line}".strip()
    return found


def change_setting(location: str, assignment: str) -> None:
    """As in `train.steps=500`."""
    name, _, text = assignment.partition("=")
    with no_other_edit():
        file = RecipeFile.open(location)
        file.save_texts({name: text}, file.version)


def left_out(recipe: Recipe) -> list[tuple[int, str]]:
    """The dataset and the path of each image that `exclude` names by itself."""
    patterns = ((index, each) for index, dataset in enumerate(recipe.datasets) for each in dataset.exclude)
    return [(index, pattern[2:]) for index, pattern in patterns if pattern.startswith("./")]


def leave_out(location: str, dataset: int, path: str, *, is_out: bool) -> None:
    """Name an image in its dataset's `exclude`, or no longer."""
    name, entry = f"datasets.{dataset}.exclude", f"./{composed(path)}"
    with no_other_edit():
        file = RecipeFile.open(location)
        patterns = _at(file._document(), name) or tomlkit.array().multiline(True)
        with contextlib.suppress(ValueError):
            patterns.remove(entry)
        if is_out:
            patterns.append(entry)
        file.save_values({name: patterns or None}, file.version)


def _table_of(stage: str) -> str:
    if stage not in _TABLES:
        raise UserError(f"There is no optional stage by that name. Choose from {', '.join(_TABLES)}.")
    return _TABLES[stage]


def is_on(recipe: Recipe, stage: str) -> bool:
    return stage not in _TABLES or getattr(recipe, _TABLES[stage]) is not None


def stage_at_fault(record: RunRecord) -> str | None:
    """The optional stage that a run has failed in, or whose settings it has refused beforehand."""
    setting = record.error.message.partition(".")[0] if record.error else ""
    unfinished = {name for name, entry in record.stages.items() if not entry.done}
    return next((name for name, table in _TABLES.items() if table == setting or name in unfinished), None)


def turn_off(location: str, stage: str) -> None:
    change_setting(location, f"{_table_of(stage)}=")


def turn_on(location: str, stage: str) -> None:
    """Give the recipe the table that an optional stage needs, as `init` would write it."""
    table = _table_of(stage)
    with no_other_edit():
        file = RecipeFile.open(location)
        recipe = recipe_in(file.text, location)
        if is_on(recipe, stage):
            return
        values: dict[str, Any] = {table: tomlkit.table()}
        if stage == "caption":
            values["autocaption.rewrite"] = True
            if not recipe.captions.trigger and any(mentions(d.caption or "", "sks") for d in recipe.datasets):
                values["captions.trigger"] = "sks"  # which the caption that these replace had in it
        file.save_values(values, file.version)
