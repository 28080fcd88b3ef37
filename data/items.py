"""From a dataset's records to items: filtered, paired with controls and masks, captioned and checked."""

from __future__ import annotations

import fnmatch
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

from ..configs.data import ALPHA
from ..configs.errors import UserError, some
from ..configs.recipe import Recipe
from ..configs.text import composed, tidy
from .readers.rows import as_text, column_name
from .readers.source import Blob, Record, Source, Unusable, is_image, split_suffix
from .scan_cache import FileInfo, ScanCache

MAX_CAPTION_CHARACTERS = 20_000
_SHAPE_TOLERANCE = 0.02


class Item(NamedTuple):
    """A row of the scan. `image`, `control` and `mask` are digests; each `_blob` says where the bytes are."""

    dataset: int
    path: str
    image: str
    image_blob: str
    original_width: int
    original_height: int
    caption: str
    negative: str
    control: str
    control_blob: str
    control_orientation: int
    mask: str
    mask_blob: str
    mask_orientation: int
    repeats: int
    is_class: bool


class Problem(NamedTuple):
    dataset: int
    path: str
    message: str
    skipped: bool


def _matcher(patterns: Iterable[str]) -> Callable[[str], object]:
    """A pattern matches a path, one of its folders, or its last part, whatever the case."""
    plain = [composed(pattern).replace("\\", "/").strip("/") for pattern in patterns]
    forms = [
        form
        for p in plain
        for form in (p, f"{p}/*", p.replace("**/", ""), *([f"*/{p}"] if "/" not in p else []))
    ]
    choices = [*map(fnmatch.translate, forms), *(re.escape(pattern) + r"\Z" for pattern in plain)]
    return re.compile("|".join(choices) or "(?!)", re.IGNORECASE).match


def chosen_records(source: Source, records: Iterable[Record], recipe: Recipe) -> list[Record]:
    """The records that pass the filters, each with the control and mask of its name."""
    dataset = source.dataset
    included, excluded = _matcher(dataset.include or ["*"]), _matcher(dataset.exclude)
    pairs = {role: _by_stem(source, role) for role in ("control", "mask") if role in source.roots}
    records, chosen = list(records), []
    names = (posixpath.basename(composed(record.path)) for record in records if pairs)
    bases = Counter(split_suffix(name)[0] for name in names)
    for record in records:
        path = composed(record.path)
        if (record.image or record.fault) and (not included(path) or excluded(path)):
            continue
        if re.search("[\ud800-\udfff]", path):
            path = path.encode(errors="replace").decode()
            record = Record(path, fault="has a name that is not valid Unicode; rename it")
        if record.image and not record.fault:
            for role, files in pairs.items():
                _pair(record, role, files, bases)
            if not recipe.method.needs_control:
                record.control = None
            elif not record.control:
                record.fault = record.fault or f"has no control image; set {source.setting}.control"
        chosen.append(record)
    return chosen


def _pair(record: Record, role: str, files: dict[str, list[str]], bases: Counter[str]) -> None:
    """Give a record its control or mask, or else a fault. `bases` counts the images of each bare name."""
    path = composed(record.path)
    stem = split_suffix(path)[0]
    base = posixpath.basename(stem)
    found = files.get(path) or files.get(stem) or []
    if not found and bases[base] == 1:  # a flat folder for nested images
        found = files.get(base, [])
    if len(found) == 1:
        setattr(record, role, Blob(role, found[0]))
    elif found:
        record.fault = f"could have any of {some(found)} as its {role}; keep one"
    else:
        record.fault = f"has no {role} of the same name in the {role} folder"


def _by_stem(source: Source, root: str) -> dict[str, list[str]]:
    files = defaultdict(list)
    for name in sorted(filter(is_image, source.files(root))):
        files[composed(name)].append(name)
        files[split_suffix(composed(name))[0]].append(name)
    return files


def blobs_of(records: Iterable[Record]) -> Iterator[tuple[Blob, bool]]:
    """Each blob, and whether it is text."""
    for record in records:
        if not record.fault:
            yield from ((blob, False) for blob in (record.image, record.control, record.mask) if blob)
            if isinstance(record.caption, Blob):
                yield record.caption, True


