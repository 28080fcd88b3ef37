"""Publishing a version: copying an export from the store to `export.to`, and making it the current one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..configs.errors import UserError
from ..configs.recipe import Recipe
from ..store.folder import Folder
from ..store.keys import key_of
from ..store.leases import Lease
from ..store.promotions import Promotions
from ..store.results import Result, Store


def lease_name(recipe: Recipe) -> str:
    return f"export-{key_of(recipe.name)}"  # two versions must not be copied out at once


def wrong_files(store: Store, export: Result, out: Folder) -> dict[str, str]:
    """For each of the export's files that `out` does not hold intact, what is wrong with it."""
    found = {name: store.digests.of_file(out, name) for name in export.files}
    return {
        name: "differs" if found[name] else "is missing"
        for name in found
        if found[name] != export.files[name]
    }


def _copy_out(store: Store, export: Result, out: Folder) -> None:
    for name in wrong_files(store, export, out):
        with store.local_file(export, name) as path:
            out.put(name, path)
        store.digests.note_written(out, name, export.files[name])


def publish_export(
    recipe: Recipe, store: Store, export: Result, record: dict[str, Any], note: Callable[[str], None]
) -> bool:
    """Publish under the caller's lease, with `record` in its history. Returns whether the version is new."""
    out, place = Folder(recipe.export.to), key_of(recipe.export.to)
    promotions = Promotions(store, recipe.name)
    if not any(version["place"] == place for version in promotions.versions):
        for name in wrong_files(store, export, out):  # what this recipe did not publish has no copy
            if found := store.digests.of_file(out, name):
                out.rename(name, aside := f"{name}.replaced-{found[:8]}")
                note(f"{out.location(name)} was there already, and is kept as {aside}.")
    _copy_out(store, export, out)
    before = len(promotions.versions)
    promotions.promote(export.key, folder=export.folder, place=place, **record)
    return len(promotions.versions) > before


def publish_version(recipe: Recipe, number: int) -> None:
    """Make an earlier or later version the published one."""
    store = Store(recipe.store)
    with Lease(store.folder, lease_name(recipe)).held(lambda: None):
        promotions = Promotions(store, recipe.name)
        if not 1 <= number <= len(promotions.versions):
            raise UserError(
                f"There is no version {number} of {recipe.name}. `safelight promote RECIPE` lists them."
            )
        result = store.latest("export", promotions.versions[number - 1]["export"])
        if result is None or store.damage(result):
            raise UserError(
                f"Version {number} is no longer intact in the store. Choose another, or run its recipe again."
            )
        promotions.go_to(number)
        _copy_out(store, result, Folder(recipe.export.to))
