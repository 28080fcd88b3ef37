"""The one rule for what is alive in a store. `gc`, `verify` and checkpoint pruning all go by it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from .promotions import Promotions, pointer_file, pointer_files
from .results import Store, is_manifest
from .run_records import log_of, records
from .sample_files import samples_folder

KEEP = 3


@dataclass
class Alive:
    results: set[tuple[str, str]] = field(default_factory=set)
    """The kind and key of results whose newest generation is alive."""
    files: set[str] = field(default_factory=set)
    """Records, memos, lineage tables, and the manifests of particular generations."""
    folders: set[str] = field(default_factory=set)
    """Folders that hold the unfinished work of a run, its events, or copies of its samples."""

    def needs(self, store: Store) -> set[str]:
        """Every file that is alive, but for those in `folders`."""
        latest = (store.latest(kind, key, remnants=True) for kind, key in self.results)
        named = map(store.manifest, filter(is_manifest, self.files))
        return self.files.union(*([result.manifest, *result.needs] for result in (*latest, *named) if result))


def alive(store: Store, keep: float = KEEP, dropped: Collection[str] = ()) -> Alive:
    """What is needed by a live run, by each recipe's last `keep` results of a stage, or by its published
    version and the `keep` before that. The recipes in `dropped` need nothing.
    """
    found = Alive()
    seen: dict[tuple[str, str, bool], list[str]] = defaultdict(list)
    histories: set[str] = set()
    for name, record in records(store):
        if record.name in dropped:
            continue
        live = record.is_live
        kept = live or record.status == "queued"
        if keep and not record.stages and record.name not in histories:  # it says why the last run failed
            kept = True
        histories.add(record.name)
        # Runs that found everything cached, ended early or failed do not push out a finished one.
        for stage, entry in record.stages.items():
            keys = seen[record.name, stage, entry.done]
            finished_since = not entry.done and entry.key in seen[record.name, stage, True]
            if entry.key not in keys and len(keys) < keep and not finished_since:
                keys.append(entry.key)
                kept = True
        if kept:
            found.files.update([name, *(record.memos or ())])
            found.folders.update([samples_folder(record.name), log_of(name)])
            if record.memos is None:  # release 0.1 did not name them
                found.folders.add("memo")
            for stage, entry in record.stages.items():
                if live or not entry.done:
                    found.folders.update(entry.claims)
                found.results.add((stage, entry.key))
    for file in set(pointer_files(store)) - set(map(pointer_file, dropped)):
        history = Promotions(store, "", file)
        found.files.update(version["lineage"] for version in history.published if version.get("lineage"))
        if current := history.current:
            # An unchanged recipe trains from there again, should its result be lost.
            found.files.update([current["start"]["manifest"]] if current["start"] else [])
            for version in history.versions:
                if version["version"] >= current["version"] - keep:
                    found.results.add(("export", version["export"]))
                    found.files.update([f"{version['folder']}.json", version["checkpoint"]])
    return found


def pinned_checkpoints(store: Store) -> list[str]:
    """The manifests of the checkpoints that `gc` could keep, and that training must therefore not prune."""
    found = alive(store, keep=float("inf"))
    trainings = filter(None, (store.latest(kind, key) for kind, key in found.results if kind == "train"))
    names = found.files.union(*(result.uses for result in trainings))
    return sorted(name for name in names if is_manifest(name) and name.startswith("results/checkpoint-"))
