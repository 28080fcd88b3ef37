"""Arrow tables: as bytes, and from and to rows, of which only a few thousand are Python objects at a time."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeVar, get_type_hints

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

Row = TypeVar("Row")
ROWS_AT_ONCE = 4096
_TYPES = {int: pa.int64(), str: pa.string(), bool: pa.bool_(), bytes: pa.binary()}


def table_bytes(table: pa.Table, *, compressed: bool = False) -> bytes:
    sink, options = (
        pa.BufferOutputStream(),
        pa.ipc.IpcWriteOptions(compression="zstd" if compressed else None),
    )
    with pa.ipc.new_file(sink, table.schema, options=options) as writer:
        writer.write_table(table)
    return bytes(sink.getvalue())


def table_from(data: bytes) -> pa.Table:
    return pa.ipc.open_file(pa.py_buffer(data)).read_all()


def chunks_of(rows: Iterable[Row]) -> Iterator[list[Row]]:
    rows = iter(rows)
    while chunk := list(itertools.islice(rows, ROWS_AT_ONCE)):
        yield chunk


def table_of(kind: type[NamedTuple] | pa.Schema, rows: Iterable[Any]) -> pa.Table:
    schema: Any = kind
    if not isinstance(kind, pa.Schema):
        schema = pa.schema([(name, _TYPES[hint]) for name, hint in get_type_hints(kind).items()])
    batches = (
        pa.record_batch(list(map(list, zip(*chunk, strict=True))), schema) for chunk in chunks_of(rows)
    )
    return pa.concat_tables([schema.empty_table(), pa.Table.from_batches(batches, schema)]).combine_chunks()


def rows_of(table: pa.Table, names: tuple[str, ...]) -> Iterator[tuple]:
    for batch in table.select(names).to_batches(max_chunksize=ROWS_AT_ONCE):
        yield from zip(*(column.to_pylist() for column in batch.columns), strict=True)


def first_rows(column: pa.ChunkedArray) -> np.ndarray:
    """For each value, the row where it first occurs."""
    return pc.index_in(column, column).to_numpy()


def distinct(table: pa.Table, name: str) -> pa.Table:
    """The first row with each value of that column."""
    return table.filter(first_rows(table[name]) == np.arange(len(table)))
