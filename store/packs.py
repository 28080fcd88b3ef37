"""Caches of many small items: safetensors packs, each with an Arrow index."""

from __future__ import annotations

import contextlib
import itertools
import json
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import safetensors.numpy

from .background import AsyncWriter
from .keys import digest, digest_chunks
from .kinds import kind_of
from .local_cache import LocalCache
from .results import Damage, Store, new_generation
from .tables import table_bytes, table_from

Arrays = dict[str, np.ndarray]

PACK_BYTES = 128 * 2**20
PACK_ITEMS = 1024  # bounds what an interrupted stage loses when items are small

_INDEX = pa.schema(
    [
        ("key", pa.string()),
        ("pack", pa.string()),
        ("pack_digest", pa.string()),
        ("start", pa.int64()),
        ("size", pa.int64()),
        ("layout", pa.string()),  # JSON: the name, type and shape of each array, in order
        ("checksum", pa.string()),
        ("source", pa.string()),  # the digests of its images, with spaces between; null from release 0.1
    ]
)


def _checksum(key: str, layout: str, data: bytes) -> str:
    # With the key inside, intact bytes that belong to another item fail too.
    return digest_chunks([key.encode(), layout.encode(), data])


def _unpacked(row: Mapping[str, Any], data: bytes) -> Arrays | None:
    if _checksum(row["key"], row["layout"], data) != row["checksum"]:
        return None
    arrays, offset = {}, 0
    for name, dtype, shape in json.loads(row["layout"]):
        arrays[name] = np.frombuffer(data, dtype, math.prod(shape), offset).reshape(shape).copy()
        offset += arrays[name].nbytes
    return arrays


def all_finite(arrays: Arrays) -> bool:
    return all(np.isfinite(array).all() for array in arrays.values())


@dataclass
class CacheIndex:
    """What a cache holds."""

    table: pa.Table
    """One row for each intact item."""
    damage: list[Damage] = field(default_factory=list)
    damaged_files: list[str] = field(default_factory=list)

    def keys(self) -> set[str]:
        return set(self.table["key"].to_pylist())

    def select(self, keys: Iterable[str] | pa.Array) -> pa.Table:
        """The rows of those of `keys` that are there, sorted by key."""
        wanted = pc.unique(keys if isinstance(keys, pa.Array) else pa.array(iter(keys), pa.string())).sort()
        return self.table.take(pc.index_in(wanted, self.table["key"]).drop_null())


def packs_of(index: pa.Table) -> dict[str, str]:
    """The packs that an index points into, with their digests."""
    pairs = index.group_by(["pack", "pack_digest"]).aggregate([]).to_pydict()
    return dict(zip(pairs["pack"], pairs["pack_digest"], strict=True))


class ItemCache:
    """The items under `packs/KIND/NAMESPACE`. A namespace gathers those that one encoder made."""

    def __init__(self, store: Store, kind: str, namespace: str) -> None:
        self.store, self.name, self.namespace = store, kind, namespace
        self.prefix = f"packs/{kind}/{namespace}"
        self.kind = kind_of(self.prefix)

    def index(self, min_generation: str = "") -> CacheIndex:
        """Check and list every pack from `min_generation` on. Of a damaged one, the intact items count."""
        files = self.store.folder.walk(self.prefix)
        found = CacheIndex(_INDEX.empty_table())
        tables = []
        for name in sorted((name for name in files if name.endswith(".arrow")), reverse=True):
            generation, _, expected = name.rpartition("/")[2].removesuffix(".arrow").partition(".")
            if generation < min_generation:
                continue
            pack = f"{self.prefix}/{generation}.safetensors"
            try:
                raw = self.store.folder.read(name)
            except FileNotFoundError:
                continue  # collected since the listing
            if digest(raw) != expected:
                found.damage.append(Damage(name))
                found.damaged_files += [name, pack]
                continue
            table = table_from(raw)
            actual = self.store.digests.of_file(self.store.folder, pack, files.get(pack))
            if actual != table["pack_digest"][0].as_py():
                found.damage.append(Damage(pack, not actual))
                found.damaged_files += [name, pack]
                table = table.filter([_read(self.store, row) is not None for row in table.to_pylist()])
            tables.append(table)
        found.table = pa.concat_tables([found.table, *tables], promote_options="default")
        return found

    def repair(self, min_generation: str = "") -> CacheIndex:
        """Move the intact items of damaged packs to a new pack, delete the others, and return the index."""
        found = self.index(min_generation)
        if not found.damage:
            return found
        hurt = found.table.filter(pc.is_in(found.table["pack"], pa.array(found.damaged_files)))
        self.copy(hurt.to_pylist())
        for name in found.damaged_files:
            self.store.folder.remove(name)
        return CacheIndex(self.index(min_generation).table, found.damage)

    def copy(self, rows: Iterable[Mapping[str, Any]]) -> None:
        """Write the intact ones of these rows' entries to new packs."""
        with self.writer() as writer:
            for row in rows:
                if arrays := _read(self.store, row):
                    writer.add(row["key"], arrays, row["source"])

    @contextlib.contextmanager
    def writer(self, most_items: int | None = None) -> Iterator[PackWriter]:
        """Commits what was added even when the work fails or is stopped: each item is intact by itself."""
        writer = PackWriter(self, most_items or PACK_ITEMS)
        try:
            yield writer
        finally:
            writer.close()


