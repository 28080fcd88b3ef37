"""From a dataset's records to items: filtered, paired with controls and masks, captioned and checked."""

from __future__ import annotations

import fnmatch
import json
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

import pyarrow as pa

from ..configs.data import ALPHA
from ..configs.errors import UserError, some
from ..configs.recipe import Recipe
from ..configs.text import composed, tidy
from ..store.tables import rows_of, table_of
from .duplicates import Signature
from .examining import FileInfo
from .item_captions import ItemCaptions
from .readers.leftovers import LABELS
from .readers.source import Blob, Record, Records, Source, Unusable, is_image, split_suffix
from .references import have_one_shape, pair_references

_THINNEST = 8


class Item(NamedTuple):
    """A row of the scan. `image`, `control` and `mask` are digests; each `_blob` says where the bytes are."""

    dataset: int
    path: str
    image: str
    image_blob: str
    original_width: int
    original_height: int
    caption: str
    """Alternatives are on lines of their own."""
    negative: str
    control: str
    control_blob: str
    control_orientation: int
    mask: str
    mask_blob: str
    mask_orientation: int
    repeats: int
    is_class: bool
    references: str = ""
    """Their digests, with spaces between. The tables of release 0.2 lack this column and the next."""
    reference_files: str = ""
    """JSON, with the blob, width and height of each."""

    def reference_items(self) -> list[Item]:
        """Each reference as an image of its own, which is how it is read and cached."""
        files = json.loads(self.reference_files) if self.references else []
        bare = self._replace(control="", mask="", references="")
        return [
            bare._replace(image=image, image_blob=blob, original_width=width, original_height=height)
            for image, (blob, width, height) in zip(self.references.split(), files, strict=True)
        ]

    @property
    def size(self) -> tuple[int, int]:
        return self.original_width, self.original_height

    @property
    def origin(self) -> str:
        """What decides its side of the split: all edits of one image fall on the same."""
        return self.references.partition(" ")[0] or self.image


def item_fields(table: pa.Table) -> tuple[str, ...]:
    return tuple(name for name in Item._fields if name in table.column_names)


class Problem(NamedTuple):
    dataset: int
    path: str
    message: str
    skipped: bool


def _matcher(patterns: Iterable[str]) -> Callable[[str], object]:
    """A pattern matches a path, one of its folders, or its last part, whatever the case.

    After `./` stands one exact path.
    """
    plain = [composed(pattern).replace("\\", "/").strip("/") for pattern in patterns]
    exact = {pattern[2:] for pattern in plain if pattern.startswith("./")}
    plain = [pattern for pattern in plain if not pattern.startswith("./")]
    forms = [
        form
        for p in plain
        for form in (p, f"{p}/*", p.replace("**/", ""), *([f"*/{p}"] if "/" not in p else []))
    ]
    choices = [*map(fnmatch.translate, forms), *(re.escape(pattern) + r"\Z" for pattern in plain)]
    match = re.compile("|".join(choices) or "(?!)", re.IGNORECASE).match
    return lambda path: path in exact or match(path)


def chosen_records(source: Source, records: Iterable[Record], recipe: Recipe) -> Records:
    """The records that pass the filters, each with the control, mask and references of its name."""
    if source.reference_roots:  # whose pairing looks at all the records together
        records = list(records)
        pair_references(source, records, paired := list(_chosen(source, records, recipe)))
        chosen = Records(paired)
    else:
        has_pairs = {"control", "mask"} & source.roots.keys()
        chosen = Records(_chosen(source, Records(records) if has_pairs else records, recipe))
    if source.moved:
        source.notes["moved"] = (
            f"Its table names these from another folder than its own: {some(source.moved, 3)}."
        )
    return chosen


