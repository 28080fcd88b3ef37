"""The recipe's reference page, made from its schema."""

from __future__ import annotations

import json
import typing
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from .loading import sections_in
from .recipe import Recipe

_HEAD = """\
# Recipe reference

Made by `safelight schema --markdown`. Without that flag the command prints a JSON Schema for editors.

A recipe is one TOML file. Relative paths start from its folder, also in `--set`, and every location may be an
fsspec URL. An unknown key is an error. Only `model.source` and one dataset are required.
"""


def _choices(annotation: Any) -> list[str]:
    if typing.get_origin(annotation) is Literal:
        return [f"`{value}`" for value in typing.get_args(annotation)]
    return [choice for argument in typing.get_args(annotation) for choice in _choices(argument)]


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    return "" if field.default in (None, (), {}) else f"`{json.dumps(field.default)}`"


def _meaning(field: FieldInfo) -> str:
    text = " ".join((field.description or "").split())
    choices = _choices(field.annotation)
    return f"{text} One of {', '.join(choices)}." if len(choices) > 2 else text


def _tables(section: type[BaseModel], heading: str, path: str) -> Iterator[str]:
    lines = [f"## {heading}", "", " ".join((section.__doc__ or "").split()), ""]
    lines += ["| Setting | Default | Meaning |", "|---|---|---|"]
    inner = []
    for name, field in section.model_fields.items():
        if nested := next(sections_in(field.annotation), None):
            brackets = 2 if "tuple" in str(field.annotation) else 1
            inner.append((nested, f"`{'[' * brackets}{path}{name}{']' * brackets}`", f"{path}{name}."))
        if field.description:
            lines.append(f"| `{name}` | {_default(field)} | {_meaning(field)} |")
    yield "\n".join(lines) + "\n"
    for arguments in inner:
        yield from _tables(*arguments)


def reference() -> str:
    return "\n".join([_HEAD, *_tables(Recipe, "Top level", "")])


def json_schema() -> dict[str, Any]:
    schema = Recipe.model_json_schema()
    prompts = schema["$defs"]["Evaluate"]["properties"]["prompts"]["anyOf"][0]
    prompts["items"] = {"anyOf": [{"type": "string"}, prompts["items"]]}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}