class PackWriter:
    def __init__(self, cache: ItemCache, most_items: int) -> None:
        self._cache, self._most_items = cache, most_items
        self._items: dict[str, Arrays] = {}
        self._sources: dict[str, str | None] = {}
        self._bytes = 0
        self._writer = AsyncWriter()

    def add(self, key: str, arrays: Arrays, source: str | None = "") -> None:
        """`source` names the images that the entry is of, by which `forget` finds it."""
        # safetensors sorts by type and then by name, so one type keeps an item in one range of bytes.
        if len({array.dtype for array in arrays.values()}) != 1:
            raise ValueError("the arrays of one item must share a type")
        if not all_finite(arrays):
            raise ValueError("an item with values that are not finite cannot be stored")
        self._items[key] = {name: np.ascontiguousarray(arrays[name]) for name in sorted(arrays)}
        self._sources[key] = source
        self._bytes += sum(array.nbytes for array in arrays.values())
        if self._bytes >= PACK_BYTES or len(self._items) >= self._most_items:
            self._commit()

    def close(self) -> None:
        self._commit()
        self._writer.finish()

    def _commit(self) -> None:
        items, sources, self._items, self._sources, self._bytes = self._items, self._sources, {}, {}, 0
        if items:
            self._writer.start(lambda: self._write(items, sources))

    def _write(self, items: dict[str, Arrays], sources: dict[str, str | None]) -> None:
        data = safetensors.numpy.save(
            {f"{key}.{name}": array for key, arrays in items.items() for name, array in arrays.items()}
        )
        body = 8 + int.from_bytes(data[:8], "little")
        header = json.loads(data[8:body])
        stem = f"{self._cache.prefix}/{new_generation()}"
        pack, pack_digest = f"{stem}.safetensors", digest(data)
        rows = []
        for key, arrays in items.items():
            layout = json.dumps([(name, str(array.dtype), array.shape) for name, array in arrays.items()])
            start = body + header[f"{key}.{next(iter(arrays))}"]["data_offsets"][0]
            content = b"".join(array.tobytes() for array in arrays.values())
            values = (key, pack, pack_digest, start, len(content), layout, _checksum(key, layout, content))
            rows.append(dict(zip(_INDEX.names, (*values, sources[key]), strict=True)))
        index = table_bytes(pa.Table.from_pylist(rows, _INDEX))
        store = self._cache.store
        store.folder.write(pack, data)
        store.digests.note_written(store.folder, pack, pack_digest)
        store.folder.write(f"{stem}.{digest(index)}.arrow", index)


def _read(store: Store, row: Mapping[str, Any], local_cache: LocalCache | None = None) -> Arrays | None:
    if local_cache and (arrays := _unpacked(row, local_cache.get(row["checksum"]) or b"")):
        return arrays
    try:
        data = store.folder.read(row["pack"], row["start"], row["size"])
    except FileNotFoundError:
        return None
    if (arrays := _unpacked(row, data)) and local_cache:
        local_cache.put(row["checksum"], data)
    return arrays


class ItemReader:
    """Reads the items of an index that `CacheIndex.select` made, and checks each."""

    def __init__(self, store: Store, index: pa.Table, local_cache: LocalCache | None = None) -> None:
        self._store, self._local_cache = store, local_cache
        self._index = index.combine_chunks()
        self._keys = np.fromiter(
            (key for batch in index["key"].chunks for key in batch.to_pylist()), "S32", len(index)
        )
        self._packs: dict[str, bytes] = {}

    def _pack(self, name: str) -> bytes:
        """The last few are kept, as neighbouring items lie in neighbouring packs."""
        try:
            self._packs[name] = self._packs.pop(name, b"") or self._store.folder.read(name)
        except FileNotFoundError:
            raise self._store.stale(name) from None
        while len(self._packs) > 1 and sum(map(len, self._packs.values())) > PACK_BYTES:
            del self._packs[next(iter(self._packs))]
        return self._packs[name]

    def read_many(self, keys: Collection[str]) -> Iterator[tuple[str, Arrays]]:
        """For small entries: one read for each pack, and so in the packs' order. Each key comes once."""
        if not keys:
            return
        wanted = np.unique(np.array(list(keys), "S32"))
        positions = np.searchsorted(self._keys, wanted).clip(max=len(self._keys) - 1)
        if len(lacking := wanted[self._keys[positions] != wanted]):
            raise KeyError(lacking[0].decode())
        rows = self._index.select(["key", "pack", "start", "size", "layout", "checksum"]).take(positions)
        for batch in rows.sort_by("pack").to_batches(4096):
            for pack, own in itertools.groupby(batch.to_pylist(), lambda row: row["pack"]):
                data = self._pack(pack)
                for row in own:
                    if (arrays := _unpacked(row, data[row["start"] : row["start"] + row["size"]])) is None:
                        raise self._store.stale(pack)
                    yield row["key"], arrays

    def read(self, key: str) -> Arrays:
        position = int(np.searchsorted(self._keys, key.encode()))
        if position == len(self._keys) or self._keys[position] != key.encode():
            raise KeyError(key)
        row = self._index.slice(position, 1).to_pylist()[0]
        arrays = _read(self._store, row, self._local_cache)
        if arrays is None or not all_finite(arrays):
            raise self._store.stale(row["pack"])
        return arrays
