"""The recipe's schema as the fields of a form, and each value as the text of its field."""

from __future__ import annotations

import contextlib
import types
import typing
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import tomlkit
from pydantic import BaseModel
from pydantic.fields import FieldInfo
from tomlkit.items import Float, Item

from .loading import sections_in
from .quality import Prompt
from .recipe import Recipe

COMMON = {
    "model.source": "Base model",
    "name": "Name",
    "captions.trigger": "Trigger word",
    "train.steps": "Steps",
    "train.learning_rate": "Learning rate",
    "method.rank": "Rank",
    "buckets.resolution": "Resolution",
    "train.batch_size": "Batch size",
    "datasets.0.caption": "Default caption",
    "export.to": "Output folder",
    "evaluate.prompts": "Test prompts",
}
"""The settings that people change most, with what they call them."""
ON = "on"
"""The text of an optional table that the recipe has."""


@dataclass(frozen=True)
class Field:
    name: str
    """As `--set` takes it."""
    help: str
    kind: Literal["text", "lines", "value", "table"]
    """A string; a list with an entry on each line; anything else, in TOML; or a table that is on or off."""
    default: str = ""
    choices: tuple[str, ...] = ()


@dataclass(frozen=True)
class Group:
    name: str
    help: str
    fields: list[Field]


def _branches(annotation: Any) -> Iterator[Any]:
    origin = typing.get_origin(annotation)
    if origin is Annotated:
        yield from _branches(typing.get_args(annotation)[0])
    elif origin in (typing.Union, types.UnionType):
        for argument in typing.get_args(annotation):
            yield from _branches(argument)
    elif annotation is not type(None):
        yield annotation


def _is_words(annotation: Any) -> bool:
    return annotation in (str, Prompt) or typing.get_origin(annotation) is Literal


def _help(text: str | None) -> str:
    return " ".join((text or "").split())


def _field(name: str, info: FieldInfo) -> Field:
    first, *others = _branches(info.annotation)
    kind: Any = "value"
    choices: tuple[str, ...] = ("true", "false") if first is bool else ()
    if not others and _is_words(first):
        kind, choices = "text", typing.get_args(first)
    elif not others and typing.get_origin(first) is tuple:
        kind = "lines" if _is_words(next(_branches(typing.get_args(first)[0]))) else kind
    # Lists of tables, such as the gates, have no text of their own.
    help = info.description or f"In TOML, as `[{{ ... }}]`. {next(sections_in(first)).__doc__}"
    has_default = not info.is_required() and info.default not in (None, (), {})
    return Field(name, _help(help), kind, text_of(kind, info.default) if has_default else "", choices)


def _groups(section: type[BaseModel], name: str, datasets: int, is_optional: bool = False) -> Iterator[Group]:
    fields = [Field(name, "", "table")] if is_optional else []
    inner: list[Group] = []
    for own, info in section.model_fields.items():
        path, kind = f"{name}.{own}".lstrip("."), next(_branches(info.annotation))
        if path == "datasets":
            for index in range(datasets):
                inner += _groups(next(sections_in(kind)), f"datasets.{index}", 0)
        elif isinstance(kind, type) and issubclass(kind, BaseModel):
            inner += _groups(kind, path, 0, info.default is None)
        else:
            fields.append(_field(path, info))
    yield Group(name, _help(section.__doc__), fields)
    yield from inner


def groups(datasets: int) -> list[Group]:
    """One for each table of a recipe with so many datasets. The top level's has no name."""
    return list(_groups(Recipe, "", datasets))


def _inline(value: Any) -> str:
    if isinstance(value, Mapping):
        pairs = (f"{tomlkit.key(name).as_string()} = {_inline(item)}" for name, item in value.items())
        return f"{{ {', '.join(pairs)} }}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_inline, value))}]"
    if not isinstance(value, Float):  # which keeps its spelling, such as 1e-4
        value = tomlkit.item(value.unwrap() if isinstance(value, Item) else value)
    return str(value.as_string())


def _is_plain(text: str) -> bool:
    """Whether it can stand without quotes, and be read back as it is."""
    return text == text.strip() and text.isprintable() and text not in ("", "[]") and text[0] not in '"{'


def text_of(kind: str, value: Any) -> str:
    """Empty for a setting that is not given."""
    if value is None:
        return ""
    if kind == "table":
        return ON
    if kind == "lines" and isinstance(value, list | tuple) and value:
        return "\n".join(text_of("text", item) for item in value)
    return str(value) if isinstance(value, str) and _is_plain(value) else _inline(value)


def value_of(kind: str, text: str) -> Any:
    """None for an empty field. What is not TOML is a string, which the schema may then refuse."""
    if not (text := text.strip()):
        return None
    if kind == "table":
        return tomlkit.table()
    if kind == "lines" and text != "[]":
        lines = tomlkit.array()
        lines.extend(value_of("text", line) for line in text.split("\n") if line.strip())
        return lines.multiline(len(lines) > 1)
    if kind == "value" or not _is_plain(text):
        with contextlib.suppress(ValueError, RecursionError):
            return tomlkit.value(text)
    return text
