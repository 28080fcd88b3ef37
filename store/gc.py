"""Garbage collection: deleting what no run needs."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterable

from .compaction import Compactor, caches
from .kinds import Kept, top_folders
from .liveness import alive
from .promotions import pointer_file
from .results import Store, is_manifest
from .run_records import records
from .sweeps import old_sweeps
from .upkeep import without_runs


def garbage(store: Store, *, keep: int, grace_seconds: float) -> dict[str, int]:
    """The size of each file that neither a live run nor the last `keep` of each recipe need."""
    listing = {}
    for under in top_folders(Kept.WHILE_NEEDED, Kept.WHILE_LIVE):
        listing.update(store.folder.walk(under))
    recent = time.time() - grace_seconds
    live = {record.name for _, record in records(store) if record.is_live}
    sweeps, variants = old_sweeps(store, keep, recent)
    variants -= live
    for name in (*sweeps, *map(pointer_file, variants)):
        if stat := store.folder.stat(name):
            listing[name] = stat
    found = alive(store, keep, variants)
    files, folders = found.needs(store) | {"memo/digests.json", "memo/distrusted"}, found.folders
    if live:
        folders.update(top_folders(Kept.WHILE_LIVE))
    units = {_unit(name) for name in files}
    units.update(_unit(name) for name, stat in listing.items() if stat.modified > recent)
    prefixes = tuple(f"{folder}/" for folder in folders)
    return {
        name: stat.size
        for name, stat in listing.items()
        if _unit(name) not in units and not name.startswith(prefixes) and store.contains(name)
    }


def _unit(name: str) -> str:
    """A pack goes or stays with its index, and a result's files with its manifest."""
    *folders, last = name.split("/")[:4]
    return "/".join([*folders, last.partition(".")[0] or last])


def _turn(name: str) -> int:
    """An interruption must leave nothing that points at a deleted file, nor a variant without its sweep."""
    if name.startswith("promoted/"):
        return 0
    if is_manifest(name):  # a version whose export is there can be promoted, and needs its checkpoint
        return 2 if name.startswith("results/checkpoint-") else 1
    if name.endswith(".arrow"):
        return 3
    return 5 if name.startswith("sweeps/") else 4


def delete(store: Store, names: Iterable[str]) -> None:
    for name in sorted(names, key=_turn):
        store.remove(name)
        if store.folder.is_local:
            with contextlib.suppress(OSError):  # not empty
                os.removedirs(os.path.dirname(store.folder.location(name)))
    store.digests.save()


def compact(store: Store, *, grace_seconds: float) -> int:
    """Merge packs and trim the remembered digests, unless a run is live. Returns the packs merged."""
    with without_runs(store) as is_alone:
        if not is_alone:
            return 0
        own = (c for c in caches(store) if c.kind.is_merged and store.contains(f"{c.prefix}/pack"))
        merged = sum(Compactor(cache).merge(time.time() - grace_seconds) for cache in own)
        store.digests.trim([*store.folder.walk("results"), *store.folder.walk("packs")])
        store.digests.save()
    return merged
