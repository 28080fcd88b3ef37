"""What a scan has learnt from each file, remembered so that an unchanged file is not opened again."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from ..configs.text import decode_text
from ..store.background import in_threads
from ..store.folder import Folder, Stat
from ..store.keys import digest, key_of
from ..store.tables import table_bytes, table_from
from . import images
from .budget import Budget
from .readers.source import MAX_IMAGE_BYTES, MAX_TEXT_BYTES, Blob, Source

_BATCH = 32
_THREADS = 16
_FILE_BYTES = 256 * 2**20  # of the files that its threads hold at once


class FileInfo(NamedTuple):
    fingerprint: str
    digest: str = ""
    width: int = 0
    height: int = 0
    orientation: int = 1
    text: str | None = None
    warning: str | None = None
    fault: str | None = None
    signature: bytes | None = None
    """Empty for a forgotten image, and None where release 0.1 scanned it."""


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
        forgotten: Collection[str],
        needs_signatures: bool,
    ) -> None:
        self._forgotten, self._needs_signatures = forgotten, needs_signatures
        self._by_digest: dict[str, FileInfo] = {}
        self._source, self._home, self._max_pixels, self._distrusted = source, home, max_pixels, distrusted
        self._name = scan_cache_name(source, max_pixels)
        self._wanted: set[str] = set()
        self._known: dict[str, FileInfo] = {}
        self._changed = False
        self._file_bytes = Budget(_FILE_BYTES)
        if raw := read_memo(home, self._name):
            blobs, *columns = (column.to_pylist() for column in table_from(raw).columns)
            self._known = dict(zip(blobs, map(FileInfo, *columns), strict=True))

    def __getitem__(self, blob: Blob) -> FileInfo:
        return self._known[blob.encode()]

    def clear(self) -> None:
        self._known = {}

    def refresh(self, wanted: Sequence[tuple[Blob, bool]], progress: Callable[[int, int], None]) -> set[Blob]:
        """Open those of the (blob, is text) pairs that have changed, and return them."""
        self._wanted = {blob.encode() for blob, _ in wanted}
        stale = [(blob, is_text) for blob, is_text in dict(wanted).items() if not self._is_fresh(blob)]
        if stale:  # an image that has only moved, or whose shard has changed elsewhere, is not decoded again
            self._by_digest = {i.digest: i for i in self._known.values() if i.digest and self._will_do(i)}
        batches = [stale[start : start + _BATCH] for start in range(0, len(stale), _BATCH)]
        if len(stale) < 1000:  # few files are likely large ones, each worth a thread
            batches = [[pair] for pair in stale]
        # Threads at different rows of a Parquet file would decode each row group many times.
        threads, done = 1 if any(blob.column for blob, _ in stale) else _THREADS, 0
        with in_threads(self._examine_all, batches, threads) as finished:
            for _, learnt in finished:
                self._known.update(learnt)
                self._changed = True
                progress(done := done + len(learnt), len(stale))
        return {blob for blob, _ in stale}

    def _will_do(self, info: FileInfo) -> bool:
        return not (self._needs_signatures and info.digest and not info.fault and info.signature is None)

    def _is_fresh(self, blob: Blob) -> bool:
        known = self._known.get(blob.encode())
        if not (known and known.fingerprint and self._will_do(known)):
            return False
        if self._distrusted:
            file = (self._source.zip_member(blob) or [blob.file])[0]
            if self._source.location(blob._replace(file=file)) in self._distrusted:
                return False
        stat = self._source.stat(blob)
        return stat is not None and stat.fingerprint == known.fingerprint

    def _examine_all(self, batch: Sequence[tuple[Blob, bool]]) -> dict[str, FileInfo]:
        return {blob.encode(): self._examine(blob, is_text) for blob, is_text in batch}

    def _examine(self, blob: Blob, is_text: bool) -> FileInfo:
        stat = self._source.stat(blob)
        if stat is None:
            return self._passing("has disappeared")
        limit, size = (
            MAX_TEXT_BYTES if is_text else MAX_IMAGE_BYTES,
            blob.size if blob.size >= 0 else stat.size,
        )
        if size > limit:
            return FileInfo(stat.fingerprint, fault=f"is larger than the limit of {limit // 2**20:,} MiB")
        with self._file_bytes.taking(size):
            return self._opened(blob, is_text, stat)

    def _passing(self, fault: str) -> FileInfo:
        """Without a fingerprint, so that the next scan tries again."""
        self._source.may_change = True
        return FileInfo("", fault=fault)

    def _opened(self, blob: Blob, is_text: bool, stat: Stat) -> FileInfo:
        try:
            data = self._source.read(blob)
        except (FileNotFoundError, PermissionError) as error:
            return self._passing(f"cannot be read ({error.strerror or type(error).__name__})")
        except ValueError as error:
            return FileInfo(stat.fingerprint, fault=str(error))
        own = "" if is_text else digest(data)
        if known := self._by_digest.get(own):
            return known._replace(fingerprint=stat.fingerprint)
        try:
            if is_text:
                if data.startswith(images.LFS_POINTER):
                    raise ValueError(images.LFS_ADVICE)
                text, warning = decode_text(data, self._source.dataset.encoding)
                return FileInfo(stat.fingerprint, text=text, warning=warning)
            width, height, orientation, warning, signature = images.probe(data, self._max_pixels)
            signature = b"" if own in self._forgotten else signature
            return FileInfo(stat.fingerprint, own, width, height, orientation, None, warning, None, signature)
        except ValueError as error:
            return FileInfo(stat.fingerprint, own, fault=str(error))

    def _is_current(self, name: str, info: FileInfo) -> bool:
        """Whether a blob that this scan left out, as another recipe's filter may not, is as it was."""
        blob = Blob.decode(name)
        stat = self._source.files(blob.root).get(blob.file) if blob.root else None
        return bool(stat and info.fingerprint and stat.fingerprint == info.fingerprint)

    def save(self) -> None:
        if self._changed:
            kept = {
                n: info for n, info in self._known.items() if n in self._wanted or self._is_current(n, info)
            }
            columns = [list(kept), *zip(*kept.values(), strict=True)]
            if kept:
                table = pa.table([pa.array(column) for column in columns], ["blob", *FileInfo._fields])
                write_memo(self._home, self._name, table_bytes(table))
