"""Adding files to a dataset's folder, as they are or from a zip. No file that is there is replaced."""

from __future__ import annotations

import functools
import itertools
import os
import re
import stat
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import BinaryIO, NamedTuple

from ...configs import UserError
from ...configs.text import composed
from ...data.readers.folders import CAPTION_SUFFIXES, REPEATS
from ...data.readers.source import is_image, is_junk, split_suffix
from ...store.folder import Folder

MOST_FILES, MOST_BYTES, MOST_FILE_BYTES = 2000, 4 * 10**9, 200 * 10**6
"""At one time, with what zips hold counted as unpacked."""
_EACH = f"{MOST_FILE_BYTES // 10**6} MB"
LIMITS = f"up to {MOST_FILES:,} files and {MOST_BYTES // 10**9} GB at a time, {_EACH} each"
_MOST_DEPTH, _LONGEST_NAME = 10, 200
_DEVICES = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", re.IGNORECASE)
_UNPACKING = zipfile.BadZipFile, zlib.error, RuntimeError, NotImplementedError, EOFError, OSError, ValueError


class Upload(NamedTuple):
    name: str
    """With its folders, if a folder was given."""
    file: BinaryIO


class _Entry(NamedTuple):
    name: str
    size: int
    read: Callable[[], bytes]


@dataclass
class Added:
    images: int = 0
    captions: int = 0
    there_already: int = 0
    renamed: list[str] = field(default_factory=list)
    """The new names of those whose own another image has."""
    passed_over: list[str] = field(default_factory=list)
    """Those that are neither images nor captions, and captions whose images have another already."""


def _refusal(what: str) -> UserError:
    return UserError(f"{what} Nothing was added.")


def _safe_name(name: str) -> str:
    """One that stays inside a folder, and that Windows can hold too."""
    parts = [part for part in composed(name).replace("\\", "/").split("/") if part != "."]
    if ".." in parts or re.match(r"[/\\]|[a-zA-Z]:", name):
        raise _refusal(f"{name[:_LONGEST_NAME]} would lie outside the dataset. Zip the images anew.")
    if len(parts) > _MOST_DEPTH or any(len(part.encode(errors="replace")) > _LONGEST_NAME for part in parts):
        raise _refusal(
            f"{name[:80]} has a name of over {_LONGEST_NAME} bytes, or lies over {_MOST_DEPTH} folders deep."
        )
    tidy = (re.sub(r'[\x00-\x1f<>:"|?*\ud800-\udfff]', "_", part).rstrip(". ") for part in parts)
    return "/".join(f"_{part}" if _DEVICES.match(part) else part for part in tidy if part)


def _whole(file: BinaryIO) -> bytes:
    file.seek(0)
    return file.read()


def _member(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> bytes:
    """No more than its stated size is unpacked."""
    with archive.open(info) as file:
        return file.read(info.file_size + 1)


def _entries(upload: Upload) -> Iterator[_Entry]:
    if split_suffix(upload.name)[1] != "zip":
        size = upload.file.seek(0, os.SEEK_END)
        yield _Entry(_safe_name(upload.name), size, functools.partial(_whole, upload.file))
        return
    archive = zipfile.ZipFile(upload.file)
    for info in archive.infolist():
        if stat.S_ISLNK(info.external_attr >> 16):
            raise _refusal(f"{upload.name} holds a link, {info.filename[:80]}. Zip the images themselves.")
        if not info.is_dir():
            yield _Entry(_safe_name(info.filename), info.file_size, functools.partial(_member, archive, info))


def _checked_entries(uploads: Sequence[Upload]) -> list[_Entry]:
    entries: list[_Entry] = []
    for upload in uploads:
        first = len(entries)
        try:
            wanted = (e for e in _entries(upload) if e.name and not any(map(is_junk, e.name.split("/"))))
            entries += itertools.islice(wanted, MOST_FILES + 1)
            if large := [entry.name for entry in entries[first:] if entry.size > MOST_FILE_BYTES]:
                raise _refusal(f"{large[0]} is larger than {_EACH}.")
            if len(entries) > MOST_FILES or sum(entry.size for entry in entries) > MOST_BYTES:
                raise _refusal(f"The app takes {LIMITS}. Copy more into the folder yourself.")
            if split_suffix(upload.name)[1] == "zip":
                for entry in entries[first:]:  # so that a damaged one is found before any is written
                    entry.read()
        except _UNPACKING:
            raise _refusal(f"{upload.name} is damaged, or has a password. Unpack it yourself.") from None
    # The folder that merely wraps everything would only lengthen the paths.
    tops = {entry.name.partition("/")[0] if "/" in entry.name else "" for entry in entries}
    if len(tops) == 1 and (top := tops.pop()) and not REPEATS.fullmatch(top):
        return [entry._replace(name=entry.name[len(top) + 1 :]) for entry in entries]
    return entries


def _stem(name: str) -> str:
    """That of the image, also for a caption named `a.jpg.txt`."""
    stem = split_suffix(name)[0]
    return split_suffix(stem)[0] if is_image(stem) and not is_image(name) else stem


def add_files(
    location: str,
    uploads: Sequence[Upload],
    check: Callable[[str], str],
    caption_extension: str | None = None,
) -> Added:
    """`check` refuses a location that may not be written. An image and its caption are renamed together."""
    folder, added, groups = Folder(location), Added(), defaultdict(list)
    suffixes = (caption_extension.lstrip(".").lower(),) if caption_extension else CAPTION_SUFFIXES
    for entry in _checked_entries(uploads):
        if is_image(entry.name) or split_suffix(entry.name)[1] in suffixes:
            check(folder.location(entry.name))
            groups[_stem(entry.name)].append(entry)
        else:
            added.passed_over.append(entry.name)
    taken = {composed(_stem(name)).casefold() for name in folder.walk(skip=is_junk) if is_image(name)}

    def is_there(name: str, entry: _Entry) -> bool:
        found = folder.stat(name)
        return bool(found and found.size == entry.size and folder.read(name) == entry.read())

    for stem, entries in groups.items():
        images = [entry for entry in entries if is_image(entry.name)]
        for new in itertools.chain([stem], (f"{stem} ({number})" for number in itertools.count(2))):
            if new.casefold() not in taken or all(is_there(new + e.name[len(stem) :], e) for e in images):
                break
        taken |= {new.casefold()} if images else set()
        for entry in entries:
            name = new + entry.name[len(stem) :]
            check(folder.location(name))
            if is_there(name, entry):
                added.there_already += 1
            elif not folder.create(name, entry.read()):
                added.passed_over.append(entry.name)
            elif not is_image(name):
                added.captions += 1
            else:
                added.images += 1
                added.renamed += [name] if new != stem else []
    return added
