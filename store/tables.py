"""Arrow tables as bytes."""

from __future__ import annotations

import pyarrow as pa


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
