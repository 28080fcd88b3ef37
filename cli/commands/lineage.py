"""The `lineage` and `forget` commands."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from ...configs import Recipe, UserError
from ...configs.errors import some
from ...store.promotions import Promotions, Version, history_name
from ...store.results import Store
from ...tasks.forget import forget, image_digests
from ...tasks.lineage import Lineages
from ..output.terminal import out, say, table

_SHOWN_IMAGES = 50
_REMAINS = (
    "Still there: the image's file; the checkpoints and exported files of the versions that learnt from "
    "it; its path, digest and own caption in the store's records; its caption's embedding; samples in "
    "Prefect's artifacts; and other machines' local caches, until `forget` runs there too."
)


def _described(
    lineages: Lineages, history: str, version: Version, only: Collection[str] | None
) -> dict[str, Any]:
    lineage = lineages.of(history, version["version"])
    rows, parent = (lineage.images if only is None else lineage.seen(only)).to_pylist(), lineage.parent
    images: dict[bool, list[dict[str, Any]]] = {False: [], True: []}
    for row in rows:
        images[row.pop("inherited")].append(row)
    return {
        **{name: version[name] for name in ("version", "time", "step")},
        "history": history,
        "parent": parent and parent["version"],
        "parent_history": parent and parent["history"],
        "total_steps": lineage.total_steps,
        "settings": lineage.settings,
        "images": images[False],
        "inherited_images": images[True],
        "complete": lineage.complete,
    }


def _may_have_seen(found: dict[str, Any]) -> bool:
    return bool(found["images"] or found["inherited_images"] or not found["complete"])


def _how(found: dict[str, Any]) -> str:
    return (
        "trained on it" if found["images"] else "inherited it" if found["inherited_images"] else "not known"
    )


def _parent(found: dict[str, Any]) -> str:
    elsewhere = f" of {found['parent_history']}" * (found["parent_history"] != found["history"])
    return f"{found['parent']}{elsewhere}" if found["parent"] else ""


def _open_store(recipe: Recipe) -> Store:
    if not (store := Store(recipe.store)).exists:
        raise UserError(f"There is no store at {recipe.store}. Run the recipe first.")
    return store


def show_lineage(recipe: Recipe, number: int | None, image: str | None, answer: dict[str, Any]) -> None:
    if number is not None and image:
        raise UserError("--version and --image cannot go together. Keep one.")
    store = _open_store(recipe)
    history = Promotions(store, history_name(store, recipe))
    versions = [version for version in history.versions if number in (None, version["version"])]
    if number is not None and not versions:
        raise UserError(
            f"There is no version {number} of {recipe.name}. `safelight lineage RECIPE` lists them."
        )
    lineages, only = Lineages(store, history.name), image_digests(recipe, store, image) if image else None
    found = [_described(lineages, history.name, version, only) for version in versions]
    answer.update(status="done", versions=(found := list(filter(_may_have_seen, found))))
    if not found:
        say(
            f"No version of {recipe.name} has seen that image."
            if image
            else f"{recipe.name} has no version yet."
        )
        return
    rows = [
        (
            each["version"],
            each["time"],
            _parent(each),
            f"{each['total_steps']:,}",
            _how(each)
            if image
            else f"{len(each['images']):,}, and {len(each['inherited_images']):,} inherited",
            "" if each["complete"] else "not all of its images are on record",
        )
        for each in found
    ]
    out.print(table(("Version", "Time", "Parent", "Steps in all", "Image" if image else "Images", ""), rows))
    if number is not None:
        _show_version(found[0])


def _show_version(found: dict[str, Any]) -> None:
    settings, images = found["settings"] or {}, found["images"]
    say()
    for name in ("method", "train", "lengths", "buckets", "captions"):
        values = (f"{key} {value}" for key, value in settings.get(name, {}).items() if value is not None)
        say(f"{name}: {', '.join(values)}")
    say()
    out.print(table(("Image", "Caption"), [(row["path"], row["caption"]) for row in images[:_SHOWN_IMAGES]]))
    if len(images) > _SHOWN_IMAGES:
        say(f"and {len(images) - _SHOWN_IMAGES:,} more; --json lists them all", "dim")


def forget_images(recipe: Recipe, files: Sequence[str], answer: dict[str, Any]) -> None:
    store = _open_store(recipe)
    digests = {digest for file in files for digest in image_digests(recipe, store, file)}
    entries, own = forget(store, digests), history_name(store, recipe)
    lineages = Lineages(store, own)
    found = [_described(lineages, history, version, digests) for history, version in lineages.versions()]
    found = list(filter(_may_have_seen, found))
    answer.update(
        status="done",
        digests=sorted(digests),
        entries=entries,
        versions=[each for each in found if each["history"] == own],
        other_versions=[each for each in found if each["history"] != own],
    )
    say(f"Forgot {some(files, 3)}: {entries:,} cached entries are gone, and later scans skip it.")
    if found:
        say("No later run continues from these versions:")
        out.print(table(("Recipe", "Version", ""), [(f["history"], f["version"], _how(f)) for f in found]))
    else:
        say("No published version was trained on it.")
    say(_REMAINS)
