"""Folders of images with caption files beside them, and kohya's `N_name` folders."""

from __future__ import annotations

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator

from ...configs.text import composed
from ..images import SUFFIXES
from .source import Blob, Record, Source, is_image, split_suffix

CAPTION_SUFFIXES = ("txt", "caption")  # the first that is there wins
# Years and numbers with leading zeros are how people sort albums, not repeat counts.
REPEATS = re.compile(r"([1-9]\d{0,2})_(.*)")


def caption_suffixes(source: Source) -> tuple[str, ...]:
    chosen = source.dataset.caption_extension
    return (chosen.lstrip(".").lower(),) if chosen else CAPTION_SUFFIXES


def _top_folder(source: Source, name: str) -> str:
    own, name = (
        posixpath.basename(source.roots["data"].url.replace("\\", "/")),
        name.removeprefix(source.base),
    )
    return own if "/" not in name else name.partition("/")[0]


def looks_like_kohya(source: Source, names: list[str]) -> bool:
    return any(map(REPEATS.fullmatch, {_top_folder(source, name) for name in names if is_image(name)}))


def read_folder(source: Source, names: list[str]) -> Iterator[Record]:
    images: dict[str, list[str]] = defaultdict(list)
    captions: dict[tuple[str, str], str] = {}
    suffixes = caption_suffixes(source)
    for name in names:
        stem, suffix = split_suffix(name)
        if suffix in SUFFIXES:
            images[composed(stem)].append(name)
        elif suffix in (*suffixes, "json"):
            captions[composed(stem), suffix] = name
    if source.dataset.caption_extension and images and not any(suffix in suffixes for _, suffix in captions):
        source.notes["extension"] = (
            f"It has no .{suffixes[0]} file. Check {source.setting}.caption_extension."
        )
    for stem, sharing in images.items():
        for name in sharing:
            # `a.jpg.txt` is how some taggers tell `a.jpg` from `a.png`.
            places = [
                (start, suffix) for start in (composed(name), stem) for suffix in suffixes if suffix != "json"
            ]
            found = [captions[place] for place in places if place in captions]
            notes = [f"has {len(found)} caption files; {found[0]} is used"] if len(found) > 1 else []
            if found and len(sharing) > 1 and composed(split_suffix(found[0])[0]) == stem:
                others = ", ".join(other for other in sharing if other != name)
                notes.append(f"shares {found[0]} with {others}")
            caption = Blob("data", found[0]) if found else None
            described = not found and (captions.get((composed(name), "json")) or captions.get((stem, "json")))
            sidecar = Blob("data", described) if described else None
            yield Record(name, Blob("data", name), caption, sidecar, notes=tuple(notes))


def read_kohya_folders(source: Source, names: list[str]) -> Iterator[Record]:
    pattern = re.compile(r"(\d{1,4})_(.*)") if source.dataset.format == "kohya" else REPEATS
    for record in read_folder(source, names):
        if match := pattern.fullmatch(_top_folder(source, record.path)):
            record.repeats, record.fallback = max(1, int(match[1])), match[2] or None
        yield record
