"""Opening a dataset's files, to learn each image's digest and size, and each caption file's text."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Generator, Sequence
from typing import NamedTuple

import pyarrow as pa

from ..configs.text import decode_text
from ..store.background import in_threads
from ..store.keys import digest
from ..store.tables import chunks_of, rows_of
from . import images
from .budget import Budget
from .readers.source import MAX_IMAGE_BYTES, MAX_TEXT_BYTES, Blob, Source

_BATCH = 32
_THREADS = 16
_FILE_BYTES = 256 * 2**20  # of the files that its threads hold at once


class ListedFile(NamedTuple):
    blob: str
    is_text: bool
    size: int
    """-1 if it is no longer there."""
    fingerprint: str
    is_trusted: bool
    """Whether the same fingerprint means the same bytes."""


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


Learnt = tuple[str, FileInfo]
"""By the blob."""


def _passing(fault: str) -> FileInfo:
    """Without the file's fingerprint, so that the next scan tries again."""
    return FileInfo("", fault=fault)


class Examiner:
    def __init__(
        self,
        source: Source,
        max_pixels: int,
        forgotten: Collection[str],
        find: Callable[[str], FileInfo | None] = lambda _: None,
    ) -> None:
        """`find` gives what is already known of the image with a digest."""
        self._source, self._max_pixels, self._forgotten, self._find = source, max_pixels, forgotten, find
        self._file_bytes = Budget(_FILE_BYTES)

    def examine(self, listed: pa.Table) -> Generator[list[Learnt], None, None]:
        size = _BATCH if len(listed) >= 1000 else 1  # few files are likely large ones, each worth a thread
        for files in chunks_of(itertools.starmap(ListedFile, rows_of(listed, ListedFile._fields))):
            batches = [files[start : start + size] for start in range(0, len(files), size)]
            # Threads at different rows of a Parquet file would decode each row group many times.
            threads = 1 if any(Blob.decode(file.blob).column for file in files) else _THREADS
            with in_threads(self._examine_all, batches, threads) as finished:
                yield from (learnt for _, learnt in finished)

    def _examine_all(self, files: Sequence[ListedFile]) -> list[Learnt]:
        return [(file.blob, self._examine(file)) for file in files]

    def _examine(self, file: ListedFile) -> FileInfo:
        if file.size < 0:
            return _passing("has disappeared")
        blob, limit = Blob.decode(file.blob), MAX_TEXT_BYTES if file.is_text else MAX_IMAGE_BYTES
        if (size := blob.size if blob.size >= 0 else file.size) > limit:
            return FileInfo(file.fingerprint, fault=f"is larger than the limit of {limit // 2**20:,} MiB")
        with self._file_bytes.taking(size):
            return self._opened(blob, file)

    def _opened(self, blob: Blob, file: ListedFile) -> FileInfo:
        try:
            data = self._source.read(blob)
        except (FileNotFoundError, PermissionError) as error:
            return _passing(f"cannot be read ({error.strerror or type(error).__name__})")
        except ValueError as error:
            return FileInfo(file.fingerprint, fault=str(error))
        own = "" if file.is_text else digest(data)
        if own and (known := self._find(own)):
            return known._replace(fingerprint=file.fingerprint)
        try:
            if file.is_text:
                if data.startswith(images.LFS_POINTER):
                    raise ValueError(images.LFS_ADVICE)
                text, warning = decode_text(data, self._source.dataset.encoding)
                return FileInfo(file.fingerprint, text=text, warning=warning)
            width, height, orientation, warning, signature = images.probe(data, self._max_pixels)
            signature = b"" if own in self._forgotten else signature
            return FileInfo(file.fingerprint, own, width, height, orientation, None, warning, None, signature)
        except ValueError as error:
            return FileInfo(file.fingerprint, own, fault=str(error))
