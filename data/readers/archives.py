"""Files that hold the images themselves: Parquet, Arrow, and WebDataset tars."""

from __future__ import annotations

import functools
import itertools
import tarfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import pyarrow as pa

from ...configs.text import decode_text
from ..images import SUFFIXES
from .containers import read_arrow, unreadable
from .folders import CAPTION_SUFFIXES
from .rows import (
    as_caption,
    as_text,
    candidates,
    choose_columns,
    column_name,
    column_notes,
    json_row,
    offer_caption_columns,
    row_record,
)
from .source import MAX_TEXT_BYTES, Blob, Record, Source, is_junk


def read_columnar(source: Source, names: list[str]) -> Iterator[Record]:
    import pyarrow.parquet as pq

    folder = source.roots["data"]
    for file in names:
        kind = "Arrow" if file.lower().endswith(".arrow") else "Parquet"
        try:
            if kind == "Arrow":
                table = read_arrow(folder, file)
                yield from _records(source, file, table.schema, functools.partial(_batches, table))
            else:
                with folder.open(file) as opened:
                    parquet = pq.ParquetFile(opened)
                    batches = functools.partial(parquet.iter_batches, 64, None)
                    yield from _records(source, file, parquet.schema_arrow, batches)
        except pa.ArrowException as error:
            raise unreadable(
                folder, file, f"cannot be read as {kind} ({error}). Replace or remove it"
            ) from None


def _batches(table: pa.Table, columns: list[str]) -> list[pa.RecordBatch]:
    return table.select(columns).to_batches(64)


def parquet_rows(source: Source, file: str) -> int | None:
    """The number of rows; 0 if it has no image column, and None if it cannot be read."""
    import pyarrow.parquet as pq

    try:
        with source.roots["data"].open(file) as opened:
            parquet = pq.ParquetFile(opened)
    except pa.ArrowException:
        return None
    names = set(map(column_name, parquet.schema_arrow.names))
    return 0 if names.isdisjoint(candidates(source, "image")) else parquet.metadata.num_rows


def _records(
    source: Source, file: str, schema: pa.Schema, batches: Callable[[list[str]], Iterable[pa.RecordBatch]]
) -> Iterator[Record]:
    original = {column_name(name): name for name in schema.names}
    columns = choose_columns(source, original, file)
    if "caption" not in columns:
        texts = [field.name for field in schema if field.type in (pa.string(), pa.large_string())]
        first = (row for batch in itertools.islice(batches(texts), 1) for row in batch.to_pylist())
        offer_caption_columns(source, columns, ({column_name(n): v for n, v in row.items()} for row in first))
    yield from column_notes(columns, source, file)
    wanted = original if source.dataset.template else {name: original[name] for name in columns.values()}

    def embedded(row: dict[str, Any], number: int, column: str) -> Blob | None:
        value = row.get(column)
        data = value.get("bytes") if isinstance(value, dict) else value
        return Blob("data", file, number, len(data), original[column]) if isinstance(data, bytes) else None

    rows = (row for batch in batches(list(wanted.values())) for row in batch.to_pylist())
    for number, cells in enumerate(rows):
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


def tar_members(source: Source, file: str) -> list[tarfile.TarInfo]:
    folder = source.roots["data"]
    try:
        with folder.open(file) as opened, tarfile.open(fileobj=opened, mode="r:") as tar:
            members = [member for member in tar if member.isreg() and not member.issparse()]
            opened.seek(tar.offset)
            # tarfile stops in silence at a damaged header, as it does at the closing block of zeros.
            if opened.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError("it is cut short or damaged")
    except tarfile.TarError as error:
        what = f"is not an intact, uncompressed tar ({error}). Decompress, replace or remove it"
        raise unreadable(folder, file, what) from None
    return [m for m in members if not any(map(is_junk, m.name.removeprefix("./").split("/")))]


def read_webdataset(source: Source, names: list[str]) -> Iterator[Record]:
    """Members are paired by name, read where they lie, and never unpacked."""
    for file in names:
        samples: dict[str, list[dict[str, Blob]]] = defaultdict(lambda: [{}])
        for member in tar_members(source, file):
            sample, suffix = _sample_and_suffix(member)
            if suffix in samples[sample][-1]:  # shards that were joined can repeat a name
                samples[sample].append({})
            samples[sample][-1][suffix] = Blob("data", file, member.offset_data, member.size)
        for sample, repeats in samples.items():
            yield from (_sample_record(source, f"{file}/{sample}", blobs) for blobs in repeats)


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
    for name in map(str.lower, source.dataset.columns.references):
        fitting = [blob for suffix, blob in blobs.items() if name in (suffix, suffix.rpartition(".")[0])]
        if len(fitting) != 1:
            record.fault = f"needs one member {name} as its reference, and has {', '.join(blobs)}"
        record.references += tuple(fitting)
    chosen = source.dataset.columns.caption
    suffixes = (chosen.lower(),) if chosen else CAPTION_SUFFIXES
    record.caption = next((blobs[suffix] for suffix in suffixes if suffix in blobs), None)
    if "json" in blobs:
        try:
            if blobs["json"].size > MAX_TEXT_BYTES:
                raise ValueError
            row = json_row(decode_text(source.read(blobs["json"]), source.dataset.encoding)[0])
        except ValueError:
            return Record(record.path, fault="has a .json member that is not a JSON object of at most 1 MiB")
        caption, negative = (
            next((name for name in candidates(source, role) if name in row), "")
            for role in ("caption", "negative")
        )
        record.caption, record.negative = (
            record.caption or as_caption(row, caption),
            as_text(row.get(negative)),
        )
        record.fields = row if source.dataset.template else {}
    return record
