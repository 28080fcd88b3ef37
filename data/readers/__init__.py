"""Dataset layouts: which one a dataset has, and its records."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Callable, Iterator

from ...configs.errors import UserError, some
from .archives import read_parquet, read_webdataset
from .folders import CAPTION_SUFFIXES, looks_like_kohya, read_folder, read_kohya_folders
from .source import Record, Source, is_image, split_suffix
from .tables import TABLE_SUFFIXES, has_image_column, read_kohya_json, read_tables

# Each reader, and the suffixes of the files that it is handed; all files if there are none.
_READERS: dict[str, tuple[Callable[[Source, list[str]], Iterator[Record]], tuple[str, ...]]] = {
    "table": (read_tables, TABLE_SUFFIXES),
    "parquet": (read_parquet, ("parquet",)),
    "webdataset": (read_webdataset, ("tar", "tgz", "gz")),
    "kohya_json": (read_kohya_json, ("json",)),
    "kohya": (read_kohya_folders, ()),
    "folder": (read_folder, ()),
}
_KOHYA_JSON = re.compile(r"meta(data|_\w+)?\.json", re.IGNORECASE)


def read_records(source: Source) -> tuple[str, Iterator[Record]]:
    """The layout's name and the records."""
    names = [source.single] if source.single else source.own_files()
    layout, files = _layout(source, names)
    if source.dataset.format not in ("auto", layout):
        layout, suffixes = source.dataset.format, _READERS[source.dataset.format][1]
        files = names if source.single or not suffixes else _ending(names, *suffixes)
    if not layout:
        raise UserError(
            f"{source.setting}.path: {source.dataset.path} is not a dataset. "
            "Give a folder, or a .csv, .jsonl, .json, .parquet or .tar file."
        )
    if not files:
        return layout, iter(())
    records = _READERS[layout][0](source, files)
    if layout in ("table", "kohya_json"):
        records = _noting_unlisted(records, files[0], names)
    return layout, records


def _noting_unlisted(records: Iterator[Record], table: str, names: list[str]) -> Iterator[Record]:
    unlisted = set(filter(is_image, names))
    for record in records:
        unlisted.difference_update(blob.file for blob in (record.image, record.control, record.mask) if blob)
        yield record
    if unlisted:
        yield Record(table, notes=(f"leaves out images that lie beside it: {some(sorted(unlisted), 3)}",))


def _ending(names: list[str], *suffixes: str) -> list[str]:
    return [name for name in names if split_suffix(name)[1] in suffixes]


def _layout(source: Source, names: list[str]) -> tuple[str, list[str]]:
    if source.single:
        return next((layout for layout, (_, ends) in _READERS.items() if _ending(names, *ends)), ""), names
    others = [name for name in names if not is_image(name) and split_suffix(name)[1] not in CAPTION_SUFFIXES]
    tables = _ending(others, *TABLE_SUFFIXES)
    metadata = [name for name in tables if posixpath.basename(split_suffix(name)[0]).lower() == "metadata"]
    if metadata:
        return "table", _one_in_each_folder(source, metadata)
    if kohya := [name for name in others if _KOHYA_JSON.fullmatch(name)]:
        return "kohya_json", kohya
    has_images = any(map(is_image, names))
    if parquet := [name for name in _ending(others, "parquet") if not has_images or "metadata" in name]:
        return "parquet", parquet
    tars = [name for name in others if re.search(r"\.(tar|tgz|tar\.gz)$", name.lower())]
    if tars and not has_images:
        return "webdataset", tars
    stems = {split_suffix(name)[0] for name in _ending(names, *CAPTION_SUFFIXES)}
    if not (stems and any(split_suffix(name)[0] in stems for name in names if is_image(name))):
        lists = [name for name in tables if "/" not in name and has_image_column(source, name)]
        if lists:
            return "table", _one_in_each_folder(source, lists)
    return "kohya" if looks_like_kohya(source, names) else "folder", names


def _one_in_each_folder(source: Source, tables: list[str]) -> list[str]:
    seen: dict[str, str] = {}
    for name in tables:
        first = seen.setdefault(posixpath.dirname(name), name)
        if first != name and source.dataset.format == "auto":
            raise UserError(
                f"{source.setting}.path: {source.dataset.path} holds both {first} and {name}. "
                "Set the path to the one to use."
            )
    return tables
