"""Forgetting images: what was made from them leaves the store and the local cache. `store.kinds` says how."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any

from ..configs.errors import SafelightError
from ..data.cache_entries import entry_keys
from ..data.dataset import examples_of
from ..data.scan_cache import forget_signatures
from ..store import gc
from ..store.compaction import Compactor, caches
from ..store.forgotten import add_forgotten, forgotten_images
from ..store.kinds import ALL_OF, KINDS, Holds
from ..store.local_cache import cache_home, keep_only
from ..store.packs import ItemCache
from ..store.promotions import histories
from ..store.results import Store
from ..store.run_records import RunRecord, log_of, records
from ..store.sample_files import evaluation_shown
from ..store.upkeep import without_runs
from .lineage import Lineages, save_lineages
from .run_images import has_any, stored_table

Row = dict[str, Any]
_VIEWED, _VIEWING = {"scan", "bucket"}, ("scan", "mask", "bucket")


class _Traces:
    """Finds what a store holds of some images."""

    def __init__(self, store: Store, images: set[str]) -> None:
        self._store, self._images, self._lineages = store, images, Lineages(store)
        self._records = dict(records(store))
        self._lacks_them = functools.cache(self._items_lack_them)
        self._clean = {name for name, record in self._records.items() if self._is_clean(record)}
        """The runs that are known to be without the images."""
        keys = {record.stages["mask"].key for record in self._records.values() if "mask" in record.stages}
        self._masked = {key: stored_table(store, "mask", key) for key in keys}
        """The items with generated masks, read before `empty_results` takes them."""

    def _items_lack_them(self, kind: str, key: str) -> bool:
        names = ["items.arrow", "dropped.arrow"] if kind == "curate" else ["items.arrow"]
        tables = (stored_table(self._store, kind, key, name) for name in names)
        return all(items is not None and not has_any(items, self._images) for items in tables)

    def _is_clean(self, record: RunRecord) -> bool:
        stages = record.stages
        items = next((kind for kind in ("select", "scan") if kind in stages), None)
        if not (items and self._lacks_them(items, stages[items].key)):
            return False
        inputs = stages["train"].inputs if "train" in stages else None
        if record.read is None and inputs and inputs["method"].get("kind") == "lllite":
            return False  # release 0.2 did not record the controls of its samples
        read = record.read or []
        parents = self._lineages.parents(inputs, read) if inputs else []
        return self._images.isdisjoint(read) and not any(p.version.get("saw_forgotten") for p in parents)

    def _clean_keys(self, stage: str) -> set[str]:
        """The results that only runs without the images have had."""
        keys: dict[bool, set[str]] = {False: set(), True: set()}
        for name, record in self._records.items():
            if entry := record.stages.get(stage):
                keys[name in self._clean].add(entry.key)
        return keys[True] - keys[False]

    def _keys_of_other_views(self, namespace: str) -> set[str]:
        """An entry of a control or mask names only the image beside it, and release 0.1's name nothing."""
        runs = (record.stages for record in self._records.values())
        keys: set[str] = set()
        viewed = (stages for stages in runs if stages.keys() >= _VIEWED)
        for scan, mask, bucket in {tuple(s[n].key if n in s else "" for n in _VIEWING) for s in viewed}:
            items = self._masked.get(mask) or stored_table(self._store, "scan", scan)
            views = stored_table(self._store, "bucket", bucket, "views.arrow")
            if not (items and views):
                continue
            for example in examples_of(items, views):
                if example.item.image in self._images:
                    continue
                for flip in (False, True):
                    by_role = entry_keys(namespace, example, flip).items()
                    keys.update(k for role, k in by_role if getattr(example.item, role) not in self._images)
        return keys

    def entry_test(self, cache: ItemCache, compactor: Compactor) -> Callable[[Row], bool]:
        """Says by a row of the cache's index whether that entry has to go."""
        holds = cache.kind.holds

        @functools.cache
        def vouched() -> set[str]:
            if holds is Holds.VIEWS:
                return self._keys_of_other_views(cache.namespace)
            clean = {(stage, key) for stage in cache.kind.used_by for key in self._clean_keys(stage)}
            return set().union(*(keys for r, keys in compactor.users if (r.kind, r.key) in clean))

        def is_dropped(row: Row) -> bool:
            is_companion = holds is Holds.VIEWS and row["layout"].startswith(('[["control"', '[["mask"'))
            if row["source"] and not is_companion:
                return not any(self._images.isdisjoint(each.split(ALL_OF)) for each in row["source"].split())
            return holds is not Holds.SOURCES and row["key"] not in vouched()

        return is_dropped

    def _copies(self, folder: str) -> Iterator[str]:
        names = self._store.folder.walk(folder)
        if folder == "events":
            logs = set(map(log_of, self._clean))
            return (name for name in names if name.rpartition("/")[0] not in logs)
        if folder == "runs":
            clean = tuple(name.removesuffix("json") for name in self._clean)
            return (name for name in names if not (name.endswith(".json") or name.startswith(clean)))
        keys, places = self._clean_keys("evaluate"), {name.rpartition("/")[0] for name in names}
        spared = {place for place in places if evaluation_shown(self._store, place) in keys}
        return (name for name in names if name.rpartition("/")[0] not in spared)

    def empty_results(self) -> None:
        """Their remnants keep the other images' entries alive, until the recipe has run again."""
        for folder, kind in KINDS.items():
            if folder.startswith("results/") and kind.holds in (Holds.ITEMS, Holds.RUN):
                stage = folder.removeprefix("results/")
                clean = self._clean_keys(stage)
                for key in {name.split("/")[2] for name in self._store.folder.walk(folder)}:
                    if not (key in clean if kind.holds is Holds.RUN else self._lacks_them(stage, key)):
                        self._store.leave_remnant(stage, key)

    def files(self) -> Iterator[str]:
        """Those that go whole, but for results."""
        walk = self._store.folder.walk
        for folder, kind in KINDS.items():
            if kind.holds is Holds.ANYTHING:
                yield from walk(folder)
            elif kind.holds is Holds.RUN and not folder.startswith("results/"):
                yield from self._copies(folder)
            elif kind.holds is Holds.CAPTIONS:
                yield from walk(folder).keys() - {
                    v["lineage"] for h in histories(self._store) for v in h.published
                }
        packs = walk("packs")  # one without its index was being written, and could hold anything
        indexed = {name.partition(".")[0] for name in packs if name.endswith(".arrow")}
        yield from (name for name in packs if name.partition(".")[0] not in indexed)


def _forget(store: Store, digests: Collection[str]) -> int:
    add_forgotten(store, digests)
    save_lineages(store, again=True)
    traces, dropped, checksums = _Traces(store, forgotten := forgotten_images(store)), 0, set[str]()
    gc.delete(store, filter(store.contains, list(traces.files())))
    traces.empty_results()
    forget_signatures(store.folder, forgotten)
    for cache in caches(store):
        if cache.kind.holds is not Holds.NOTHING:
            compactor = Compactor(cache)
            dropped += compactor.drop(traces.entry_test(cache, compactor))
            checksums.update(() if store.folder.is_local else cache.index().table["checksum"].to_pylist())
    store.digests.save()
    keep_only(cache_home(), checksums)
    return dropped


def forget(store: Store, digests: Collection[str]) -> int:
    """Returns the number of cache entries removed. Run again, it completes what an interruption left."""
    with without_runs(store) as is_alone:
        if is_alone:
            return _forget(store, digests)
    raise SafelightError(
        "A run is using this store, and could write the image's data again. Stop it, or wait for its end. "
        "One that was killed on another machine counts as ended after ten minutes."
    )
