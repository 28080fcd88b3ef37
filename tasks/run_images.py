"""The images that recorded runs have had, in every role, and finding one by what the user calls it."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..configs.errors import Stale, UserError
from ..configs.locations import absolute
from ..configs.recipe import Recipe
from ..configs.text import composed
from ..data.readers.source import Blob, is_image
from ..data.scan import items_of
from ..store.folder import Folder
from ..store.results import Store
from ..store.run_records import records

ITEM_STAGES = ("select", "mask", "curate", "caption", "scan")
"""The stages whose results hold items. Of those that a run has had, the first gave what it trained on."""
ROLES = ("image", "control", "mask")
"""The columns of a scan that hold images' digests."""


def stored_table(store: Store, kind: str, key: str, name: str = "items.arrow") -> pa.Table | None:
    with contextlib.suppress(Stale):
        if result := store.latest(kind, key):
            return store.table(result, name)
    return None


def is_among(column: pa.ChunkedArray, digests: Collection[str]) -> pa.ChunkedArray:
    return pc.is_in(column, pa.array(list(digests), pa.string()))


def has_reference(items: pa.Table, digests: Collection[str]) -> np.ndarray:
    found = np.zeros(len(items), bool)
    if "references" in items.column_names:
        lists = pc.split_pattern(items["references"].combine_chunks(), " ")
        found[pc.list_parent_indices(lists).filter(is_among(lists.flatten(), digests)).to_numpy()] = True
    return found


def has_any(items: pa.Table, digests: Collection[str]) -> bool:
    has_one = any(pc.any(is_among(items[role], digests)).as_py() for role in ROLES)
    return has_one or bool(has_reference(items, digests).any())


def scanned_files(store: Store, history: str) -> Iterator[tuple[str, str, str]]:
    """The root, path and digest of each image in the history's recorded scans."""
    runs = (record.stages for _, record in records(store) if record.name == history)
    for key in {stages["scan"].key for stages in runs if "scan" in stages}:
        if items := stored_table(store, "scan", key):
            for path, digest in zip(items["path"].to_pylist(), items["image"].to_pylist(), strict=True):
                yield "data", path, digest
            for role in ROLES[1:]:
                for text, digest in zip(
                    items[f"{role}_blob"].to_pylist(), items[role].to_pylist(), strict=True
                ):
                    if text and not (blob := Blob.decode(text)).column:
                        yield blob.root, blob.file, digest
            if "references" in items.column_names and pc.max(items["references"]).as_py():
                for reference in (each for item in items_of(items) for each in item.reference_items()):
                    if not (blob := Blob.decode(reference.image_blob)).column:
                        yield blob.root, blob.file, reference.image


def image_digests(
    recipe: Recipe, store: Store, given: str, known: Iterator[tuple[str, str, str]]
) -> set[str]:
    """The image that a file holds. One that is gone or in an archive goes by its digest or `known` path."""
    location = absolute(given)
    folder, name = Folder.of_file(location)
    if digest := store.digests.of_file(folder, name):
        if not is_image(name) and all(digest != other for *_, other in known):
            raise UserError(f"{given} is not an image. Give the image itself, or its path in the dataset.")
        return {digest}
    if re.fullmatch("[0-9a-f]{32}", given):
        return {given}

    def tidied(path: str) -> str:
        return composed(path).replace("\\", "/")

    places: set[tuple[str, str]] = set()
    for dataset in recipe.datasets:
        roots: dict[str, Any] = {
            "data": dataset.path,
            **dataset.model_dump(include={"images", "control", "mask"}),
            **{f"references.{number}": url for number, url in enumerate(dataset.references)},
        }
        for root, url in roots.items():
            if url and tidied(location).startswith(f"{tidied(url)}/"):
                path = tidied(location)[len(tidied(url)) + 1 :]
                places.update([(root, path), ("data", path)] if root == "images" else [(root, path)])
    places = places or {("data", tidied(given))}
    if found := {digest for root, path, digest in known if (root, composed(path)) in places}:
        return found
    raise UserError(
        f"There is no file {given}, and no image of this recipe had that path. "
        "Give the image, or its path or digest as `safelight lineage --json` shows them."
    )
