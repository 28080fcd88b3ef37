"""What each version was trained on, which have seen an image, and forgetting one."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from pydantic import JsonValue

from ..configs import Recipe
from ..store.promotions import Promotions, history_name
from ..store.results import Store
from ..tasks.forget import forget
from ..tasks.lineage import Lineages, Published, having
from ..tasks.publish import no_such_version
from ..tasks.run_images import image_digests, scanned_files
from .maintenance import existing_store
from .values import OPTIONAL


@dataclass(frozen=True)
class UsedImage:
    path: str
    digest: str
    caption: str
    is_class: bool
    control: str | None = field(default=None, metadata=OPTIONAL)
    mask: str | None = field(default=None, metadata=OPTIONAL)
    references: list[str] | None = field(default=None, metadata=OPTIONAL)


@dataclass(frozen=True)
class VersionLineage:
    version: int | None
    """None for a side copy, such as a snapshot."""
    time: str
    step: int
    history: str
    parent: int | None
    parent_history: str | None
    total_steps: int
    settings: dict[str, JsonValue] | None
    """The inputs of its training's key."""
    images: list[UsedImage]
    inherited_images: list[UsedImage]
    held_out_images: list[UsedImage]
    complete: bool
    to: str | None = field(default=None, metadata=OPTIONAL)
    """Where a side copy was written."""

    @property
    def may_have_learnt(self) -> bool:
        return bool(self.images or self.inherited_images or not self.complete)

    def use_of(self, digests: Collection[str]) -> str:
        """In words, of a lineage that lists only those images."""
        if not (rows := self.images or self.inherited_images):
            return "held it out, and did not learn from it" if self.complete else "not known"
        use = "trained on it" if self.images else "inherited it"
        if rows[0].digest in digests:
            return use
        role = "control" if rows[0].control in digests else "mask" if rows[0].mask in digests else "reference"
        return f"{use} as a {role}"


@dataclass(frozen=True)
class SeenBy:
    """Whatever was published from the store and has had some images, by whichever recipe."""

    digests: list[str]
    versions: list[VersionLineage]
    other_versions: list[VersionLineage]
    side_copies: list[VersionLineage]
    held_out_by: list[VersionLineage]
    entries: int | None = field(default=None, metadata=OPTIONAL)
    """After `forget`: how many cached entries are gone."""


def _described(lineages: Lineages, published: Published, only: Collection[str] | None) -> VersionLineage:
    history, version = published
    lineage = lineages.of(version)
    own, inherited, held_out = list[UsedImage](), list[UsedImage](), list[UsedImage]()
    for row in (lineage.items if only is None else having(lineage.items, only)).to_pylist():
        image = UsedImage(
            row["path"],
            row["digest"],
            row["caption"],
            row["is_class"],
            row["control"] or None,
            row["mask"] or None,
            row["references"].split() or None,
        )
        (inherited if row["inherited"] else held_out if row["held_out"] else own).append(image)
    parent = lineage.parent or {}
    return VersionLineage(
        version=version["version"],
        time=version["time"],
        step=version["step"],
        history=history,
        parent=parent.get("version"),
        parent_history=parent.get("history"),
        total_steps=lineage.total_steps,
        settings=lineage.settings,
        images=own,
        inherited_images=inherited,
        held_out_images=held_out,
        complete=lineage.complete,
        to=version.get("to"),
    )


def _digests(recipe: Recipe, store: Store, file: str) -> set[str]:
    history = history_name(store, recipe)
    known = itertools.chain(Lineages(store, history).known_files(history), scanned_files(store, history))
    return image_digests(recipe, store, file, known)


def _seen_by(recipe: Recipe, store: Store, digests: set[str], entries: int | None = None) -> SeenBy:
    lineages = Lineages(store, own := history_name(store, recipe))
    described = [_described(lineages, published, digests) for published in lineages.published]
    found = [each for each in described if each.may_have_learnt]
    return SeenBy(
        sorted(digests),
        versions=[each for each in found if each.version and each.history == own],
        other_versions=[each for each in found if each.version and each.history != own],
        side_copies=[each for each in found if not each.version],
        held_out_by=[each for each in described if each.held_out_images and not each.may_have_learnt],
        entries=entries,
    )


def seen_by(recipe: Recipe, image: str) -> SeenBy:
    store = existing_store(recipe.store)
    return _seen_by(recipe, store, _digests(recipe, store, image))


def lineages_of(recipe: Recipe, number: int | None = None) -> list[VersionLineage]:
    """Of that version, or of each, the oldest first."""
    store = existing_store(recipe.store)
    history = Promotions(store, history_name(store, recipe))
    versions = [version for version in history.versions if number in (None, version["version"])]
    if number is not None and not versions:
        raise no_such_version(recipe, number, history.versions)
    lineages = Lineages(store, history.name)
    return [_described(lineages, Published(history.name, version), None) for version in versions]


def forget_images(recipe: Recipe, files: Sequence[str]) -> SeenBy:
    store = existing_store(recipe.store)
    digests = {digest for file in files for digest in _digests(recipe, store, file)}
    return _seen_by(recipe, store, digests, forget(store, digests))
