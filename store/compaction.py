"""Rewriting packs: merging small and mostly dead ones, and dropping entries."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from . import packs
from .kinds import KINDS, kind_name
from .packs import CacheIndex, ItemCache, packs_of
from .results import Result, Store
from .tables import table_bytes

_LEAST_ALIVE = 0.85


def caches(store: Store) -> Iterator[ItemCache]:
    names = (name.split("/") for name in store.folder.walk("packs") if kind_name(name) in KINDS)
    return (ItemCache(store, *place) for place in sorted({(n[1], n[2]) for n in names if len(n) == 4}))


class Compactor:
    """Rewrites the packs of one cache, and the results that point into them. No run may be live."""

    def __init__(self, cache: ItemCache) -> None:
        self._cache, self._store = cache, cache.store
        self.index = cache.repair()
        self.users: list[tuple[Result, set[str]]] = []
        """The results that point into the cache, with the keys of their entries."""
        for result in (r for kind in cache.kind.used_by for r in self._store.results(kind, remnants=True)):
            used = [name for name in result.uses if name.startswith(f"{cache.prefix}/")]
            if used and not self._store.damage(dataclasses.replace(result, uses={})):
                self.users.append((result, self._entries(result, used)))

    def _rows(self, pack_names: Collection[str]) -> pa.Table:
        return self.index.table.filter(pc.is_in(self.index.table["pack"], pa.array(pack_names, pa.string())))

    def _entries(self, result: Result, used: list[str]) -> set[str]:
        if "index.arrow" in result.files:
            return set(self._store.table(result, "index.arrow")["key"].to_pylist())
        return set(result.info.get("entries") or self._rows(used)["key"].to_pylist())

    def merge(self, older_than: float) -> int:
        """Merge the small packs that results use, and those with many dead entries. Returns how many."""
        wanted = set().union(*(entries for _, entries in self.users))
        files, totals = self._store.folder.walk(self._cache.prefix), [("size", "sum"), ("size", "count")]
        small, sparse = set(), set()
        alive = self.index.select(wanted).group_by("pack").aggregate([("size", "sum")]).to_pydict()
        alive_bytes = dict(zip(alive["pack"], alive["size_sum"], strict=True))
        for row in self.index.table.group_by("pack").aggregate(totals).to_pylist():
            if (pack := row["pack"]) in alive_bytes and files[pack].modified <= older_than:
                if alive_bytes[pack] < _LEAST_ALIVE * row["size_sum"]:
                    sparse.add(pack)
                elif row["size_sum"] < packs.PACK_BYTES / 2 and row["size_count"] < packs.PACK_ITEMS / 2:
                    small.add(pack)
        chosen = sparse | small if sparse or len(small) > 1 else set()
        self._rewrite(chosen, lambda row: row["key"] in wanted)
        return len(chosen)

    def drop(self, is_dropped: Callable[[dict[str, Any]], bool]) -> int:
        """Remove entries by their rows of the index. A result that needs one leaves a remnant."""
        batches = self.index.table.select(["key", "pack", "source", "layout"]).to_batches(4096)
        rows = [row for batch in batches for row in batch.to_pylist() if is_dropped(row)]
        self._rewrite({row["pack"] for row in rows}, lambda row: not is_dropped(row))
        return len(rows)

    def _rewrite(self, old: set[str], is_kept: Callable[[dict[str, Any]], bool]) -> None:
        """New packs first, then the results, and the old packs last: an interruption loses nothing."""
        if not old:
            return
        newest = self.index.select(self._rows(old)["key"].to_pylist())  # a newer pack's entry must still win
        self._cache.copy(row for row in newest.to_pylist() if row["pack"] in old and is_kept(row))
        table = self._cache.index().table
        index = CacheIndex(table.filter(pc.invert(pc.is_in(table["pack"], pa.array(old, pa.string())))))
        for result, entries in self.users:
            if old & result.uses.keys():
                self._relink(result, index.select(entries), len(entries))
        stems = tuple(pack.removesuffix("safetensors") for pack in old)
        for name in sorted(self._store.folder.walk(self._cache.prefix), key=lambda n: n.endswith("tensors")):
            if name.startswith(stems):
                self._store.remove(name)

    def _relink(self, result: Result, rows: pa.Table, needed: int) -> None:
        with self._store.draft() as draft:
            others = {n: d for n, d in result.uses.items() if not n.startswith(f"{self._cache.prefix}/")}
            draft.uses, draft.info = others | packs_of(rows), result.info
            if "index.arrow" in result.files and len(rows) < needed:
                draft.info = {"remnant": True, "entries": rows["key"].to_pylist()}
            if "remnant" not in draft.info:
                for name in result.files:
                    (path := draft.folder / name).parent.mkdir(exist_ok=True)
                    path.write_bytes(
                        table_bytes(rows) if name == "index.arrow" else self._store.read(result, name)
                    )
            new = self._store.publish(result.kind, result.key, result.inputs, draft)
        self._store.remove_generations(result.kind, result.key, but=new)
