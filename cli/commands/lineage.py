"""The `lineage` and `forget` commands."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from typing import Any

from ...configs import Recipe, UserError
from ...configs.errors import some
from ...store.promotions import Promotions, history_name
from ...store.results import Store
from ...tasks.forget import forget
from ...tasks.lineage import PICTURES, Lineages, Published, having
from ...tasks.run_images import image_digests, scanned_files
from ..output.terminal import out, say, table

_SHOWN_IMAGES = 50
_REMAINS = (
    "Still there: the image's file; the checkpoints and exported files that have learnt from it; its path, "
    "digest and own caption in the store's records; samples in Prefect's artifacts and in trackers; "
    "and other machines' local caches, until `forget` runs there too."
)


def _described(lineages: Lineages, published: Published, only: Collection[str] | None) -> dict[str, Any]:
    history, version = published
    lineage = lineages.of(version)
    rows, parent = (
        (lineage.items if only is None else having(lineage.items, only)).to_pylist(),
        lineage.parent,
    )
    lists: dict[str, list[dict[str, Any]]] = {"images": [], "inherited_images": [], "held_out_images": []}
    for row in rows:
        is_inherited, is_held_out = row.pop("inherited"), row.pop("held_out")
        name = "inherited_images" if is_inherited else "held_out_images" if is_held_out else "images"
        lists[name].append({field: value for field, value in row.items() if value or field not in PICTURES})
    return {
        **{name: version[name] for name in ("version", "time", "step", "to") if name in version},
        "history": history,
        "parent": parent and parent["version"],
        "parent_history": parent and parent["history"],
        "total_steps": lineage.total_steps,
        "settings": lineage.settings,
        **lists,
        "complete": lineage.complete,
    }


def _may_have_seen(found: dict[str, Any]) -> bool:
    return bool(found["images"] or found["inherited_images"] or not found["complete"])


def _how(found: dict[str, Any], digests: Collection[str]) -> str:
    if not (rows := found["images"] or found["inherited_images"]):
        return "held it out, and did not learn from it" if found["complete"] else "not known"
    role = next(name for name in PICTURES if rows[0].get(name) in digests)
    return ("trained on it" if found["images"] else "inherited it") + f" as a {role}" * (role != "digest")


def _parent(found: dict[str, Any]) -> str:
    elsewhere = f" of {found['parent_history']}" * (found["parent_history"] != found["history"])
    return f"{found['parent'] or 'a side copy'}{elsewhere}" if found["parent_history"] else ""


def _digests(recipe: Recipe, store: Store, file: str) -> set[str]:
    history = history_name(store, recipe)
    known = itertools.chain(Lineages(store, history).known_files(history), scanned_files(store, history))
    return image_digests(recipe, store, file, known)


def _show_seen_by(
    recipe: Recipe, store: Store, digests: set[str], title: str, answer: dict[str, Any]
) -> None:
    """Whatever was published from the store and has had the images, by whichever recipe."""
    lineages = Lineages(store, own := history_name(store, recipe))
    described = [_described(lineages, published, digests) for published in lineages.published]
    found = list(filter(_may_have_seen, described))
    held_out = [each for each in described if each["held_out_images"] and not _may_have_seen(each)]
    answer.update(
        status="done",
        versions=[each for each in found if each["version"] and each["history"] == own],
        other_versions=[each for each in found if each["version"] and each["history"] != own],
        side_copies=[each for each in found if not each["version"]],
        held_out_by=held_out,
    )
    say(title if found else "No published version was trained on it.")
    rows = [
        (
            each["history"],
            each["version"] or f"in {each['to']}",
            each["time"],
            _parent(each),
            _how(each, digests),
        )
        for each in (*found, *held_out)
    ]
    if rows:
        out.print(table(("Recipe", "Version", "Time", "Parent", "Image"), rows))


def _open_store(recipe: Recipe) -> Store:
    if not (store := Store(recipe.store)).exists:
        raise UserError(f"There is no store at {recipe.store}. Run the recipe first.")
    return store


def show_lineage(recipe: Recipe, number: int | None, image: str | None, answer: dict[str, Any]) -> None:
    if number is not None and image:
        raise UserError("--version and --image cannot go together. Keep one.")
    store = _open_store(recipe)
    if image:
        _show_seen_by(recipe, store, _digests(recipe, store, image), "These have seen it:", answer)
        return
    history = Promotions(store, history_name(store, recipe))
    versions = [version for version in history.versions if number in (None, version["version"])]
    if number is not None and not versions:
        raise UserError(
            f"There is no version {number} of {recipe.name}. `safelight lineage RECIPE` lists them."
        )
    lineages = Lineages(store, history.name)
    found = [_described(lineages, Published(history.name, version), None) for version in versions]
    answer.update(status="done", versions=found)
    if not found:
        say(f"{recipe.name} has no version yet.")
        return
    rows = [
        (
            each["version"],
            each["time"],
            _parent(each),
            f"{each['total_steps']:,}",
            f"{len(each['images']):,}, and {len(each['inherited_images']):,} inherited",
            "" if each["complete"] else "not all of its images are on record",
        )
        for each in found
    ]
    out.print(table(("Version", "Time", "Parent", "Steps in all", "Images", ""), rows))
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
    digests = {digest for file in files for digest in _digests(recipe, store, file)}
    entries = forget(store, digests)
    answer.update(digests=sorted(digests), entries=entries)
    say(f"Forgot {some(files, 3)}: {entries:,} cached entries are gone, and later scans skip it.")
    _show_seen_by(
        recipe, store, digests, "No later run continues from those that have learnt from it:", answer
    )
    say(_REMAINS)
