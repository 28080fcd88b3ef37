"""Files that hold the images themselves: Parquet, and WebDataset tars."""

from __future__ import annotations

import functools
import itertools
import json
import tarfile
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from ...configs.errors import UserError
from ...configs.text import decode_text
from ..images import SUFFIXES
from .folders import CAPTION_SUFFIXES
from .rows import as_text, candidates, choose_columns, column_name, column_notes, row_record
from .source import MAX_TEXT_BYTES, Blob, Record, Source, is_junk


def read_parquet(source: Source, names: list[str]) -> Iterator[Record]:
    for file in names:
        try:
            yield from _parquet_records(source, file)
        except pa.ArrowException as error:
            location = source.roots["data"].location(file)
            raise UserError(
                f"{location} cannot be read as Parquet ({error}). Replace or remove it."
            ) from None


def _parquet_records(source: Source, file: str) -> Iterator[Record]:
    import pyarrow.parquet as pq

    with source.roots["data"].open(file) as opened:
        parquet = pq.ParquetFile(opened)
        original = {column_name(name): name for name in parquet.schema_arrow.names}
        columns = choose_columns(source, original, file)
        yield from column_notes(columns, source, file)
        wanted = original if source.dataset.template else {name: original[name] for name in columns.values()}

        def embedded(row: dict[str, Any], number: int, column: str) -> Blob | None:
            value = row.get(column)
            data = value.get("bytes") if isinstance(value, dict) else value
            if not isinstance(data, bytes):
                return None
            return Blob("data", file, number, len(data), original[column])

        batches = parquet.iter_batches(64, columns=list(wanted.values()))
        for number, cells in enumerate(row for batch in batches for row in batch.to_pylist()):
            row = {name: cells[spelt] for name, spelt in wanted.items()}
            record = row_record(
                source, row, columns, file, f"{file}#{number}", functools.partial(embedded, row, number)
            )
            # As text, which lets the images' bytes go.
            record.fields = {name: as_text(value) for name, value in record.fields.items()}
            yield record


def _sample_and_suffix(member: tarfile.TarInfo) -> tuple[str, str]:
    folder, slash, base = member.name.removeprefix("./").rpartition("/")
    stem, _, suffix = base.partition(".")
    return folder + slash + stem, suffix.lower()


def read_webdataset(source: Source, names: list[str]) -> Iterator[Record]:
    """Members are read where they lie and never unpacked."""
    for file in names:
        try:
            with source.roots["data"].open(file) as opened, tarfile.open(fileobj=opened, mode="r:") as tar:
                members = [member for member in tar if member.isreg() and not member.issparse()]
                opened.seek(tar.offset)
                # tarfile stops in silence at a damaged header, as it does at the closing block of zeros.
                if opened.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                    raise tarfile.ReadError("it is cut short or damaged")
        except tarfile.TarError as error:
            raise UserError(
                f"{source.roots['data'].location(file)} is not an intact, uncompressed tar ({error}). "
                "Decompress, replace or remove it."
            ) from None
        members = [m for m in members if not any(map(is_junk, m.name.removeprefix("./").split("/")))]
        for sample, group in itertools.groupby(members, lambda member: _sample_and_suffix(member)[0]):
            blobs = {_sample_and_suffix(m)[1]: Blob("data", file, m.offset_data, m.size) for m in group}
            yield _sample_record(source, f"{file}/{sample}", blobs)


def _sample_record(source: Source, path: str, blobs: dict[str, Blob]) -> Record:
    def member(role: str) -> tuple[str, Blob] | None:
        chosen = getattr(source.dataset.columns, role)
        for suffix, blob in blobs.items():
            name, _, kind = suffix.rpartition(".")
            named = name in candidates(source, role) or (role == "image" and not chosen and not name)
            if suffix == (chosen or "").lower() or (named and kind in SUFFIXES):
                return suffix, blob
        return None

    if not (image := member("image")):
        return Record(path, fault=f"has no image member, only {', '.join(blobs)}")
    record = Record(f"{path}.{image[0]}", image[1])
    record.control, record.mask = (
        found[1] if (found := member(role)) else None for role in ("control", "mask")
    )
    chosen = source.dataset.columns.caption
    suffixes = (chosen.lower(),) if chosen else CAPTION_SUFFIXES
    record.caption = next((blobs[suffix] for suffix in suffixes if suffix in blobs), None)
    if "json" in blobs:
        try:
            if blobs["json"].size > MAX_TEXT_BYTES:
                raise ValueError
            fields = json.loads(decode_text(source.read(blobs["json"]))[0])
            row = {column_name(name): as_text(value) for name, value in fields.items()}
        except (ValueError, AttributeError, RecursionError):
            return Record(record.path, fault="has a .json member that is not a JSON object of at most 1 MiB")
        caption, record.negative = (
            next((row[name] for name in candidates(source, role) if name in row), None)
            for role in ("caption", "negative")
        )
        record.caption = record.caption or caption
        record.fields = row if source.dataset.template else {}
    return record
