"""Lists of files: CSV, JSON Lines, and kohya's metadata JSON."""

from __future__ import annotations

import csv
import io
import itertools
import json
import posixpath
from collections.abc import Iterator
from typing import Any

from ...configs.errors import UserError
from ...configs.text import decode_text
from ..images import LFS_ADVICE, LFS_POINTER, SUFFIXES
from .rows import (
    as_text,
    candidates,
    choose_columns,
    column_name,
    column_notes,
    json_row,
    offer_caption_columns,
    row_record,
)
from .source import MAX_TEXT_BYTES, Blob, Record, Source, Unusable, is_image, split_suffix

TABLE_SUFFIXES = ("csv", "tsv", "jsonl", "ndjson")
MAX_TABLE_BYTES = 2 * 2**30
_DELIMITERS = ",;\t|"
_TITLE_ROWS = 20

Rows = Iterator[tuple[int, dict[str, Any]]]


def _refusal(source: Source, file: str, line: int | None, what: str) -> UserError:
    return UserError(f"{source.roots['data'].location(file)}{f', line {line}' if line else ''}: {what}.")


def _text(source: Source, file: str) -> tuple[str, tuple[str, ...]]:
    if source.files()[file].size > MAX_TABLE_BYTES:
        raise _refusal(source, file, None, "is over 2 GiB; split it, or use Parquet")
    try:
        text, warning = decode_text(source.read(Blob("data", file)), source.dataset.encoding)
    except ValueError as error:
        raise _refusal(source, file, None, f"{error}, or set {source.setting}.encoding") from None
    if text.startswith(LFS_POINTER.decode()):
        raise _refusal(source, file, None, LFS_ADVICE)
    return text, (warning,) if warning else ()


def _header(source: Source, text: str) -> tuple[str, int]:
    """The delimiter and the header's line: spreadsheets choose the one, and put titles above the other."""
    start = text[: _TITLE_ROWS * MAX_TEXT_BYTES]
    lines = [line[:2000] for line in start.split("\n", _TITLE_ROWS)[:_TITLE_ROWS]]
    wanted, best = set(candidates(source, "image")), (0, ",", 0)
    for number, line in enumerate(lines):
        try:
            delimiter = csv.Sniffer().sniff(line, _DELIMITERS).delimiter
        except csv.Error:  # a line of one cell
            delimiter = ","
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        if wanted & set(map(column_name, cells)):
            return delimiter, number
        if (filled := sum(map(bool, cells))) > best[0]:
            best = (filled, delimiter, number)
    return best[1:]


def _csv_rows(source: Source, file: str, text: str) -> Rows:
    if not text.strip():
        return
    delimiter, skipped = _header(source, text)
    csv.field_size_limit(max(csv.field_size_limit(), MAX_TEXT_BYTES))
    lines = itertools.islice(io.StringIO(text), skipped, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = skipped + 1
    try:
        header = [column_name(cell) for cell in next(reader, [])]
        choose_columns(source, filter(None, header), file)
        if twice := [name for name in header if name and header.count(name) > 1]:
            raise _refusal(source, file, line, f"two columns are named {twice[0]}; rename one")
        line = skipped + reader.line_num + 1
        for cells in reader:
            if any(cell.strip() for cell in cells[len(header) :]):
                raise _refusal(
                    source, file, line, f'has too many cells; put "quotes" around text with {delimiter!r}'
                )
            if any(cell.strip() for cell in cells) and [column_name(cell[:99]) for cell in cells] != header:
                yield line, dict(itertools.zip_longest(header, cells[: len(header)]))
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise _refusal(source, file, line, f"is not valid CSV ({error}); check its quotes") from None


def _json_rows(source: Source, file: str, text: str) -> Rows:
    for line, content in enumerate(io.StringIO(text), 1):
        if len(content) > MAX_TEXT_BYTES:
            raise _refusal(source, file, line, "is over 1 MiB long; write one JSON object on each line")
        if content := content.strip().lstrip("\ufeff"):
            try:
                yield line, json_row(content)
            except ValueError:
                raise _refusal(source, file, line, "is not a JSON object; write one on each line") from None


def read_tables(source: Source, names: list[str]) -> Iterator[Record]:
    for file in names:
        text, notes = _text(source, file)
        read_rows = _csv_rows if split_suffix(file)[1] in ("csv", "tsv") else _json_rows
        rows = list(read_rows(source, file, text))
        if not rows:
            continue
        columns = choose_columns(source, {name: 0 for _, row in rows for name in row if name}, file)
        if notes:
            yield Record(file, notes=notes)
        offer_caption_columns(source, columns, (row for _, row in rows[:100]))
        yield from column_notes(columns, source, file)
        for line, row in rows:
            yield row_record(source, row, columns, file, f"{file}, line {line}")


def has_image_column(source: Source, file: str) -> bool:
    """Whether a table that merely lies in a folder is a list of its images."""
    start = source.read(Blob("data", file, 0, 2**16)).replace(b"\0", b"").decode("latin-1")
    breaks = str.maketrans(dict.fromkeys(_DELIMITERS + '"{:\r\xef\xbb\xbf\xff\xfe', "\n"))
    cells = start.translate(breaks).split("\n")
    return bool(set(candidates(source, "image")) & set(map(column_name, cells)))


def is_other_json(source: Source, file: str) -> bool:
    """Whether a file with the name of kohya's metadata is something else, such as an album's description."""
    try:
        is_small = source.files()[file].size <= MAX_TEXT_BYTES
        content = json.loads(_text(source, file)[0]) if is_small else {}
    except (UserError, ValueError, RecursionError):
        return False  # the reader says what is wrong
    return not isinstance(content, dict) or not all(isinstance(entry, dict) for entry in content.values())


def _with_suffix(source: Source, reference: str, file: str) -> str:
    """Older kohya files name an image without its suffix."""
    if not is_image(reference):
        for suffix in ("png", "jpg", *sorted(SUFFIXES), "PNG", "JPG", "JPEG"):
            try:
                source.locate(f"{reference}.{suffix}", file)
            except Unusable:
                continue
            return f"{reference}.{suffix}"
    return reference


def read_kohya_json(source: Source, names: list[str]) -> Iterator[Record]:
    # Its tools write each step's file from the one before, so the last has the most.
    file = max(names, key=lambda name: source.files()[name].size)
    text, notes = _text(source, file)
    try:
        entries = [(path, dict(entry)) for path, entry in json.loads(text).items()]
    except (ValueError, AttributeError, TypeError, RecursionError):
        what = 'is not kohya metadata, {"image": {"caption": "..."}}; correct it or set the format'
        raise _refusal(source, file, None, what) from None
    if notes:
        yield Record(file, notes=notes)
    for path, entry in entries:
        row = {column_name(name): value for name, value in entry.items()}
        row["image"] = _with_suffix(source, path, file)
        chosen = source.dataset.columns.caption
        parts = [row.get(column_name(chosen))] if chosen else [row.get("caption"), row.get("tags")]
        row["whole caption"] = as_text(parts)
        columns = {"image": "image", "caption": "whole caption", "negative": "negative"}
        yield row_record(source, row, columns, file, posixpath.basename(file))
