"""Checking and trimming a store."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ..configs import UserError
from ..configs.loading import Overrides
from ..configs.locations import absolute
from ..store import gc, verify
from ..store.events import Listener, ignore
from ..store.folder import Folder
from ..store.kinds import kind_name
from ..store.results import Store
from ..tasks.lineage import save_lineages
from ..tasks.publish import Publisher
from .opening import Reporter, opened


def existing_store(url: str) -> Store:
    if not (store := Store(url)).exists:
        raise UserError(f"There is no store at {url}. Give a recipe that has run, or its store.")
    return store


@contextmanager
def opened_store(
    location: str, overrides: Overrides, listener: Listener = ignore, *, settle: bool
) -> Iterator[Store]:
    """Of a recipe, or by its own location. With `settle`, a publication that failed half-way is undone."""
    folder, name = Folder.of_file(url := absolute(location))
    if not folder.stat(name):
        yield existing_store(url)
        return
    with opened(location, overrides) as recipe:
        store = existing_store(recipe.store)
        if settle:
            Publisher(recipe, store, Reporter(listener, "export").note).settle()
        yield store


@dataclass(frozen=True)
class DamagedFile:
    path: str
    message: str


@dataclass(frozen=True)
class Verified:
    results: int
    entries: int
    problems: list[DamagedFile]


def verify_store(store: Store, repair: bool = False) -> Verified:
    found = verify.verify(store, repair=repair)
    return Verified(found.results, found.items, [DamagedFile(p.path, p.message) for p in found.problems])


@dataclass(frozen=True)
class Collected:
    bytes: int
    files: list[str]
    bytes_by_kind: dict[str, int]
    merged: int
    """How many packs."""


def collect(store: Store, keep: int, grace_hours: float, dry_run: bool = False) -> Collected:
    if not dry_run:
        save_lineages(store)  # while the runs that they come from are still there
    garbage, merged = gc.garbage(store, keep=keep, grace_seconds=grace_hours * 3600), 0
    if not dry_run:
        gc.delete(store, garbage)
        merged = gc.compact(store, grace_seconds=grace_hours * 3600)
    sizes: Counter[str] = Counter()
    for name, size in garbage.items():
        sizes[kind_name(name)] += size
    return Collected(sizes.total(), sorted(garbage), dict(sizes.most_common()), merged)
