"""Which layout a dataset has, weighed from all of its files. What is not used goes into its notes."""

from __future__ import annotations

import posixpath
import re
from typing import NamedTuple

from ...configs.errors import UserError, some
from .archives import parquet_rows, tar_members
from .folders import REPEATS, caption_suffixes, looks_like_kohya
from .leftovers import without_leftovers
from .source import Source, is_image, split_suffix
from .splits import in_split
from .tables import TABLE_SUFFIXES, has_image_column, is_other_json

_SUFFIXES = {
    "table": TABLE_SUFFIXES,
    "parquet": ("parquet",),
    "arrow": ("arrow",),
    "webdataset": ("tar", "tgz", "gz"),
    "kohya_json": ("json",),
}
_FOLDERS = ("folder", "kohya")
_KOHYA_JSON = re.compile(r"meta(data|_\w+)?\.json", re.IGNORECASE)
_VIDEOS = ("mov", "mp4", "m4v", "avi", "mkv", "webm")


class Detected(NamedTuple):
    layout: str
    files: list[str]
    """What its reader is handed."""
    names: list[str]
    """All the files that were weighed."""


def _ending(names: list[str], *suffixes: str) -> list[str]:
    return [name for name in names if split_suffix(name)[1] in suffixes]


def detect_layout(source: Source) -> Detected:
    names, given = [source.single] if source.single else source.own_files(), source.dataset.format
    zips = _ending(names, "zip")
    if zips and not any(map(is_image, names)) and not _ending(names, "parquet", "arrow", "tar"):
        names = _unzipped(source, zips)
    elif source.single:
        layout = next((layout for layout, ends in _SUFFIXES.items() if _ending(names, *ends)), "")
        if given == "auto" and not layout:
            raise UserError(
                f"{source.setting}.path: {source.dataset.path} is not a dataset. "
                "Give a folder, or a .csv, .jsonl, .json, .parquet, .arrow, .tar or .zip file."
            )
        return Detected(layout if given == "auto" else given, names, names)
    elif zips:
        source.notes["zips"] = f"{some(zips, 3)} is not read. To train on it, give its path as a dataset."
    names = in_split(source, names)
    own = without_leftovers(source, names)
    readings = _readings(source, own)
    layout = next(iter(readings)) if given == "auto" else given
    if layout in _FOLDERS:
        files = own
    else:  # a table says itself which files are images, so leftovers do not matter
        files = readings.get(layout) or _ending(names, *_SUFFIXES[layout])
        source.notes = {topic: note for topic, note in source.notes.items() if topic in ("zips", "split")}
    if given == "auto":
        _one_in_each_folder(source, files if layout == "table" else [])
        _note_other_readings(source, readings, own)
    if videos := _ending(names, *_VIDEOS):
        source.notes["videos"] = f"Videos are left out: {some(videos, 3)}."
    return Detected(layout, files, names)


def _unzipped(source: Source, zips: list[str]) -> list[str]:
    names = source.unzipped(zips)
    # The folders that merely wrap everything are not part of the layout.
    for part in posixpath.commonpath([posixpath.dirname(name) for name in names] or [""]).split("/"):
        if not part or (REPEATS.fullmatch(part) and not part.lower().endswith(".zip")):
            break
        source.base += f"{part}/"
    return names


def _shards(source: Source, names: list[str], images: list[str]) -> dict[str, tuple[list[str], float]]:
    """For each kind of shard, its files, and about how many images they hold that do not lie beside them."""
    found: dict[str, tuple[list[str], float]] = {}
    if arrow := [n for n in _ending(names, "arrow") if not posixpath.basename(n).startswith("cache-")]:
        is_saved = any(posixpath.basename(name) == "state.json" for name in names)
        found["arrow"] = arrow, float("inf") if is_saved else 0
    tars = [name for name in names if re.search(r"\.(tar|tgz|tar\.gz)$", name.lower())]
    if parquet := _ending(names, "parquet"):
        rows = parquet_rows(source, parquet[0]) if images or tars or arrow else 1
        if rows != 0:  # img2dataset's hold no images
            found["parquet"] = parquet, (rows or 0) * len(parquet)
    if tars:
        try:
            members = tar_members(source, tars[0]) if images else []
        except UserError:
            members = []
        packed = [posixpath.basename(member.name) for member in members if is_image(member.name)]
        is_backup = 2 * len(set(packed) & set(map(posixpath.basename, images))) > len(images)
        found["webdataset"] = tars, 0 if is_backup else len(packed) * len(tars)
    return found


def _readings(source: Source, names: list[str]) -> dict[str, list[str]]:
    """Each layout that the files could be, the likeliest first, with the files that it would read."""
    images = list(filter(is_image, names))
    others = [
        name for name in names if not is_image(name) and split_suffix(name)[1] not in caption_suffixes(source)
    ]
    stems = {split_suffix(name)[0] for name in _ending(names, *caption_suffixes(source))}
    has_captions = bool(stems) and any(name in stems or split_suffix(name)[0] in stems for name in images)
    tables, ranked = _ending(others, *TABLE_SUFFIXES), list[tuple[int, str, list[str]]]()
    on_top = [name for name in others if "/" not in name.removeprefix(source.base)]
    if metadata := [n for n in tables if posixpath.basename(split_suffix(n)[0]).lower() == "metadata"]:
        ranked.append((0 if images or "images" in source.roots else 4, "table", metadata))
    elif lists := [name for name in _ending(on_top, *TABLE_SUFFIXES) if has_image_column(source, name)]:
        ranked.append((6 if has_captions else 4, "table", lists))
    named = (name for name in on_top if _KOHYA_JSON.fullmatch(posixpath.basename(name)))
    if kohya := [name for name in named if not is_other_json(source, name)]:
        ranked.append((1, "kohya_json", kohya))
    for layout, (files, count) in _shards(
        source, [n for n in others if ".zip/" not in n.lower()], images
    ).items():
        if layout == "parquet" and images and (described := [name for name in files if "metadata" in name]):
            ranked.append((2, layout, described))
        else:
            lists_them = layout == "parquet" and count == len(images) and not has_captions
            ranked.append((3 if not images or count > len(images) or lists_them else 7, layout, files))
    if images or not ranked:
        ranked.append((5, "kohya" if looks_like_kohya(source, names) else "folder", images))
    return {layout: files for _, layout, files in sorted(ranked, key=lambda reading: reading[0])}


def _note_other_readings(source: Source, readings: dict[str, list[str]], names: list[str]) -> None:
    used, *others = readings
    for layout in others:
        unused = readings[layout]
        if layout in _FOLDERS and (used in ("table", "kohya_json") or "metadata" in readings[used][0]):
            stems = {split_suffix(name)[0] for name in unused}  # the table names these same images
            unused = [
                name for name in _ending(names, *caption_suffixes(source)) if split_suffix(name)[0] in stems
            ]
        if unused:
            source.notes[layout] = (
                f"It is read as {used}, which does not use {some(unused, 3)}. "
                f'For the other reading, set {source.setting}.format = "{layout}".'
            )


def _one_in_each_folder(source: Source, tables: list[str]) -> None:
    seen: dict[str, str] = {}
    for name in tables:
        if (first := seen.setdefault(posixpath.dirname(name), name)) != name:
            raise UserError(
                f"{source.setting}.path: {source.dataset.path} holds both {first} and {name}. "
                "Set the path to the one to use."
            )
