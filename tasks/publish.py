"""Publishing a version: the one door through which `run`, `promote` and `sweep` write to `export.to`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import PurePosixPath
from typing import Any

from ..configs.errors import UserError, some
from ..configs.method import EMBEDDINGS
from ..configs.recipe import Recipe
from ..configs.shell import Invocation
from ..store.folder import Folder
from ..store.keys import key_of
from ..store.promotions import Promotions, Version, histories, history_name
from ..store.results import Result, Store, is_manifest
from .engine.preflight import check_destinations


def no_such_version(recipe: Recipe, number: int, versions: Sequence[Version]) -> UserError:
    newest = some([str(version["version"]) for version in reversed(versions)])
    fix = f"Choose among {newest}." if versions else "Run it first."
    return UserError(f"There is no version {number} of {recipe.name}. {fix}")


class Publisher:
    """The files change first and the pointer last. Meanwhile the pointer says so, for `settle`."""

    def __init__(self, recipe: Recipe, store: Store, note: Callable[[str], None]) -> None:
        self._recipe, self._store, self._note = recipe, store, note
        self._out, self._place = Folder(recipe.export.to), key_of(recipe.export.to)
        self.history = Promotions(store, history_name(store, recipe))

    @property
    def is_side_copy(self) -> bool:
        current = self.history.current
        return bool(self._recipe.export.side_copy_of and current and current["place"] != self._place)

    def wrong_files(self, export: Result) -> dict[str, str]:
        """For each of the export's files that the destination does not hold intact, what is wrong with it."""
        found = {name: self._store.digests.of_file(self._out, name) for name in export.files}
        return {
            name: "differs" if found[name] else "is missing"
            for name in found
            if found[name] != export.files[name]
        }

    def weight_files(self) -> list[str]:
        """The locations of the published version's weights."""
        names = sorted(self._our_files(), key=len)
        return [self._out.location(name) for name in names if name.endswith(".safetensors")]

    def embeddings_folder(self) -> str:
        """A file is named after its token. If another recipe has that name there, ours get a subfolder."""
        names = [f"{EMBEDDINGS}/{token.stem}.safetensors" for token in self._recipe.method.tokens]
        if not names:
            return EMBEDDINGS
        own, ours = f"{EMBEDDINGS}/{self._recipe.name}", self._our_files()
        if any(name.startswith(f"{own}/") for name in ours):
            return own
        others = (history for history in histories(self._store) if history.name != self.history.name)
        for theirs in (history.written.get(self._place, {}) for history in others):
            for name in theirs.keys() & names:
                if name not in ours or self._store.digests.of_file(self._out, name) in theirs[name]:
                    return own
        return EMBEDDINGS

    def restorable(self) -> list[Version]:
        """The versions that `promote` offers: this recipe's, with their files intact."""
        return [v for v in self.history.versions if self._is_own(v) and self.history.export_of(v)]

    def _is_own(self, version: Version) -> bool:
        """In release 0.1, unnamed recipes in one store shared a history."""
        is_shared = self._recipe.history and self.history.name != self._recipe.history
        return not is_shared or version["place"] == key_of(self._recipe.export.side_copy_of or self._out.url)

    def publish(
        self, export: Result, describe: Callable[[], dict[str, Any]], checkpoint: str, invocation: Invocation
    ) -> bool:
        """Publish under the history's lease, which the caller holds. Returns whether the version is new."""
        current = self.history.current
        is_new = not self.is_side_copy and not (current and current["export"] == export.key)
        is_unrecorded = self.is_side_copy and all(v["export"] != export.key for v in self.history.published)
        facts = describe() if is_new or is_unrecorded else {}
        if is_unrecorded:  # first, as `forget` must know of whatever may have been written
            self.history.add(export.key, is_side_copy=True, place=self._place, to=self._out.url, **facts)
        self._replace_files(export)
        if is_new:
            if not current and self._recipe.history and Promotions(self._store, self._recipe.name).versions:
                self._note(
                    f"This store has another recipe's versions named {self._recipe.name}, so this one "
                    f'starts its own. If it has only moved, set history = "{self._recipe.name}".'
                )
            self.history.add(export.key, place=self._place, **facts)
            if current:
                command = invocation.command("promote", "--to", current["version"])
                self._note(f"It replaces version {current['version']}. `{command}` brings it back.")
        elif current and not self.is_side_copy:
            current["checkpoint"] = checkpoint  # the same weights, perhaps trained again
        self._commit(export)
        return is_new

    def promote(self, number: int) -> None:
        """Make an earlier or a later version the published one."""
        with self._leased():
            versions = self.history.versions
            if not (1 <= number <= len(versions) and self._is_own(versions[number - 1])):
                raise no_such_version(self._recipe, number, self.restorable())
            if not (export := self.history.export_of(versions[number - 1])):
                raise UserError(
                    f"Version {number} is no longer intact in the store. "
                    "Choose another, or run its recipe again."
                )
            self._replace_files(export)
            if not self.is_side_copy:
                self.history.go_to(number)
            self._commit(export)

    def settle(self, *, check_files: bool = False) -> None:
        """Undo a publication that failed half-way; with `check_files`, any change to the published files."""
        if self._place not in self.history.unfinished and not check_files:
            return
        with self._leased():
            current, is_unfinished = self.history.current, self._place in self.history.unfinished
            export = self.history.export_of(current) if current and not self.is_side_copy else None
            if is_unfinished or (export and self.wrong_files(export)):
                self._replace_files(export)
                self._commit(export)
                held = (
                    f"holds version {current['version']} again" if current and export else "is cleared of it"
                )
                why = (
                    "A publication had failed half-way"
                    if is_unfinished
                    else "The published files had changed"
                )
                self._note(f"{why}. {self._out.url} {held}.")

    @contextlib.contextmanager
    def _leased(self) -> Iterator[None]:
        with self.history.lease.held(lambda: None):
            self.history = Promotions(self._store, self.history.name)
            yield

    def _our_files(self) -> dict[str, list[str]]:
        if self._place in self.history.written:
            return self.history.written[self._place]
        ours: dict[str, list[str]] = {}  # release 0.1 kept no list, but its exports' manifests tell
        for key in {v["export"] for v in self.history.versions if v["place"] == self._place}:
            manifests = filter(is_manifest, self._store.folder.walk(f"results/export/{key}"))
            for result in filter(None, map(self._store.manifest, manifests)):
                for name, digest in result.files.items():
                    ours.setdefault(name, []).append(digest)
        return ours

    def _replace_files(self, export: Result | None) -> None:
        """Leave the export's files and no others of ours. A foreign file in the way is moved aside."""
        check_destinations(self._recipe)
        out, digests, ours, wanted = (
            self._out,
            self._store.digests,
            self._our_files(),
            export.files if export else {},
        )
        found = {name: digests.of_file(out, name) for name in (*ours, *wanted)}
        self.history.written[self._place] = ours | {n: [*ours.get(n, ()), d] for n, d in wanted.items()}
        if self._place not in self.history.unfinished:
            self.history.unfinished.append(self._place)
        self.history.save()
        for name, digest in found.items():
            is_ours = digest in ours.get(name, ())
            if export and name in wanted and digest != wanted[name]:
                with self._store.local_file(export, name) as path:
                    if digest and not is_ours:
                        out.rename(name, aside := f"{name}.replaced-{digest[:8]}")
                        self._note(
                            f"{out.location(name)} is not as this recipe wrote it, and is kept as {aside}."
                        )
                    out.put(name, path)
                digests.note_written(out, name, wanted[name])
            elif name not in wanted and is_ours:
                out.remove(name)
                if out.is_local:
                    for folder in PurePosixPath(name).parents[:-1]:
                        with contextlib.suppress(OSError):  # not empty
                            os.rmdir(out.location(str(folder)))

    def _note_files(self, version: Version, files: dict[str, str]) -> None:
        """Each writing of an export differs in its bytes, and a user may start from any of them."""
        known = {*version.get("files", {}).values(), *version.get("other files", ()), *files.values()}
        if not (self.is_side_copy and version["version"]):
            version["files"] = files
        if others := known - set(version.get("files", {}).values()):
            version["other files"] = sorted(others)

    def _commit(self, export: Result | None) -> None:
        history = self.history
        history.written[self._place] = {
            name: [digest] for name, digest in (export.files if export else {}).items()
        }
        history.unfinished.remove(self._place)
        for version in history.published:
            if export and version["export"] == export.key:
                self._note_files(version, export.files)
        if export and history.current and not self.is_side_copy:
            history.current.update(place=self._place, folder=export.folder)
        history.save()
        self._store.digests.save()
