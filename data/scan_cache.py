"""What a scan has learnt from each file, remembered so that an unchanged file is not opened again."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Collection, Generator, Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..store.folder import Folder
from ..store.keys import digest, key_of
from ..store.tables import ROWS_AT_ONCE, distinct, rows_of, table_bytes, table_from, table_of
from . import images
from .examining import FileInfo, Learnt, ListedFile
from .readers.source import Blob, Source

_SCHEMA = pa.schema(
    [
        *((name, pa.string()) for name in ("blob", "fingerprint", "digest")),
        *((name, pa.int64()) for name in ("width", "height", "orientation")),
        ("text", pa.large_string()),
        *((name, pa.string()) for name in ("warning", "fault")),
        ("signature", pa.binary()),
    ]
)
Examine = Callable[[pa.Table], Generator[list[Learnt], None, None]]
"""It opens the files of a table of `ListedFile`, and yields what it has learnt, a few files at a time."""


def read_memo(home: Folder, name: str) -> bytes | None:
    """A memo's content. None if it is missing or damaged; the scan then does without."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        raw = home.read(f"memo/{name}")
        return raw[32:] if digest(raw[32:]).encode() == raw[:32] else None
    return None


def write_memo(home: Folder, name: str, data: bytes) -> None:
    home.write(f"memo/{name}", digest(data).encode() + data)


def scan_cache_name(source: Source, max_pixels: int) -> str:
    roots = {name: folder.url for name, folder in source.roots.items()}
    rules = [roots, source.single, max_pixels, images.VERSION, images.formats()]
    return f"files-{key_of([*rules, *filter(None, [source.dataset.encoding])])}"


def forget_signatures(home: Folder, forgotten: Collection[str]) -> None:
    """Remove from every scan cache what it holds of these images' pixels."""
    for name in (name.removeprefix("memo/") for name in home.walk("memo") if name.startswith("memo/files-")):
        if (raw := read_memo(home, name)) and "signature" in (table := table_from(raw)).column_names:
            is_forgotten = pc.is_in(table["digest"], pa.array(list(forgotten), pa.string()))
            if pc.any(is_forgotten).as_py():
                blanked = pc.if_else(is_forgotten, b"", table["signature"].cast(pa.binary()))
                write_memo(
                    home,
                    name,
                    table_bytes(table.drop_columns("signature").append_column("signature", blanked)),
                )


class ScanCache:
    def __init__(
        self,
        source: Source,
        home: Folder,
        max_pixels: int,
        distrusted: Collection[str],
        needs_signatures: bool,
    ) -> None:
        self._source, self._home, self._distrusted = source, home, distrusted
        self._name, self._needs_signatures = scan_cache_name(source, max_pixels), needs_signatures
        self._known = self._wanted = _SCHEMA.empty_table()
        self._changed = False
        if raw := read_memo(home, self._name):  # release 0.1's has no signatures
            tables = [
                self._known,
                (saved := table_from(raw)).cast(pa.schema(map(_SCHEMA.field, saved.column_names))),
            ]
            self._known = pa.concat_tables(tables, promote_options="default")

    def clear(self) -> None:
        self._known = _SCHEMA.empty_table()

    def _will_do(self, known: pa.Table) -> pa.Table:
        is_whole = (
            (pc.field("digest") == "") | pc.field("fault").is_valid() | pc.field("signature").is_valid()
        )
        return known.filter(is_whole) if self._needs_signatures else known

    def finder(self) -> Callable[[str], FileInfo | None]:
        """What is known of the image with a digest. One that has only moved is not decoded again."""
        known = self._will_do(self._known).filter(pc.field("digest") != "").sort_by("digest")
        digests = np.fromiter((digest for (digest,) in rows_of(known, ("digest",))), "S32", len(known))

        def find(digest: str) -> FileInfo | None:
            row = int(np.searchsorted(digests, digest.encode()))
            is_known = row < len(digests) and digests[row] == digest.encode()
            return FileInfo(*next(rows_of(known.slice(row, 1), FileInfo._fields))) if is_known else None

        return find

    def _listed(self, blob: Blob, is_text: bool) -> ListedFile:
        stat, is_trusted = self._source.stat(blob), True
        if self._distrusted:
            file = (self._source.zip_member(blob) or [blob.file])[0]
            is_trusted = self._source.location(blob._replace(file=file)) not in self._distrusted
        size, fingerprint = (stat.size, stat.fingerprint) if stat else (-1, "")
        return ListedFile(blob.encode(), is_text, size, fingerprint, is_trusted and bool(fingerprint))

    def refresh(
        self, wanted: Iterable[tuple[Blob, bool]], examine: Examine, progress: Callable[[int, int], None]
    ) -> pa.Table:
        """Open those of the (blob, is text) pairs that have changed.

        Returns a row for each pair, with the fields of `FileInfo` and whether it was `opened`.
        """
        listed = self._wanted = table_of(ListedFile, itertools.starmap(self._listed, wanted))
        known = self._will_do(self._known)
        earlier = known["fingerprint"].take(pc.index_in(listed["blob"], known["blob"]))
        is_fresh = pc.and_(pc.equal(earlier, listed["fingerprint"]).fill_null(False), listed["is_trusted"])
        if len(stale := distinct(listed.filter(pc.invert(is_fresh)), "blob")):
            self._learn(stale, examine, progress)
        found = self._known.take(pc.index_in(listed["blob"], self._known["blob"]))
        return found.append_column("opened", pc.invert(is_fresh))

    def _learn(self, stale: pa.Table, examine: Examine, progress: Callable[[int, int], None]) -> None:
        tables, rows, done = [], list[tuple](), 0
        try:
            with contextlib.closing(examine(stale)) as parts:
                for learnt in parts:
                    rows += [(blob, *info) for blob, info in learnt]
                    if any(info.fault and not info.fingerprint for _, info in learnt):
                        self._source.may_change = True
                    if len(rows) >= ROWS_AT_ONCE:
                        tables.append(table_of(_SCHEMA, rows))
                        rows = []
                    progress(done := done + len(learnt), len(stale))
        finally:  # an interrupted scan keeps them too
            if tables or rows:
                newest_first = pa.concat_tables([*tables, table_of(_SCHEMA, rows), self._known])
                self._known, self._changed = distinct(newest_first, "blob"), True

    def _is_current(self, name: str, fingerprint: str) -> bool:
        """Whether a blob that this scan left out, as another recipe's filter may not, is as it was."""
        blob = Blob.decode(name)
        stat = self._source.files(blob.root).get(blob.file) if blob.root else None
        return bool(stat and fingerprint and stat.fingerprint == fingerprint)

    def save(self) -> None:
        if self._changed:
            is_kept = pc.is_in(self._known["blob"], self._wanted["blob"]).to_numpy().copy()
            left_out = rows_of(self._known.filter(~is_kept), ("blob", "fingerprint"))
            is_kept[~is_kept] = np.fromiter(itertools.starmap(self._is_current, left_out), bool)
            write_memo(self._home, self._name, table_bytes(self._known.filter(is_kept)))
