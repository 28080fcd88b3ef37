"""Lineage: the images, captions, settings and parents that made each version. It outlives `gc`."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from ..configs.data import ALPHA
from ..data.curation.masks import GENERATED
from ..data.dataset import is_held_out
from ..store.forgotten import forgotten_images
from ..store.keys import digest
from ..store.promotions import Promotions, Version, histories
from ..store.results import Result, Store
from ..store.run_records import Stages, records
from ..store.tables import table_bytes, table_from
from .run_images import ITEM_STAGES, has_reference, is_among, stored_table

_IMAGES = pa.schema(
    {
        "path": pa.string(),
        "digest": pa.string(),
        "caption": pa.string(),
        "is_class": pa.bool_(),
        "control": pa.string(),
        "mask": pa.string(),
        "held_out": pa.bool_(),
        "inherited": pa.bool_(),
        "references": pa.string(),
    }
)
PICTURES = ("digest", "control", "mask")
"""The columns that hold an image's digest. `references` has several, with spaces between."""
INHERITED = "inherited.arrow"
"""In a training that went on from another run's checkpoint: what only that run has seen."""
_REVISION = 2  # release 0.2's tables have no controls, masks or held-out images


class Lineage(NamedTuple):
    items: pa.Table
    """Each item that the version was trained or measured on, then those that only its ancestors learnt."""
    settings: dict[str, Any] | None
    """The inputs of its training's key."""
    parent: dict[str, Any] | None
    """The `history` and `version` that it continued from; the first, if there are several."""
    total_steps: int
    complete: bool
    """False if an earlier release made it or an ancestor, and `gc` has taken the record of that run."""

    @property
    def images(self) -> pa.Table:
        """The items that its weights have seen."""
        return learnt(self.items)

    def seen(self, digests: Collection[str]) -> pa.Table:
        return having(self.images, digests)


class Published(NamedTuple):
    history: str
    version: Version
    """Or a side copy, whose number is None."""


def learnt(items: pa.Table) -> pa.Table:
    return items.filter(pc.invert(items["held_out"]))


def having(items: pa.Table, digests: Collection[str]) -> pa.Table:
    matches = [is_among(items[name], digests) for name in PICTURES]
    return items.filter(functools.reduce(pc.or_, matches, has_reference(items, digests)))


def with_references(items: pa.Table) -> pa.Table:
    """An earlier release's table has no such column."""
    if "references" in items.column_names:
        return items
    return items.append_column("references", pa.repeat("", len(items)))


def _with(items: pa.Table, name: str, column: Any) -> pa.Table:
    return items.set_column(items.column_names.index(name), name, column)


def used_items(items: pa.Table, views: pa.Table, share: float) -> pa.Table:
    """The items of a scan that have a bucket."""
    columns = [items[name] for name in ("path", "image", "caption", "is_class", "control")]
    is_no_file = pc.or_(pc.equal(items["mask"], ALPHA), pc.starts_with(items["mask_blob"], GENERATED))
    columns += [pc.if_else(is_no_file, "", items["mask"]), is_held_out(items, share)]
    table = pa.table(
        [*columns, pa.repeat(False, len(items)), with_references(items)["references"]], schema=_IMAGES
    )
    return table.filter(pc.is_in(items["image"], views["image"].combine_chunks()))


def recorded_items(store: Store, stages: Stages) -> pa.Table | None:
    """`used_items` of a run's record, if the store still has its tables."""
    kinds = ["select"] if "select" in stages else [kind for kind in ITEM_STAGES if kind in stages]
    if not stages.keys() >= {"bucket", "train"}:
        return None
    items = next(filter(None, (stored_table(store, kind, stages[kind].key) for kind in kinds)), None)
    views = stored_table(store, "bucket", stages["bucket"].key, "views.arrow")
    return used_items(items, views, stages["train"].inputs["validation share"]) if items and views else None


def only_in(earlier: pa.Table, own: pa.Table) -> pa.Table:
    """What weights have learnt from `earlier`, and not from `own` too."""

    def pictures(items: pa.Table) -> pa.ChunkedArray:
        return pc.binary_join_element_wise(*(items[name] for name in (*PICTURES, "references")), " ")

    earlier = learnt(earlier)
    others = earlier.filter(pc.invert(pc.is_in(pictures(earlier), pictures(learnt(own)).combine_chunks())))
    return _with(others, "inherited", pa.repeat(True, len(others)))


def starting_files(method: Mapping[str, Any]) -> list[str]:
    """The digests of the files that a method, as `method_inputs` gives it, starts from."""
    return list(
        filter(None, [method.get("init"), *(token.get("file") for token in method.get("tokens", ()))])
    )


