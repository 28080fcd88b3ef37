"""Lineage: the images, captions, settings and parent that made each version. It outlives `gc`."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from ..configs.errors import Stale
from ..data.dataset import is_held_out
from ..store.forgotten import forgotten_images
from ..store.journal import records
from ..store.keys import digest
from ..store.promotions import Promotions, Version, histories
from ..store.results import Result, Store
from ..store.tables import table_bytes, table_from

_IMAGES = pa.schema(
    {
        "path": pa.string(),
        "digest": pa.string(),
        "caption": pa.string(),
        "is_class": pa.bool_(),
        "inherited": pa.bool_(),
    }
)


class Lineage(NamedTuple):
    images: pa.Table
    """Each item that the version was trained on, then those that only its ancestors were."""
    settings: dict[str, Any] | None
    """The inputs of its training's key."""
    parent: dict[str, Any] | None
    """The `history` and `version` that it continued from."""
    total_steps: int
    complete: bool
    """False if release 0.1 made it or an ancestor, and `gc` has taken the record of that run."""

    def seen(self, digests: Collection[str]) -> pa.Table:
        return self.images.filter(pc.is_in(self.images["digest"], pa.array(list(digests), pa.string())))


def trained_images(items: pa.Table, views: pa.Table, share: float) -> pa.Table:
    """The items that training is shown: they have a bucket, and are not held out."""
    is_trained = (
        ~is_held_out(items, share) & pc.is_in(items["image"], views["image"].combine_chunks()).to_numpy()
    )
    used = items.filter(is_trained)
    columns = [used[name] for name in ("path", "image", "caption", "is_class")]
    return pa.table([*columns, pa.repeat(False, len(used))], schema=_IMAGES)


def starting_files(method: Mapping[str, Any]) -> list[str]:
    """The digests of the files that a method, as `method_inputs` gives it, starts from."""
    return list(
        filter(None, [method.get("init"), *(token.get("file") for token in method.get("tokens", ()))])
    )


class Lineages:
    """Reads the lineage of a store's versions. That of release 0.1's is found from their runs' records."""

    def __init__(self, store: Store, own_history: str = "") -> None:
        self._store, self._own_history = store, own_history
        self.of = functools.lru_cache(4)(self._read)

    @functools.cached_property
    def _histories(self) -> dict[str, Promotions]:
        found = sorted(histories(self._store), key=lambda history: history.name != self._own_history)
        return {history.name: history for history in found}

    def versions(self) -> Iterator[tuple[str, Version]]:
        return ((name, version) for name, history in self._histories.items() for version in history.versions)

    def find_parent(
        self, start: Mapping[str, Any] | None, files: Collection[str]
    ) -> tuple[str, Version] | None:
        """The first version with those starting weights, or else with one of those exported files."""

        def has_file(version: Version) -> bool:
            export = None if "files" in version else self._store.latest("export", version["export"])
            return not set(files).isdisjoint((export.files if export else version.get("files", {})).values())

        if start:
            return next((found for found in self.versions() if found[1]["weights"] == start["weights"]), None)
        return next((found for found in self.versions() if files and has_file(found[1])), None)

    def new(self, images: pa.Table | None, train: Result | None, step: int, start: Mapping | None) -> Lineage:
        """The lineage of a checkpoint of that training. None stands for what is no longer known."""
        own = _IMAGES.empty_table() if images is None else images
        settings = train.inputs if train else None
        found = self.find_parent(start, starting_files(settings["method"]) if settings else ())
        if not found:
            return Lineage(own, settings, None, step, images is not None and not start)
        parent = self.of(found[0], found[1]["version"])
        others = parent.images.filter(
            pc.invert(pc.is_in(parent.images["digest"], own["digest"].combine_chunks()))
        )
        inherited = others.set_column(4, "inherited", pa.repeat(True, len(others)))
        link = {"history": found[0], "version": found[1]["version"]}
        is_complete = images is not None and parent.complete
        return Lineage(
            pa.concat_tables([own, inherited]), settings, link, step + parent.total_steps, is_complete
        )

    def _read(self, history: str, number: int) -> Lineage:
        version = self._histories[history].versions[number - 1]
        if "lineage" not in version:
            return self.new(*self._from_records(version), version["step"], version["start"])
        try:
            data = self._store.folder.read(version["lineage"])
        except FileNotFoundError:
            data = b""
        is_intact = f"lineage/{digest(data)}.arrow" == version["lineage"]
        images = table_from(data) if is_intact else _IMAGES.empty_table()
        fields = version["settings"], version["parent"], version["total_steps"]
        return Lineage(images, *fields, version["complete"] and is_intact)

    @functools.cached_property
    def _runs(self) -> dict[str, dict[str, Any]]:
        stages = (record["stages"] for _, record in records(self._store))
        return {found["export"]["key"]: found for found in stages if "export" in found}

    def _from_records(self, version: Version) -> tuple[pa.Table | None, Result | None]:
        stages, store = self._runs.get(version["export"], {}), self._store
        scan, bucket, train = (
            store.latest(name, stages[name]["key"]) if name in stages else None
            for name in ("scan", "bucket", "train")
        )
        if not (scan and bucket and train):
            return None, train
        try:
            tables = store.table(scan, "items.arrow"), store.table(bucket, "views.arrow")
        except Stale:
            return None, train
        return trained_images(*tables, train.inputs["validation share"]), train


def saved(store: Store, lineage: Lineage) -> dict[str, Any]:
    """Write the lineage's table, and return the fields that its version holds."""
    forgotten, images = forgotten_images(store), lineage.images
    captions = pc.if_else(
        pc.is_in(images["digest"], pa.array(list(forgotten), pa.string())), "", images["caption"]
    )
    images = images.set_column(images.column_names.index("caption"), "caption", captions)
    data = table_bytes(images.combine_chunks(), compressed=True)
    store.folder.write(name := f"lineage/{digest(data)}.arrow", data)
    # What is not known in full may hold the image.
    has_seen = bool(forgotten) and (len(lineage.seen(forgotten)) > 0 or not lineage.complete)
    return {**lineage._asdict(), "images": len(lineage.images), "lineage": name, "saw_forgotten": has_seen}


def save_lineages(store: Store, *, again: bool = False) -> None:
    """Give release 0.1's versions their lineage; `again` also renews the others' `saw_forgotten`."""
    for known in histories(store):
        if again or any("lineage" not in version for version in known.versions):
            with known.lease.held(lambda: None):
                history, lineages = Promotions(store, known.name), Lineages(store, known.name)
                for version in history.versions:
                    if again or "lineage" not in version:
                        version.update(saved(store, lineages.of(history.name, version["version"])))
                history.save()
