"""Rows with named columns, whatever file they come from."""

from __future__ import annotations

import json
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from ...configs.data import MOST_REFERENCES
from ...configs.errors import UserError, some
from ...configs.locations import has_credentials
from ...configs.text import tidy
from .source import Blob, Record, Source, Unusable

USUAL_COLUMNS = {
    "image": (
        "file_name",
        "image",
        "image_path",
        "image_file_name",
        "filename",
        "path",
        "file",
        "jpg",
        "png",
    ),
    "caption": ("text", "caption", "prompt", "txt", "tags"),
    "control": ("conditioning_image", "conditioning_image_file_name", "control", "control_image"),
    "mask": ("mask", "mask_file_name", "mask_image"),
    "negative": ("negative", "negative_prompt"),
}
_REFERENCES = re.compile(r"(control_path|references?)(_\d+)?")  # the first is musubi-tuner's


def column_name(name: object) -> str:
    """`File Name` and `file_name` are one column."""
    return tidy(str(name)).lower().replace(" ", "_").replace("-", "_")


def candidates(source: Source, role: str) -> tuple[str, ...]:
    chosen = getattr(source.dataset.columns, role)
    return (column_name(chosen),) if chosen else USUAL_COLUMNS[role]


def choose_columns(source: Source, names: Iterable[str], file: str) -> dict[str, str]:
    """The column of each role that has one."""
    names, columns = list(names), {}
    for role in USUAL_COLUMNS:
        if found := [name for name in candidates(source, role) if name in names]:
            columns[role] = found[0]
        elif role == "image" or getattr(source.dataset.columns, role):
            location = source.roots["data"].location(file)
            raise UserError(
                f"{location} has no {role} column ({candidates(source, role)[0]}), "
                f"only {some(names, 12) or 'unnamed ones'}. Name it in {source.setting}.columns.{role}."
            )
    for number, name in enumerate(map(column_name, source.dataset.columns.references)):
        if name not in names:
            raise UserError(
                f"{source.roots['data'].location(file)} has no column {name}, only {some(names, 12)}. "
                f"Correct {source.setting}.columns.references."
            )
        columns[f"references.{number}"] = name
    if not (source.dataset.columns.references or source.dataset.references) and (
        found := sorted(filter(_REFERENCES.fullmatch, names))
    ):
        source.offers["references"] = found
        source.notes["references"] = (
            f"Its table has {some(found)}, which is not used. "
            f"To train an edit, set {source.setting}.columns.references = {json.dumps(found)}."
        )
    return columns


def offer_caption_columns(
    source: Source, columns: Mapping[str, str], rows: Iterable[Mapping[str, Any]]
) -> None:
    """Without one of a usual name: the columns with words in these rows, for `init` and for messages."""
    if "caption" not in columns and not source.dataset.template:
        wordy = {name for row in rows for name, value in row.items() if " " in (as_text(value) or "").strip()}
        if found := sorted(filter(None, wordy - set(columns.values()))):
            source.offers["columns"] = found
            source.notes["columns"] = (
                f"Its table has text in {some(found)}, which is not used. "
                f'For captions from there, set {source.setting}.columns.caption = "{found[0]}".'
            )


def column_notes(columns: Mapping[str, str], source: Source, file: str) -> Iterator[Record]:
    if "caption" not in columns and not source.dataset.template:
        yield Record(
            file, notes=(f"has no caption column; if it does, name it in {source.setting}.columns.caption",)
        )


def as_text(value: Any) -> str | None:
    if isinstance(value, list | tuple):
        return ", ".join(filter(None, map(as_text, value)))
    return None if value is None or isinstance(value, dict | bytes) else str(value)


def as_caption(row: Mapping[str, Any], column: str) -> str | tuple[str, ...] | None:
    """A list stays one, as it may hold alternatives; but not one that is called tags."""
    if isinstance(value := row.get(column), list) and column != "tags":
        return tuple(filter(None, map(as_text, value)))
    return as_text(value)


def json_row(text: str) -> dict[str, Any]:
    """Raises ValueError for anything but a JSON object."""
    try:
        return {column_name(name): value for name, value in json.loads(text).items()}
    except (AttributeError, RecursionError):
        raise ValueError("no object") from None


def row_record(
    source: Source,
    row: Mapping[str, Any],
    columns: Mapping[str, str],
    file: str,
    label: str,
    embedded: Callable[[str], Blob | None] = lambda _: None,
) -> Record:
    """`label` names the row. `embedded` gives the blob of a column whose bytes are in the file itself."""

    def located(cell: Any) -> Blob | None:
        name = as_text(cell.get("path") if isinstance(cell, dict) else cell)
        return source.locate(name, file) if name and name.strip() else None

    def blob(role: str) -> Blob | None:
        column = columns.get(role, "")
        return embedded(column) or located(row.get(column))

    def references(role: str) -> Iterator[Blob]:
        cell = row.get(columns[role])
        for found in map(located, cell) if cell and isinstance(cell, list) else [blob(role)]:
            if not found:
                raise Unusable(f"lacks a reference in its {columns[role]} column")
            yield found

    record = Record(label, fields=row if source.dataset.template else {})
    record.caption = as_caption(row, columns["caption"]) if "caption" in columns else None
    record.negative = as_text(row.get(columns["negative"])) if "negative" in columns else None
    named = row.get(columns["image"])
    if isinstance(named, str) and named.strip() and not has_credentials(named):
        record.path = posixpath.join(posixpath.dirname(file), named.strip().replace("\\", "/"))
    try:
        record.image = blob("image")
        if record.image is None:
            raise Unusable(f"has nothing in its {columns['image']} column")
        if not record.image.column:
            record.path = record.image.file
        record.control, record.mask = blob("control"), blob("mask")
        roles = (role for role in columns if role.startswith("references."))
        record.references = tuple(found for role in roles for found in references(role))
        if len(record.references) > MOST_REFERENCES:
            raise Unusable(f"has more than {MOST_REFERENCES} references")
    except Unusable as error:
        record.fault = f"({label}) {error}" if record.path != label else str(error)
    return record
