"""Files of checkpoints that are no published version: snapshots, and what `safelight export` writes."""

from __future__ import annotations

import contextlib
import functools
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

from ..configs.method import EARLIER_SNAPSHOTS, SNAPSHOTS, export_path, formats_for_uis, numbered_path
from ..store.folder import Folder
from ..store.keys import digest_chunks, key_of
from ..store.promotions import Promotions
from ..store.results import Result
from ..trainer.checkpoint_manager import CheckpointManager
from ..trainer.protocol.requests import SnapshotPlan
from . import resuming
from .engine.context import StageContext
from .engine.inputs import checkpoint_entry
from .lineage import Lineage, Lineages, saved, used_items
from .reporting.metadata import file_metadata


def digests_in(folder: Path) -> dict[str, str]:
    local = Folder(str(folder))
    return {name: digest_chunks(local.chunks(name)) for name in sorted(local.walk())}


class CheckpointFiles:
    """Each is filed as a side copy, so that `lineage` and `forget` know what a run from it inherits."""

    def __init__(
        self, context: StageContext, key: str, inputs: Mapping[str, object], started: int, read: list[str]
    ) -> None:
        """The arguments are those of a training, which need not have finished."""
        self._context = context
        self._train = Result(
            "train", key, "", dict(inputs), {}, {}, {"started": started, "starting files": read}
        )

    def metadata(self, step: int, weights: str) -> dict[str, str]:
        return file_metadata(self._context, self._train, {"step": step, "weights": weights})

    @functools.cached_property
    def lineage(self) -> Lineage:
        """At step 0."""
        context, inputs = self._context, self._train.inputs
        items = used_items(context.items(), context.table("bucket", "views"), inputs["validation share"])
        inherited = (
            resuming.inherited_items(context, inputs[resuming.START]) if resuming.START in inputs else None
        )
        start = {"weights": inputs["starting weights"]} if "starting weights" in inputs else None
        lineages = Lineages(context.store, context.recipe.compare_with or context.session.history)
        return lineages.new(items, self._train, 0, start, inherited)

    @functools.cached_property
    def _facts(self) -> dict[str, object]:
        return saved(self._context.store, self.lineage)

    @contextlib.contextmanager
    def history(self) -> Iterator[Promotions]:
        store, name = self._context.store, self._context.session.history
        with Promotions(store, name).lease.held(lambda: None):
            yield Promotions(store, name)

    def record(self, history: Promotions, checkpoint: Result, to: str, digests: Mapping[str, str]) -> None:
        """Before the files leave, as `forget` must know of whatever may have been written."""
        entry = checkpoint_entry(checkpoint)
        key = key_of([entry["weights"], to])
        if not (copy := next((each for each in history.published if each["export"] == key), None)):
            facts = self._facts | {"total_steps": self.lineage.total_steps + entry["step"], "files": {}}
            own = {"step": entry["step"], "weights": entry["weights"], "checkpoint": entry["manifest"]}
            history.add(key, is_side_copy=True, to=to, **own, **facts)
            copy = history.published[-1]
        copy["other files"] = sorted({*copy.get("other files", ()), *digests.values()})
        history.save()


class Snapshots:
    """The train stage's side of `export.snapshots`. The worker writes the files to `scratch`."""

    def __init__(
        self, context: StageContext, files: CheckpointFiles, manager: CheckpointManager, scratch: Path
    ) -> None:
        self._context, self._files, self._manager = context, files, manager
        self._out = Folder(context.recipe.export.to)
        self.plan = SnapshotPlan(str(scratch), files.metadata(0, ""))

    def deliver(self, checkpoint: Result, folder: Path) -> str:
        """Move a checkpoint's files to the snapshots' folder. Returns the location of the one to load."""
        recipe, out, digests = self._context.recipe, self._out, digests_in(folder)

        def numbered(path: str) -> str:
            return f"{SNAPSHOTS}/{numbered_path(path, recipe.name, checkpoint.info['step'])}"

        with self._files.history() as history:
            ours = history.snapshots(key_of(out.url))
            self._make_room(ours, list(map(numbered, digests)))
            for path, digest in digests.items():
                ours[numbered(path)] = [digest, checkpoint.kind, checkpoint.key]
            self._files.record(history, checkpoint, out.location(SNAPSHOTS), digests)
            for path in digests:
                out.put(numbered(path), folder / path)
        shutil.rmtree(folder, ignore_errors=True)
        first = formats_for_uis(recipe.export.formats)[0]
        return out.location(numbered(export_path(first, recipe.name, recipe.method)))

    def _make_room(self, ours: dict[str, list[str]], names: list[str]) -> None:
        """Another training's snapshots move to a subfolder, and a foreign file in the way is renamed."""
        out, manager = self._out, self._manager
        for name in dict.fromkeys([*ours, *names]):
            digest, kind, key = ours.get(name, ("", "", ""))
            is_of_this_training = kind == manager.kind and key == manager.key(int(key.partition("-")[0]))
            if is_of_this_training and name not in names:
                continue
            found = self._context.store.digests.of_file(out, name)
            ours.pop(name, None)
            if found == digest and not is_of_this_training:
                out.rename(name, EARLIER_SNAPSHOTS + name.removeprefix(SNAPSHOTS))
                self._context.note(
                    f"An earlier training's snapshots are now in {out.location(EARLIER_SNAPSHOTS)}"
                )
            elif found and found != digest and name in names:
                out.rename(name, aside := f"{name}.replaced-{found[:8]}")
                self._context.note(
                    f"{out.location(name)} is not as this recipe wrote it, and is kept as {aside}."
                )
