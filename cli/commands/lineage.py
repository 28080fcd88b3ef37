"""The `lineage` and `forget` commands."""

from __future__ import annotations

from collections.abc import Sequence

from ...api.lineage import SeenBy, VersionLineage, forget_images, lineages_of, seen_by
from ...api.opening import opened
from ...configs.errors import UserError, some
from ..output.answers import Answer
from ..output.terminal import out, say, table

_SHOWN_IMAGES = 50
_REMAINS = (
    "Still there: the image's file; the checkpoints, snapshots and exported files that have learnt "
    "from it; its path, digest and own caption in the store's records; samples in Prefect's artifacts "
    "and in trackers; and other machines' local caches, until `forget` runs there too."
)


def _parent(found: VersionLineage) -> str:
    if not found.parent_history:
        return ""
    elsewhere = "" if found.parent_history == found.history else f" of {found.parent_history}"
    return f"{found.parent or 'a side copy'}{elsewhere}"


def _show_seen_by(found: SeenBy, title: str) -> None:
    learnt = [*found.versions, *found.other_versions, *found.side_copies]
    say(title if learnt else "No published version was trained on it.")
    rows = [
        (
            each.history,
            each.version or f"step {each.step} in {each.to}",
            each.time,
            _parent(each),
            each.use_of(found.digests),
        )
        for each in (*learnt, *found.held_out_by)
    ]
    if rows:
        out.print(table(("Recipe", "Version", "Time", "Parent", "Image"), rows))


def lineage(
    location: str, overrides: Sequence[str], number: int | None, image: str | None, answer: Answer
) -> None:
    if number is not None and image:
        raise UserError("--version and --image cannot go together. Keep one.")
    with opened(location, overrides) as recipe:
        if image:
            answer.give(seen := seen_by(recipe, image))
            _show_seen_by(seen, "These have seen it:")
            return
        found = lineages_of(recipe, number)
    answer.give(versions=found)
    if not found:
        say(f"{recipe.name} has no version yet.")
        return
    rows = [
        (
            each.version,
            each.time,
            _parent(each),
            f"{each.total_steps:,}",
            f"{len(each.images):,}, and {len(each.inherited_images):,} inherited",
            "" if each.complete else "not all of its images are on record",
        )
        for each in found
    ]
    out.print(table(("Version", "Time", "Parent", "Steps in all", "Images", ""), rows))
    if number is not None:
        _show_version(found[0])


def _show_version(found: VersionLineage) -> None:
    say()
    for name in ("method", "train", "lengths", "buckets", "captions"):
        if isinstance(settings := (found.settings or {}).get(name), dict):
            values = (f"{key} {value}" for key, value in settings.items() if value is not None)
            say(f"{name}: {', '.join(values)}")
    say()
    out.print(
        table(("Image", "Caption"), [(image.path, image.caption) for image in found.images[:_SHOWN_IMAGES]])
    )
    if len(found.images) > _SHOWN_IMAGES:
        say(f"and {len(found.images) - _SHOWN_IMAGES:,} more; --json lists them all", "dim")


def forget(location: str, overrides: Sequence[str], files: Sequence[str], answer: Answer) -> None:
    with opened(location, overrides) as recipe:
        found = forget_images(recipe, files)
    answer.give(found)
    say(f"Forgot {some(files, 3)}: {found.entries:,} cached entries are gone, and later scans skip it.")
    _show_seen_by(found, "No later run continues from those that have learnt from it:")
    say(_REMAINS)
