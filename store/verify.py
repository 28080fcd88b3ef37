"""Checking every byte of a store."""

from __future__ import annotations

from dataclasses import dataclass

from .packs import ItemCache
from .results import Damage, Store, is_manifest


@dataclass(frozen=True)
class Verification:
    results: int
    items: int
    problems: list[Damage]


def verify(store: Store, *, repair: bool = False) -> Verification:
    """Read every byte. A repair removes what is damaged, so that the next run makes it again."""
    store.digests.distrust()
    problems, items = [], 0
    packs = [name for name in store.folder.walk("packs") if name.count("/") == 3]
    for kind, namespace in sorted({tuple(name.split("/")[1:3]) for name in packs}):
        cache = ItemCache(store, kind, namespace)
        found = cache.repair() if repair else cache.index()
        problems += found.damage
        items += len(found.keys())
    manifests = sorted(filter(is_manifest, store.folder.walk("results")))
    # A run that repairs a result leaves its old generation to `gc`; nothing reads that again.
    newest = {name.rpartition("/")[0]: name for name in manifests}
    for key_folder, name in newest.items():
        result = store.manifest(name)
        damage = store.damage(result) if result else [Damage(name)]
        told = {problem.path for problem in problems}
        problems += [problem for problem in damage if problem.path not in told]
        if damage and repair:
            for file in sorted(store.folder.walk(key_folder), key=lambda file: not is_manifest(file)):
                store.folder.remove(file)
    store.digests.save()
    return Verification(len(newest), items, problems)