def _chosen(source: Source, records: Iterable[Record], recipe: Recipe) -> Iterator[Record]:
    """With a folder of controls or masks, it goes through the records twice."""
    dataset = source.dataset
    included, excluded = _matcher(dataset.include or ["*"]), _matcher(dataset.exclude)
    pairs = {role: _by_stem(source, role) for role in ("control", "mask") if role in source.roots}
    optional = ["mask"] if "mask" in pairs and (source.shares_folder("mask") or recipe.automask) else []
    bases = Counter[str]()
    if pairs:
        bases.update(split_suffix(posixpath.basename(composed(record.path)))[0] for record in records)
    for record in records:
        path = composed(record.path)
        if (record.image or record.fault) and (not included(path) or excluded(path)):
            continue
        if re.search("[\ud800-\udfff]", path):
            path = path.encode(errors="replace").decode()
            record = Record(path, fault="has a name that is not valid Unicode; rename it")
        if record.image and not record.fault:
            for role, files in pairs.items():
                # As in OneTrainer, an image without a mask beside it is trained whole, or else gets one.
                _pair(record, role, files, bases, role in optional, source.base)
            if not recipe.method.needs_control:
                record.control = None
            elif not record.control:
                record.fault = record.fault or f"has no control image; set {source.setting}.control"
            if dataset.columns.references and not record.references:
                record.fault = f"is in no table, so list its folders in {source.setting}.references instead"
        yield record


def _pair(
    record: Record, role: str, files: dict[str, list[str]], bases: Counter[str], is_optional: bool, top: str
) -> None:
    """Give a record its control or mask, or else a fault. `bases` counts the images of each bare name.

    `top` is where the layout starts, such as `img/`, whose tree the other folder may mirror.
    """
    path = composed(record.path)
    stem = split_suffix(path)[0]
    base = posixpath.basename(stem)
    found = files.get(path) or files.get(stem) or files.get(stem.removeprefix(top)) or []
    if not found and bases[base] == 1:  # a flat folder for nested images
        found = files.get(base, [])
    if len(found) == 1:
        setattr(record, role, Blob(role, found[0]))
    elif found:
        record.fault = f"could have any of {some(found)} as its {role}; keep one"
    elif not is_optional:
        record.fault = f"has no {role} of the same name in the {role} folder"


def _by_stem(source: Source, root: str) -> dict[str, list[str]]:
    files, label, is_shared = defaultdict(list), LABELS[root], source.shares_folder(root)
    for name in sorted(filter(is_image, source.files(root))):
        stem = split_suffix(composed(name))[0]
        if stem.lower().endswith(label):
            files[stem[: -len(label)]].append(name)
        elif not is_shared:
            files[composed(name)].append(name)
            files[stem].append(name)
    if is_shared and not files:
        raise UserError(
            f"{source.setting}.{root} is the images' own folder, so each would be its own {root}. "
            f"Give another folder, or put a NAME{label}.png beside each image."
        )
    return files


def blobs_of(records: Iterable[Record]) -> Iterator[tuple[Blob, bool]]:
    """Each blob, and whether it is text."""
    for record in records:
        if not record.fault:
            yield from ((blob, False) for _, blob in record.pictures)
            yield from ((text, True) for text in (record.caption, record.sidecar) if isinstance(text, Blob))