class Lineages:
    """Reads the lineage of a store's versions. What earlier releases left out is found from their runs."""

    def __init__(self, store: Store, own_history: str = "") -> None:
        self._store, self._own_history = store, own_history

    @functools.cached_property
    def published(self) -> list[Published]:
        found = sorted(histories(self._store), key=lambda history: history.name != self._own_history)
        return [Published(history.name, version) for history in found for version in history.published]

    def _files_of(self, version: Version) -> set[str]:
        """Its exported files in every writing of them, and its checkpoint's."""
        export = None if "files" in version else self._store.latest("export", version["export"])
        files = export.files if export else version.get("files", {})
        return {version["weights"], *files.values(), *version.get("other files", ())}

    def has_whole_models(self) -> bool:
        """Whether a version's files could be another recipe's base model."""
        methods = ((each.version.get("settings") or {}).get("method", {}) for each in self.published)
        return any(method.get("kind") == "full" for method in methods)

    def parents(self, inputs: Mapping[str, Any], files: Iterable[str] = ()) -> list[Published]:
        """For each of a training's starting weights and files, the first version that has it."""
        starts = [inputs.get("starting weights"), *starting_files(inputs.get("method", {})), *files]
        found: list[Published] = []
        for start in filter(None, starts):
            parent = next((each for each in self.published if start in self._files_of(each.version)), None)
            found += [parent] if parent and parent not in found else []
        return found

    def new(
        self,
        items: pa.Table | None,
        train: Result | None,
        step: int,
        start: Mapping | None,
        inherited: pa.Table | None = None,
    ) -> Lineage:
        """The lineage of a checkpoint of that training. None stands for what is no longer known.

        `inherited` is for a training that has yet to finish, and so to store that table.
        """
        own, settings = _IMAGES.empty_table() if items is None else items, train.inputs if train else None
        if train and INHERITED in train.files:
            inherited = with_references(self._store.table(train, INHERITED))
        if inherited:
            own = pa.concat_tables([own, inherited])
        starts = {"starting weights": start and start["weights"], **(settings or {})}
        parents = self.parents(starts, train.info.get("starting files", ()) if train else ())
        if not parents:
            return Lineage(own, settings, None, step, items is not None and not start)
        ancestors = [self.of(parent.version) for parent in parents]
        for ancestor in ancestors:
            own = pa.concat_tables([own, only_in(ancestor.items, own)])
        link = {"history": parents[0].history, "version": parents[0].version["version"]}
        is_complete = items is not None and all(ancestor.complete for ancestor in ancestors)
        return Lineage(own, settings, link, step + ancestors[0].total_steps, is_complete)

    def of(self, version: Version) -> Lineage:
        if "lineage" not in version:
            stages = self._runs.get(version["export"], {})
            train = self._store.latest("train", stages["train"].key) if "train" in stages else None
            items = recorded_items(self._store, stages) if train else None
            return self.new(items, train, version["step"], version["start"])
        try:
            data = self._store.folder.read(version["lineage"])
        except FileNotFoundError:
            data = b""
        is_intact = f"lineage/{digest(data)}.arrow" == version["lineage"]
        items = with_references(table_from(data)) if is_intact else _IMAGES.empty_table()
        is_complete = version["complete"] and is_intact
        if "control" not in items.column_names:
            items, is_known = self._with_roles(items, version)
            is_complete = is_complete and is_known
        return Lineage(items, version["settings"], version["parent"], version["total_steps"], is_complete)

    def _with_roles(self, old: pa.Table, version: Version) -> tuple[pa.Table, bool]:
        """Release 0.2's table in today's form, and whether the controls that it may have had are known."""
        for name, value in (("control", ""), ("mask", ""), ("held_out", False)):
            old = old.append_column(name, pa.repeat(value, len(old)))
        old = old.select(_IMAGES.names).cast(_IMAGES)
        own = recorded_items(self._store, self._runs.get(version["export"], {}))
        if own is None:
            return old, (version["settings"] or {}).get("method", {}).get("kind") != "lllite"
        link = version["parent"] or {}
        wanted = link.get("history"), link.get("version")
        parent = next((v for name, v in self.published if (name, v["version"]) == wanted), None)
        ancestor = self.of(parent) if parent else None
        earlier = ancestor.items if ancestor else old.filter(old["inherited"])
        return pa.concat_tables([own, only_in(earlier, own)]), not ancestor or ancestor.complete

    @functools.cached_property
    def _runs(self) -> dict[str, Stages]:
        stages = (record.stages for _, record in records(self._store))
        return {found["export"].key: found for found in stages if "export" in found}

    def known_files(self, history: str) -> Iterator[tuple[str, str, str]]:
        """As `scanned_files` gives them."""
        for items in (self.of(version).items for name, version in self.published if name == history):
            for path, image in zip(items["path"].to_pylist(), items["digest"].to_pylist(), strict=True):
                yield "data", path, image


def saved(store: Store, lineage: Lineage) -> dict[str, Any]:
    """Write the lineage's table, and return the fields that its version holds."""
    forgotten, items = forgotten_images(store), lineage.items
    items = _with(items, "caption", pc.if_else(is_among(items["digest"], forgotten), "", items["caption"]))
    data = table_bytes(items.combine_chunks(), compressed=True)
    store.folder.write(name := f"lineage/{digest(data)}.arrow", data)
    # What is not known in full may hold the image.
    has_seen = bool(forgotten) and (len(lineage.seen(forgotten)) > 0 or not lineage.complete)
    fields = {name: value for name, value in lineage._asdict().items() if name != "items"}
    table = {"images": len(lineage.images), "lineage": name, "lineage revision": _REVISION}
    return {**fields, **table, "saw_forgotten": has_seen}


def save_lineages(store: Store, *, again: bool = False) -> None:
    """Complete those of earlier releases' versions; `again` also renews the others' `saw_forgotten`."""

    def is_due(version: Version) -> bool:
        return again or version.get("lineage revision") != _REVISION

    for known in histories(store):
        if any(map(is_due, known.published)):
            with known.lease.held(lambda: None):
                history, lineages = Promotions(store, known.name), Lineages(store, known.name)
                for version in filter(is_due, history.published):
                    version.update(saved(store, lineages.of(version)))
                history.save()