class ItemMaker:
    def __init__(
        self, index: int, source: Source, cache: ScanCache, recipe: Recipe, forgotten: Collection[str]
    ) -> None:
        self._index, self._source, self._cache, self._recipe = index, source, cache, recipe
        self._forgotten = forgotten
        self.forgotten: list[Problem] = []
        """Skipped on purpose, and so not among the problems that can fail a run."""
        self._uncaptioned: list[str] = []
        self._blank: list[str] = []
        self.items: list[Item] = []
        self.problems: list[Problem] = []

    def add(self, record: Record) -> None:
        notes = list(record.notes)
        try:
            if record.fault:
                raise Unusable(record.fault)
            if record.image and self._cache[record.image].digest in self._forgotten:
                self.forgotten.append(
                    Problem(self._index, record.path, "was forgotten with `safelight forget`", True)
                )
                return
            if record.image:
                self.items.append(self._item(record, record.image, notes))
        except Unusable as error:
            self.problems.append(Problem(self._index, record.path, str(error), skipped=True))
        else:
            self.problems += [Problem(self._index, record.path, note, skipped=False) for note in notes]

    def check_captions(self) -> None:
        lacking = self._uncaptioned + (self._blank if len(self._blank) == len(self.items) else [])
        if lacking:
            raise UserError(
                f"{self._source.setting}: there is no caption for {some(lacking)}. "
                "Give each one, as a .txt file of the same name or in the table, "
                'or add caption = "a photo of ..." to the dataset.'
            )

    def _info(self, blob: Blob, notes: list[str], what: str = "") -> FileInfo:
        info = self._cache[blob]
        about = f"has a {what}, {blob.file}, that " if what else ""
        if info.fault:
            raise Unusable(about + info.fault)
        if info.warning:
            notes.append(about + info.warning)
        return info

    def _item(self, record: Record, blob: Blob, notes: list[str]) -> Item:
        dataset = self._source.dataset
        image = self._info(blob, notes)
        control = self._companion(record.control, image, notes, "control")
        mask = (ALPHA, "", 1) if dataset.mask == ALPHA else self._companion(record.mask, image, notes, "mask")
        caption = self._caption(record, notes)
        negative = tidy(record.negative or dataset.negative or "")
        picture = (image.digest, blob.encode(), image.width, image.height)
        repeats, is_class = record.repeats * dataset.repeats, self._source.is_class
        return Item(self._index, record.path, *picture, caption, negative, *control, *mask, repeats, is_class)

    def _companion(
        self, blob: Blob | None, image: FileInfo, notes: list[str], role: str
    ) -> tuple[str, str, int]:
        if blob is None:
            return "", "", 1
        info = self._info(blob, notes, role)

        def fits(width: int, height: int) -> bool:
            return abs(width * image.height / (height * image.width) - 1) <= _SHAPE_TOLERANCE

        if fits(info.width, info.height):
            return info.digest, blob.encode(), info.orientation
        if info.orientation == 1 and image.orientation >= 5 and fits(info.height, info.width):
            return info.digest, blob.encode(), image.orientation  # made by a tool that ignored the EXIF
        raise Unusable(
            f"is {image.width}×{image.height}, but its {role} {blob.file} is {info.width}×{info.height}; "
            "give both the same shape"
        )

    def _caption(self, record: Record, notes: list[str]) -> str:
        dataset = self._source.dataset
        own = record.caption
        if isinstance(own, Blob):
            own = self._info(own, notes, "caption file").text
        text = (own or "").strip()
        text = tidy(text.partition("\n")[0] if dataset.lines == "first" else text)
        fallback = record.fallback if dataset.caption is None else dataset.caption
        text = text or tidy(fallback or "")
        if dataset.template:
            text = self._templated(dataset.template, record, text)
        if len(text) > MAX_CAPTION_CHARACTERS:
            raise Unusable(f"has a caption longer than the limit of {MAX_CAPTION_CHARACTERS:,} characters")
        if re.search("[\ud800-\udfff]", text + (record.negative or "")):
            raise Unusable("has a caption that is not valid Unicode")
        if control := re.search("[\0-\x1f\x7f-\x9f]", text):
            notes.append(f"has the control character U+{ord(control[0]):04X} in its caption; remove it")
        if not text and fallback is None and not self._recipe.captions.trigger:
            (self._uncaptioned if own is None else self._blank).append(record.path)
            notes.append("has an empty caption, and is trained without one")
        return text

    def _templated(self, template: str, record: Record, caption: str) -> str:
        folder, name = posixpath.split(record.path)
        known = {"stem": split_suffix(name)[0], "folder": posixpath.basename(folder), **record.fields}
        known["caption"] = caption

        def value(match: re.Match[str]) -> str:
            if (name := column_name(match[1])) not in known:
                raise UserError(
                    f"{self._source.setting}.template: {record.path} has no {match[0]}, "
                    f"only {some(sorted(filter(None, known)), 12)}. Correct the template."
                )
            return as_text(known[name]) or ""

        # One pass, and no str.format: braces in a caption are text.
        return tidy(re.sub(r"\{([\w -]+)\}", value, template)).strip(", ")
