"""Dataset layouts, and the records that each gives."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from ...configs.errors import some
from .archives import read_columnar, read_webdataset
from .detection import detect_layout
from .folders import read_folder, read_kohya_folders
from .source import Record, Source, is_image
from .tables import read_kohya_json, read_tables

_READERS: dict[str, Callable[[Source, list[str]], Iterator[Record]]] = {
    "table": read_tables,
    "parquet": read_columnar,
    "arrow": read_columnar,
    "webdataset": read_webdataset,
    "kohya_json": read_kohya_json,
    "kohya": read_kohya_folders,
    "folder": read_folder,
}


def read_records(source: Source) -> tuple[str, Iterator[Record]]:
    """The layout's name and the records."""
    layout, files, names = detect_layout(source)
    if not files:
        return layout, iter(())
    records = _READERS[layout](source, files)
    if layout in ("table", "kohya_json"):
        records = _noting_unlisted(records, files[0], names)
    return layout, records


def _noting_unlisted(records: Iterator[Record], table: str, names: list[str]) -> Iterator[Record]:
    unlisted = set(filter(is_image, names))
    for record in records:
        unlisted.difference_update(blob.file for _, blob in record.pictures)
        yield record
    if unlisted:
        yield Record(table, notes=(f"leaves out images that lie beside it: {some(sorted(unlisted), 3)}",))
