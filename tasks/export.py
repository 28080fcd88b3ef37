"""The export stage. Verified files go into the store, and from there to the recipe's destination."""

from __future__ import annotations

import json
from typing import Any

from ..configs.errors import UserError, some
from ..configs.locations import is_hub_id
from ..configs.recipe import Recipe
from ..store.folder import Folder
from ..store.keys import key_of
from ..store.leases import Lease
from ..store.promotions import Promotions
from ..store.results import Draft, Result, Store
from .card import model_card, usage_notes
from .gallery import label_of
from .gates import chosen_checkpoint, refuse_failed
from .provenance import file_metadata
from .stage import Stage, Work

VERSION = 1
_REVISION = 2  # of the files. It is in no key, so that a correction republishes nothing unasked


def _wrong_files(store: Store, result: Result, out: Folder) -> dict[str, str]:
    found = {name: store.digests.of_file(out, name) for name in result.files}
    return {
        name: "differs" if found[name] else "is missing"
        for name in found
        if found[name] != result.files[name]
    }


def _copy_out(store: Store, result: Result, out: Folder) -> None:
    for name in _wrong_files(store, result, out):
        with store.local_file(result, name) as path:
            out.put(name, path)
        store.digests.note_written(out, name, result.files[name])


def _lease_name(recipe: Recipe) -> str:
    return f"export-{key_of(recipe.name)}"  # two versions must not be copied out at once


def publish_version(recipe: Recipe, number: int) -> None:
    """Make an earlier or later version the published one."""
    store = Store(recipe.store)
    with Lease(store.folder, _lease_name(recipe)).held(lambda: None):
        promotions = Promotions(store, recipe.name)
        if not 1 <= number <= len(promotions.versions):
            raise UserError(
                f"There is no version {number} of {recipe.name}. `safelight promote RECIPE` lists them."
            )
        result = store.latest("export", promotions.versions[number - 1]["export"])
        if result is None or store.damage(result):
            raise UserError(
                f"Version {number} is no longer whole in the store. Choose another, or run its recipe again."
            )
        promotions.go_to(number)
        _copy_out(store, result, Folder(recipe.export.to))


class ExportStage(Stage):
    name = "export"
    after = ("train", "evaluate")

    def reason_to_skip(self) -> str | None:
        promotions = Promotions(self.store, self.recipe.name)
        version = "evaluate" in self.run.results and promotions.withdrawn(key_of([self.name, self._inputs()]))
        if not version:
            return None
        number = version["version"]
        return f"version {number} was withdrawn; `safelight promote --to {number}` restores it"

    def inputs(self) -> dict[str, Any]:
        self.run.result("evaluate")
        refuse_failed(self.run)
        return self._inputs()

    def _inputs(self) -> dict[str, Any]:
        return {
            "version": VERSION,
            "name": self.recipe.name,
            "checkpoint": chosen_checkpoint(self.run)["weights"],
            "training": self.run.result("train").key,  # the files tell how they were made
            **self.recipe.export.keyed("to", "checkpoint", "despite_gates"),
        }

    def lease_name(self, key: str) -> str:
        return _lease_name(self.recipe)

    def outlook(self) -> Work:
        return Work(len(self.recipe.export.formats), 0, ", ".join(self.recipe.export.formats))

    def build(self, draft: Draft) -> Work:
        checkpoint = chosen_checkpoint(self.run)
        arguments = {"checkpoint": checkpoint["manifest"], "metadata": file_metadata(self.run, checkpoint)}
        answer = self.run.in_child("exporting.export", folder=str(draft.folder), **arguments)
        paths = answer["paths"]
        draft.info.update(paths=paths, revision=_REVISION)
        (draft.folder / f"{self.recipe.name}.md").write_text(model_card(self.run, checkpoint, paths), "utf-8")
        return Work(len(paths), 0, "each file reloaded and compared", {"differences": answer["differences"]})

    def corrections(self, result: Result) -> list[str]:
        if result.info.get("revision", 1) >= _REVISION:
            return []
        method, paths = self.recipe.method, result.info["paths"]
        applies = {
            "the diffusers file has its scale multiplied in, which ComfyUI needs": (
                "diffusers" in paths and method.alpha != method.rank
            ),
            "the metadata names networks.lora_flux": "kohya" in paths
            and self.run.model.family_name == "flux",
            "the model card says how to use the files in ComfyUI": bool(usage_notes(self.run)),
            "the model card's code finds a local base model": not is_hub_id(self.recipe.model.source),
        }
        return [correction for correction, is_so in applies.items() if is_so]

    def undelivered(self, result: Result) -> str | None:
        wrong = _wrong_files(self.store, result, Folder(self.recipe.export.to))
        current = Promotions(self.store, self.recipe.name).current
        if not current or current["export"] != result.key:
            return "it is not the published version"
        return some([f"{name} {how}" for name, how in wrong.items()], 2) or None

    def _set_strangers_aside(self, result: Result, out: Folder) -> None:
        """What this recipe did not publish has no copy in its store."""
        for name in _wrong_files(self.store, result, out):
            if found := self.store.digests.of_file(out, name):
                out.rename(name, aside := f"{name}.replaced-{found[:8]}")
                self.run.note(f"{out.location(name)} was there already, and is kept as {aside}.")

    def deliver(self, result: Result) -> None:
        out, place = Folder(self.recipe.export.to), key_of(self.recipe.export.to)
        promotions = Promotions(self.store, self.recipe.name)
        if not any(version["place"] == place for version in promotions.versions):
            self._set_strangers_aside(result, out)
        _copy_out(self.store, result, out)
        checkpoint = chosen_checkpoint(self.run)
        scores = json.loads(self.store.read(self.run.result("evaluate"), "scores.json"))["scores"]
        promotions.promote(
            result.key,
            step=checkpoint["step"],
            weights=checkpoint["weights"],
            folder=result.folder,
            checkpoint=checkpoint["manifest"],
            **self.run.result("train").info["origin"],
            place=place,
            scores=scores[label_of(checkpoint["step"])],
        )

    def review(self, result: Result) -> None:
        out = Folder(self.recipe.export.to)
        self.run.outcome.exports.update(
            {name: out.location(path) for name, path in result.info["paths"].items()}
        )
        self.run.outcome.files["model card"] = out.location(f"{self.recipe.name}.md")
