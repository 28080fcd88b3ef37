"""Forgetting images: their data leaves the store and the local cache, and no later run inherits it."""

from __future__ import annotations

import contextlib
import re
import shutil
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import pyarrow as pa

from ..configs.errors import SafelightError, Stale, UserError
from ..configs.locations import absolute
from ..configs.recipe import Recipe
from ..configs.text import composed
from ..data.cache_entries import entry_keys
from ..data.dataset import examples_of
from ..data.scan_cache import forget_signatures
from ..store import gc
from ..store.compaction import Compactor, caches
from ..store.folder import Folder
from ..store.forgotten import add_forgotten, forgotten_images
from ..store.journal import is_live, records
from ..store.local_cache import cache_home
from ..store.promotions import Promotions, histories, history_name
from ..store.results import Store
from .lineage import Lineages, save_lineages

_FROM_IMAGES = ("latents", "samples", "features", "captions")  # pixels, or what is computed of them


def _table(store: Store, stages: dict[str, Any], kinds: Sequence[str], name: str) -> pa.Table | None:
    """A table of the first of these stages that a run's record has."""
    kind = next((kind for kind in kinds if kind in stages), None)
    with contextlib.suppress(Stale):
        if result := kind and store.latest(kind, stages[kind]["key"]):
            return store.table(result, name)
    return None


def image_digests(recipe: Recipe, store: Store, given: str) -> set[str]:
    """The image that a file holds. For one that is gone, or inside an archive, its path or digest will do."""
    location = absolute(given)
    folder, name = Folder.of_file(location)
    if digest := store.digests.of_file(folder, name):
        return {digest}
    if re.fullmatch("[0-9a-f]{32}", given):
        return {given}
    inside = (location[len(d.path) + 1 :] for d in recipe.datasets if location.startswith(d.path))
    paths = {composed(path).replace("\\", "/") for path in (given, *inside)}
    found = {digest for path, digest in _known_images(store, recipe) if composed(path) in paths}
    if not found:
        raise UserError(
            f"There is no file {given}, and no image of this recipe had that path. "
            "Give the image, or its path or digest as `safelight lineage --json` shows them."
        )
    return found


def _known_images(store: Store, recipe: Recipe) -> Iterator[tuple[str, str]]:
    name = history_name(store, recipe)
    lineages = Lineages(store, name)
    for version in Promotions(store, name).versions:
        images = lineages.of(name, version["version"]).images
        yield from zip(images["path"].to_pylist(), images["digest"].to_pylist(), strict=True)
    scans = {
        r["stages"]["scan"]["key"]: r
        for _, r in records(store)
        if r["name"] == name and "scan" in r["stages"]
    }
    for record in scans.values():
        if items := _table(store, record["stages"], ["scan"], "items.arrow"):
            yield from zip(items["path"].to_pylist(), items["image"].to_pylist(), strict=True)


def _keys_of_other_images(store: Store, namespace: str, forgotten: Collection[str]) -> set[str]:
    """The latent entries that recorded runs show to be of other images. Release 0.1's packs do not say."""
    keys: set[str] = set()
    runs = {
        str([s.get(n, {}).get("key") for n in ("scan", "bucket")]): s
        for s in (r["stages"] for _, r in records(store))
    }
    for stages in runs.values():
        items, views = (
            _table(store, stages, ["select", "scan"], "items.arrow"),
            _table(store, stages, ["bucket"], "views.arrow"),
        )
        for example in examples_of(items, views) if items and views else ():
            if example.item.image not in forgotten:
                keys.update(
                    key for flip in (False, True) for key in entry_keys(namespace, example, flip).values()
                )
    return keys


def _drop_entries(store: Store, forgotten: Collection[str]) -> int:
    dropped = 0
    for cache in caches(store):
        _, kind, namespace = cache.prefix.split("/")
        if kind in _FROM_IMAGES:
            compactor = Compactor(cache)
            has_unnamed = kind == "latents" and compactor.index.table["source"].null_count
            others = _keys_of_other_images(store, namespace, forgotten) if has_unnamed else set()
            dropped += compactor.drop(
                lambda row, others=others: (
                    row["key"] not in others if row["source"] is None else row["source"] in forgotten
                )  # type: ignore[misc]
            )
    return dropped


def _files_to_delete(store: Store, forgotten: Collection[str]) -> list[str]:
    """Reports, previews, captions and evaluations that may show the images, and unfinished writes."""
    clean: dict[str, bool] = {}
    evaluations: dict[str, bool] = {}
    captions: dict[str, bool] = {}
    shown, selections = [], set()
    for name, record in records(store):
        stages = record["stages"]
        if (scan := str([stages.get(kind, {}).get("key") for kind in ("select", "scan")])) not in clean:
            items = _table(store, stages, ["select", "scan"], "items.arrow")
            clean[scan] = items is not None and set(forgotten).isdisjoint(items["image"].to_pylist())
        shown += [] if clean[scan] else [name.removesuffix("json")]
        if entry := stages.get("caption"):
            items = None if entry["key"] in captions else _table(store, stages, ["caption"], "items.arrow")
            captions.setdefault(
                entry["key"], items is not None and set(forgotten).isdisjoint(items["image"].to_pylist())
            )
        if "select" in stages and not clean[scan]:  # it may have been made of generated captions
            selections.add(stages["select"]["key"])
        if entry := stages.get("evaluate"):
            evaluations[entry["key"]] = evaluations.get(entry["key"], True) and clean[scan]
    walk, packs = store.folder.walk, store.folder.walk("packs")
    indexed = {name.partition(".")[0] for name in packs if name.endswith(".arrow")}
    return [
        *(walk("samples") if shown else ()),
        *(name for name in walk("results/caption") if not captions.get(name.split("/")[2])),
        *(name for name in walk("results/select") if name.split("/")[2] in selections),
        *(name for name in walk("runs") if name.startswith(tuple(shown)) and not name.endswith(".json")),
        *(name for name in walk("results/evaluate") if not evaluations.get(name.split("/")[2])),
        *(name for name in packs if name.partition(".")[0] not in indexed),
        *(name for name in walk("scratch") if store.contains(name)),
    ]


def forget(store: Store, digests: Collection[str]) -> int:
    """Returns the number of cache entries removed. Run again, it completes what an interruption left."""
    if any(is_live(record) for _, record in records(store)):
        raise SafelightError(
            "A run is using this store, and could write the image's data again. Wait for it to end; "
            "one that was killed counts as ended after ten minutes."
        )
    add_forgotten(store, digests)
    save_lineages(store, again=True)
    forgotten = forgotten_images(store)
    gc.delete(store, _files_to_delete(store, forgotten))
    forget_signatures(store.folder, forgotten)
    current = {version["lineage"] for history in histories(store) for version in history.versions}
    gc.delete(store, set(store.folder.walk("lineage")) - current)
    dropped = _drop_entries(store, forgotten)
    store.digests.save()
    for copies in (
        "entries",
        "items",
    ):  # all of them: those that `gc` took from the store cannot be told apart
        shutil.rmtree(cache_home() / copies, ignore_errors=True)
    return dropped
