"""Checking every byte of a store."""

from __future__ import annotations

from dataclasses import dataclass

from ..configs.errors import SafelightError
from .compaction import caches
from .liveness import alive
from .promotions import Promotions, pointer_files
from .results import Damage, Store, is_manifest


@dataclass(frozen=True)
class Verification:
    results: int
    items: int
    problems: list[Damage]


def _lost_versions(store: Store, repair: bool) -> list[Damage]:
    """A run can make a result again, but only the published version's own files and checkpoint will do."""
    problems = []
    for file in pointer_files(store):
        try:
            history = Promotions(store, "", file)
        except SafelightError:
            problems.append(Damage(file))
            continue
        tables = {version["lineage"] for version in history.published if version.get("lineage")}
        found = {name: store.digests.of_file(store.folder, name) for name in sorted(tables)}
        lost = [
            Damage(name, not digest) for name, digest in found.items() if name != f"lineage/{digest}.arrow"
        ]
        if current := history.current:
            export = store.latest("export", current["export"])
            manifests = export.manifest if export else f"{current['folder']}.json", current["checkpoint"]
            lost += [Damage(name, True) for name in manifests if not store.folder.stat(name)]
        if lost := [damage for damage in lost if damage.path not in history.lost]:
            problems += lost
            if repair:
                with history.lease.held(lambda: None):
                    (history := Promotions(store, "", file)).lost.extend(damage.path for damage in lost)
                    history.save()
    return problems


def verify(store: Store, *, repair: bool = False) -> Verification:
    """Read every byte. A repair removes what is damaged, so that the next run makes it again."""
    store.digests.distrust()
    problems, items = [], 0
    for cache in caches(store):
        found = cache.repair() if repair else cache.index()
        problems += found.damage
        items += len(found.keys())
    manifests = sorted(filter(is_manifest, store.folder.walk("results")))
    # A run that repairs a result leaves its old generation to `gc`; nothing reads that again.
    newest = {name.rpartition("/")[0]: name for name in manifests}
    try:
        needed = alive(store).needs(store)
    except SafelightError:  # a damaged pointer, which is named below
        needed = set(manifests)
    for key_folder, name in newest.items():
        result = store.manifest(name)
        damage = store.damage(result) if result else [Damage(name)]
        told = {problem.path for problem in problems}
        # A dead result may have lost what it shared, as `gc` would take it whole.
        problems += [d for d in damage if d.path not in told and (name in needed or not d.is_missing)]
        if damage and repair:
            for file in sorted(store.folder.walk(key_folder), key=lambda file: not is_manifest(file)):
                store.remove(file)
    problems += _lost_versions(store, repair)
    store.digests.save()
    return Verification(len(newest), items, problems)
