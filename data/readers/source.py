"""One dataset's files, and the records that a reader makes of them."""

from __future__ import annotations

import functools
import itertools
import os
import pickle
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...configs.data import ALPHA, Dataset
from ...configs.errors import UserError, some
from ...configs.locations import absolute, contains, has_credentials, is_url
from ...configs.text import composed
from ...store.folder import Folder, Stat
from ...store.tables import chunks_of
from ..images import SUFFIXES
from .containers import Containers

MAX_IMAGE_BYTES = 2**30
MAX_TEXT_BYTES = 2**20  # a caption file, a row of a table, or a text member of a tar
_JUNK = frozenset(["__macosx", "__pycache__", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini"])


class Blob(NamedTuple):
    """Where some bytes are: a file, a range of a tar, or a cell of a Parquet file."""

    root: str
    """`data`, `images`, `control`, `mask` or `references.N`; empty if `file` lies outside all of them."""
    file: str
    start: int = 0
    """The first byte, or the row."""
    size: int = -1
    column: str = ""

    def encode(self) -> str:
        return "\0".join(map(str, self))

    @classmethod
    def decode(cls, text: str) -> Blob:
        root, file, start, size, column = text.split("\0")
        return cls(root, file, int(start), int(size), column)


@dataclass(slots=True)
class Record:
    """An item as its layout gives it. Nothing of it has been opened yet."""

    path: str
    image: Blob | None = None
    caption: str | tuple[str, ...] | Blob | None = None
    sidecar: Blob | None = None
    """A JSON file that may hold the caption."""
    fallback: str | None = None
    """Used if there is neither a caption nor one in the recipe."""
    negative: str | None = None
    control: Blob | None = None
    mask: Blob | None = None
    references: tuple[Blob, ...] = ()
    repeats: int = 1
    fields: Mapping[str, Any] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    fault: str | None = None
    """Why it cannot be used."""

    @property
    def pictures(self) -> list[tuple[str, Blob]]:
        """Each of its images, after its role."""
        roles = [("image", self.image), ("control", self.control), ("mask", self.mask)]
        roles += [("reference", blob) for blob in self.references]
        return [(role, blob) for role, blob in roles if blob]


class Records:
    """Records that can be gone through again and again. Between times they are bytes, a chunk at a time."""

    def __init__(self, records: Iterable[Record]) -> None:
        self._chunks = list(map(pickle.dumps, chunks_of(records)))

    def chunks(self) -> Iterator[list[Record]]:
        """Copies: a change to one is not kept."""
        return map(pickle.loads, self._chunks)

    def __iter__(self) -> Iterator[Record]:
        return itertools.chain.from_iterable(self.chunks())


class Unusable(ValueError):
    """One item cannot be used. The message goes on from the item's name."""


def is_junk(name: str) -> bool:
    return name.startswith(".") or name.lower() in _JUNK


def split_suffix(name: str) -> tuple[str, str]:
    stem, dot, suffix = name.rpartition(".")
    return (stem, suffix.lower()) if dot and "/" not in suffix else (name, "")


def is_image(name: str) -> bool:
    return split_suffix(name)[1] in SUFFIXES


class Source:
    def __init__(self, dataset: Dataset, setting: str, *, is_class: bool = False) -> None:
        self.dataset, self.setting, self.is_class = dataset, setting, is_class
        self.may_change = False
        """Whether the same listings could give other items: a file is in none, or could not be read."""
        self._listings: dict[str, dict[str, Stat]] = {}
        self._spellings: dict[str, dict[str, str]] = {}
        self._by_name: dict[str, dict[str, list[str]]] = {}
        self._containers = Containers()
        self.notes: dict[str, str] = {}
        """What was used and left out, by topic. Unlike problems, notes are in no key."""
        self.offers: dict[str, Any] = {}
        """Settings that `init` would add for it."""
        self.base = ""
        """The folder inside it, with a closing slash, from which its layout starts."""
        self.moved: list[str] = []
        """Files that a table names without their folder."""

    @functools.cached_property
    def single(self) -> str | None:
        """The file's name, if the dataset's path is a file."""
        folder, name = Folder.of_file(self.dataset.path)
        return name if folder.url.rstrip("/")[-1:] != ":" and folder.stat(name) else None

    @functools.cached_property
    def roots(self) -> dict[str, Folder]:
        dataset = self.dataset
        others = {"images": dataset.images, "control": dataset.control, "mask": dataset.mask}
        others |= dict(zip(self.reference_roots, dataset.references, strict=True))
        roots = {name: Folder(url) for name, url in others.items() if url and url != ALPHA}
        return {"data": Folder.of_file(dataset.path)[0] if self.single else Folder(dataset.path), **roots}

    @property
    def reference_roots(self) -> list[str]:
        return [f"references.{number}" for number in range(len(self.dataset.references))]

    def check(self) -> None:
        for name, folder in self.roots.items():
            if not folder.exists():
                setting, url = ("path", self.dataset.path) if name == "data" else (name, folder.url)
                raise UserError(
                    f"{self.setting}.{setting}: {url} does not exist. "
                    "Check the path; a relative one starts from the recipe's folder."
                )

    def files(self, root: str = "data") -> dict[str, Stat]:
        if root not in self._listings:
            folder = self.roots[root]
            if root == "data" and self.single:
                # Its neighbours can be anything, so they are looked up one by one.
                self._listings[root] = {self.single: folder.stat(self.single) or Stat(0, 0, "")}
            else:
                try:
                    self._listings[root] = folder.walk(skip=is_junk)
                except PermissionError as error:
                    place = error.filename or folder.url
                    raise UserError(
                        f"{self.setting}: {place} cannot be read. Check its permissions."
                    ) from None
        return self._listings[root]

    def unzipped(self, archives: list[str]) -> list[str]:
        """Add the members of zip files to the listing, as `a.zip/b.png`, and return those names."""
        listing, names = self.files(), []
        for archive in archives:
            for member, size in self._containers.members(self.roots["data"], archive).items():
                if not any(map(is_junk, member.split("/"))):
                    names.append(name := f"{archive}/{member}")
                    listing[name] = listing[archive]._replace(size=size)
        return sorted(names)

    def shares_folder(self, role: str) -> bool:
        """Whether that folder of controls, masks or references is the images' own."""
        own, other = self.roots.get("images", self.roots["data"]).url, self.roots[role].url
        return contains(own, other) and contains(other, own)

    def own_files(self) -> list[str]:
        """The dataset's files in order, without the controls, masks and references in folders inside it."""
        data = self.roots["data"].url
        inner = [folder.url for root, folder in self.roots.items() if root not in ("data", "images")]
        starts = tuple(
            f"{url[len(data) + 1 :]}/".replace(os.sep, "/") for url in inner if contains(data, url)
        )
        return sorted(name for name in self.files() if not name.startswith(starts))

    def locate(self, reference: str, table: str) -> Blob:
        """The file that a row of `table` names."""
        reference = reference.strip().replace("\\", "/")
        root, start = ("images", "") if "images" in self.roots else ("data", posixpath.dirname(table))
        if "\0" in reference or has_credentials(reference):
            raise Unusable("names a file by a path that holds credentials or control characters")
        name = posixpath.normpath(posixpath.join(start, reference))
        if is_url(reference) or re.match(r"/|[a-zA-Z]:/|\.\.(/|$)", name):
            return self._outside(reference, self.roots[root].location(start), root)
        listing = self.files(root)
        if name in listing:
            return Blob(root, name)
        if root not in self._spellings:
            self._spellings[root] = {composed(known): known for known in listing}
        if known := self._spellings[root].get(composed(name)):
            return Blob(root, known)
        return self._unlisted(root, name)

    def _unlisted(self, root: str, name: str) -> Blob:
        if self.roots[root].stat(name):
            self.may_change = True
            return Blob(root, name)
        if root not in self._by_name:
            self._index(root)
        if known := self._spellings[root].get(composed(name)):
            return Blob(root, known)
        folder, base = posixpath.split(composed(name))
        fits = [
            other
            for other in self._by_name[root].get(base, ())
            if composed(other).startswith(f"{folder}/".lstrip("/"))
            or composed(other).endswith(f"/{folder}/{base}")
            or self._is_named_from_above(root, composed(other), composed(name))
        ]
        if len(fits) == 1:
            self.moved.append(fits[0])
            return Blob(root, fits[0])
        self.may_change = True  # the file may yet appear where no listing looks
        if fits:
            raise Unusable(
                f"names {name}, which could be any of {some(fits)}; set {self.setting}.images to the folder"
            )
        raise Unusable(f"names {name}, which does not exist")

    def _is_named_from_above(self, root: str, file: str, name: str) -> bool:
        """Whether `name`, which starts at a table's folder, is the file's path from a folder above that."""
        whole = composed(self.roots[root].location(file)).replace("\\", "/")
        parts = name.split("/")
        starts = range(file.count("/") + 1)  # the table's folder is one of the file's
        return any(
            file.startswith("/".join([*parts[:n], ""]))
            and "/" in (rest := "/".join(parts[n:]))
            and whole.endswith(f"/{rest}")
            for n in starts
        )

    def _index(self, root: str) -> None:
        if root == "data" and self.single:
            self.may_change = True
            self._listings[root] |= self.roots[root].walk(skip=is_junk)
        self._spellings[root] = {composed(known): known for known in self.files(root)}
        self._by_name[root] = defaultdict(list)
        for known in self.own_files() if root == "data" else sorted(self.files(root)):
            self._by_name[root][composed(posixpath.basename(known))].append(known)

    def _outside(self, reference: str, start: str, root: str) -> Blob:
        location, home = absolute(reference, start), self.roots[root].url
        if location.startswith(home + "/") and not re.match(r"[a-zA-Z]:/", reference):
            name = location[len(home) + 1 :]
            if ".." not in name.split("/"):
                return Blob(root, name) if name in self.files(root) else self._unlisted(root, name)
        if not self.dataset.allow_outside:
            raise UserError(
                f"{self.setting}: a row names {reference}, which is outside {home}. "
                f"Correct the row, or set {self.setting}.allow_outside = true."
            )
        self.may_change = True
        if not self.stat(blob := Blob("", location)):
            raise Unusable(f"names {reference}, which does not exist")
        return blob

    def _place(self, blob: Blob) -> tuple[Folder, str]:
        return (self.roots[blob.root], blob.file) if blob.root else Folder.of_file(blob.file)

    def location(self, blob: Blob) -> str:
        folder, name = self._place(blob)
        return folder.location(name)

    def stat(self, blob: Blob) -> Stat | None:
        if known := self._listings.get(blob.root, {}).get(blob.file):
            return known
        folder, name = self._place(blob)
        return folder.stat(name)

    def zip_member(self, blob: Blob) -> tuple[str, str] | None:
        """The zip file that holds a blob, and its name in there."""
        match = blob.root == "data" and re.fullmatch(r"(.*?\.zip)/(.*)", blob.file, re.IGNORECASE | re.DOTALL)
        return (match[1], match[2]) if match and self.stat(Blob("data", match[1])) else None

    def read(self, blob: Blob) -> bytes:
        folder, name = self._place(blob)
        if blob.column:
            return self._containers.cell(folder, name, blob.column, blob.start)
        if member := self.zip_member(blob):
            return self._containers.member(folder, *member, blob.size)
        return folder.read(name, blob.start, blob.size if blob.size >= 0 else None)
