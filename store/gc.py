"""Garbage collection: deleting what no run needs."""

from __future__ import annotations

import contextlib
import os
import time
from collections import defaultdict
from collections.abc import Collection, Iterable

from .journal import is_live, records
from .promotions import pointer_file, recent_versions
from .results import Store, is_manifest
from .sweeps import old_sweeps


def _wanted(store: Store, keep: int, dropped: Collection[str]) -> tuple[set[str], set[str]]:
    """The files, and the whole folders, that kept runs and live runs need. `dropped` recipes need none."""
    files: set[str] = set()
    folders: set[str] = set()
    seen: dict[tuple[str, str, bool], list[str]] = defaultdict(list)
    for name, record in records(store):
        if record["name"] in dropped:
            continue
        live = kept = is_live(record)
        # Runs that found everything cached, ended early or failed do not push out a finished one.
        for stage, entry in record["stages"].items():
            keys = seen[record["name"], stage, entry["done"]]
            finished_since = not entry["done"] and entry["key"] in seen[record["name"], stage, True]
            if entry["key"] not in keys and len(keys) < keep and not finished_since:
                keys.append(entry["key"])
                kept = True
        if not kept:
            continue
        files.add(name)
        for stage, entry in record["stages"].items():
            if live or not entry["done"]:
                folders.update(entry["claims"])
            if result := store.latest(stage, entry["key"]):
                files.update([result.manifest, *result.needs])
    for version in recent_versions(store, keep, without=dropped):
        published = store.latest("export", version["export"]), store.manifest(version["checkpoint"])
        for result in filter(None, published):
            files.update([result.manifest, *result.needs])
    return files, folders


def garbage(store: Store, *, keep: int, grace_seconds: float) -> dict[str, int]:
    """The size of each file that neither a live run nor the last `keep` of each recipe need."""
    listing = {}
    for under in ("results", "packs", "runs", "scratch", "leases"):
        listing.update(store.folder.walk(under))
    recent = time.time() - grace_seconds
    live = {record["name"] for _, record in records(store) if is_live(record)}
    sweeps, variants = old_sweeps(store, keep, recent)
    variants -= live
    for name in (*sweeps, *map(pointer_file, variants)):
        if stat := store.folder.stat(name):
            listing[name] = stat
    files, folders = _wanted(store, keep, variants)
    if live:
        folders.update(["scratch", "leases"])
    units = {_unit(name) for name in files}
    units.update(_unit(name) for name, stat in listing.items() if stat.modified > recent)
    prefixes = tuple(f"{folder}/" for folder in folders)
    return {
        name: stat.size
        for name, stat in listing.items()
        if _unit(name) not in units and not name.startswith(prefixes)
    }


def _unit(name: str) -> str:
    """A pack goes or stays with its index, and a result's files with its manifest."""
    *folders, last = name.split("/")[:4]
    return "/".join([*folders, last.partition(".")[0] or last])


def _turn(name: str) -> int:
    """An interruption must leave nothing that points at a deleted file, nor a variant without its sweep."""
    if name.startswith("promoted/"):
        return 0
    if is_manifest(name) or name.endswith(".arrow"):
        return 1
    return 3 if name.startswith("sweeps/") else 2


def delete(store: Store, names: Iterable[str]) -> None:
    for name in sorted(names, key=_turn):
        store.folder.remove(name)
        store.digests.forget(store.folder.location(name))
        if store.folder.is_local:
            with contextlib.suppress(OSError):  # not empty
                os.removedirs(os.path.dirname(store.folder.location(name)))
    store.digests.save()