class ItemMaker:
    """Makes a dataset's items, a chunk of its records at a time."""

    def __init__(self, index: int, source: Source, recipe: Recipe, forgotten: Collection[str]) -> None:
        self._index, self._source = index, source
        self._captions = ItemCaptions(source, recipe)
        self._forgotten = forgotten
        self._cache: dict[Blob, FileInfo] = {}
        self._opened: set[Blob] = set()
        self._signatures: dict[str, bytes] = {}
        self.forgotten: list[Problem] = []
        """Skipped on purpose, and so not among the problems that can fail a run."""
        self.problems: list[Problem] = []
        self.signatures: list[pa.Table] = []
        """Tables of `Signature`, for the images whose signature is known."""
        self.opened = 0
        """The items whose files had to be read."""

    def items(self, records: Records, files: pa.Table) -> pa.Table:
        """`files` is what `ScanCache.refresh` has found of the records' blobs."""
        if any(record.sidecar or type(record.caption) is tuple for record in records):
            self._captions.weigh_lists(record for chunk in self._chunks(records, files) for record in chunk)
        items = table_of(Item, self._items(records, files))
        self._conclude(items)
        return items

    def _chunks(self, records: Records, files: pa.Table) -> Iterator[list[Record]]:
        """Each with its sidecars read. Until the next, `_cache` has what is known of its files."""
        rows = rows_of(files, ("opened", *FileInfo._fields))
        for chunk in records.chunks():
            found = [(blob, next(rows)) for blob, _ in blobs_of(chunk)]
            self._cache = {blob: FileInfo(*row[1:]) for blob, row in found}
            self._opened = {blob for blob, row in found if row[0]}
            for record in chunk:
                if record.sidecar and not record.fault:
                    if (info := self._cache[record.sidecar]).fault and not info.fingerprint:
                        record.fault = f"has a caption file, {record.sidecar.file}, that {info.fault}"
                    else:
                        self._captions.read_sidecar(record, info.text)
            yield chunk

    def _items(self, records: Records, files: pa.Table) -> Iterator[Item]:
        for chunk in self._chunks(records, files):
            for record in chunk:
                if item := self._usable_item(record):
                    self.opened += bool(self._opened) and any(
                        b in self._opened for b, _ in blobs_of([record])
                    )
                    yield item
            self.signatures.append(table_of(Signature, self._signatures.items()))
            self._signatures = {}

    def _conclude(self, items: pa.Table) -> None:
        self._captions.conclude(len(items))
        if unknown := {composed(path).replace("\\", "/") for path in self._source.dataset.crops}:
            unknown.difference_update(composed(path) for (path,) in rows_of(items, ("path",)))
        if unknown:
            self._source.notes["crops"] = (
                f"These crops name no image: {some(sorted(unknown), 3)}. Use the paths that `inspect` shows."
            )
        if guessed := [problem.path for problem in self.problems if "save it as UTF-8" in problem.message]:
            self._source.notes["encoding"] = (
                f"The text of {some(guessed, 3)} is not UTF-8. If it looks wrong, "
                f'set {self._source.setting}.encoding, such as "gbk", "shift_jis" or "cp1251".'
            )

    def _usable_item(self, record: Record) -> Item | None:
        notes = list(record.notes)
        try:
            if record.fault:
                raise Unusable(record.fault)
            for role, blob in record.pictures:
                if self._cache[blob].digest in self._forgotten:
                    whose = "" if role == "image" else f"has a {role}, {blob.file}, that "
                    message = f"{whose}was forgotten with `safelight forget`"
                    self.forgotten.append(Problem(self._index, record.path, message, True))
                    return None
            item = self._item(record, record.image, notes) if record.image else None
        except Unusable as error:
            self.problems.append(Problem(self._index, record.path, str(error), skipped=True))
            return None
        self.problems += [Problem(self._index, record.path, note, skipped=False) for note in notes]
        return item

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
        own = record.caption
        own = self._info(own, notes, "caption file").text if isinstance(own, Blob) else own
        caption = self._captions.of(record, own, notes)
        origin = self._cache[record.references[0]] if record.references else image
        negative = tidy(record.negative or dataset.negative or "")
        picture = (image.digest, blob.encode(), image.width, image.height)
        repeats, is_class = record.repeats * dataset.repeats, self._source.is_class
        item = Item(self._index, record.path, *picture, caption, negative, *control, *mask, repeats, is_class)
        item = self._with_references(item, record.references, notes) if record.references else item
        if origin.signature:
            self._signatures[origin.digest] = origin.signature
        return item

    def _with_references(self, item: Item, blobs: tuple[Blob, ...], notes: list[str]) -> Item:
        found = [(blob, self._info(blob, notes, "reference")) for blob in blobs]
        for blob, info in found:
            if max(info.width, info.height) > _THINNEST * min(info.width, info.height):
                raise Unusable(f"has a reference, {blob.file}, of {info.width}×{info.height}; crop it")
        if found[0][1].digest == item.image:
            notes.append("is the same file as its reference, and so teaches to change nothing")
        return item._replace(
            references=" ".join(info.digest for _, info in found),
            reference_files=json.dumps([[blob.encode(), info.width, info.height] for blob, info in found]),
        )

    def _companion(
        self, blob: Blob | None, image: FileInfo, notes: list[str], role: str
    ) -> tuple[str, str, int]:
        if blob is None:
            return "", "", 1
        info = self._info(blob, notes, role)

        def fits(width: int, height: int) -> bool:
            return have_one_shape((width, height), (image.width, image.height))

        if fits(info.width, info.height):
            return info.digest, blob.encode(), info.orientation
        if info.orientation == 1 and image.orientation >= 5 and fits(info.height, info.width):
            return info.digest, blob.encode(), image.orientation  # made by a tool that ignored the EXIF
        raise Unusable(
            f"is {image.width}×{image.height}, but its {role} {blob.file} is {info.width}×{info.height}; "
            "give both the same shape"
        )
