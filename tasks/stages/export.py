"""The export stage. Verified files go into the store, and from there to the recipe's destination."""

from __future__ import annotations

import dataclasses
import functools
import json
import shutil
from pathlib import Path
from typing import Any

from ...configs.errors import GateFailed, some
from ...configs.locations import is_hub_id
from ...configs.method import EMBEDDINGS, export_path, formats_for_uis, numbered_path
from ...store.folder import Folder
from ...store.keys import key_of
from ...store.leases import Lease
from ...store.results import Draft, Result
from ...trainer.protocol.requests import ExportRequest
from ..engine.context import Pending
from ..engine.stage import Stage, Work
from ..evaluation.gates import chosen_checkpoint, judge, kept_checkpoint, refuse_failed
from ..evaluation.samples import label_of
from ..lineage import Lineage, Lineages, saved, used_items
from ..publish import Publisher
from ..reporting.metadata import file_metadata
from ..reporting.model_card import card_picture, model_card, usage_notes
from ..reporting.snippet import loading_code

VERSION = 1
_REVISION = 6  # of the files. It is in no key, so that a correction republishes nothing unasked


class ExportStage(Stage):
    name = task = "export"
    activity = "export"
    reads = ("train", "evaluate")
    _is_new_version = False

    @property
    def _checkpoint(self) -> dict[str, Any]:
        return chosen_checkpoint(self.context, self.context.result("evaluate"))

    @property
    def _others(self) -> list[dict[str, Any]]:
        """The checkpoints of `export.also`."""
        wish, kept = self.recipe.export.also, self.context.result("train").info["checkpoints"]
        if wish == "all":
            return kept
        return [kept_checkpoint(self.context, step, "export.also") for step in sorted(set(wish))]

    def skip_reason(self) -> str | None:
        if not (self.context.has("train") and self.context.has("evaluate")):
            return None
        publisher = self._publisher()
        version = publisher.history.withdrawn(key_of([self.name, self.inputs()]))
        if not version or publisher.is_side_copy:
            return None
        return "version {0} was withdrawn; `safelight promote --to {0}` restores it".format(
            version["version"]
        )

    def on_skip(self) -> None:
        self._publisher().settle(check_files=True)

    def _publisher(self) -> Publisher:
        return Publisher(self.recipe, self.store, self.context.note)

    def prepare(self) -> None:
        """The gates are judged here too, as this recipe's may not be those that `evaluate` had."""
        context, result = self.context, self.context.result("evaluate")
        assert context.upstream.evaluation
        self._measured = json.loads(self.store.read(result, "scores.json"))
        missing, prompt = context.upstream.evaluation.missing, context.summary.get("prompt to try", "")
        self._evaluation = judge(context, result, self._measured, missing, prompt)
        try:
            refuse_failed(self.recipe, self._evaluation)
        except GateFailed:
            if not context.session.planning:
                raise
            gate = self._evaluation.failed_gates[0].name
            raise Pending(f"the {gate} gate fails, so nothing would be published") from None
        super().prepare()

    @functools.cached_property
    def _embeddings(self) -> str:
        if (folder := self._publisher().embeddings_folder()) != EMBEDDINGS:
            self.context.note(
                f"Another recipe already has an embedding of this name there, so this one uses {folder}."
            )
        return folder

    def inputs(self) -> dict[str, Any]:
        return {
            "version": VERSION,
            "name": self.recipe.name,
            "checkpoint": self._checkpoint["weights"],
            "training": self.context.result("train").key,  # the files tell how they were made
            **self.recipe.export.keyed(
                "to", "side_copy_of", "checkpoint", "despite_gates", "also", "snapshots"
            ),
            **({"also": [other["step"] for other in self._others]} if self._others else {}),
            **({"embeddings": self._embeddings} if self._embeddings != EMBEDDINGS else {}),
        }

    def lease(self, key: str) -> Lease:
        return self._publisher().history.lease  # two versions must not be copied out at once

    @functools.cached_property
    def _lineage(self) -> Lineage:
        context, train = self.context, self.context.result("train")
        images = used_items(context.items(), context.table("bucket", "views"), self.recipe.validation.share)
        lineages = Lineages(self.store, self.recipe.compare_with or context.session.history)
        return lineages.new(images, train, self._checkpoint["step"], train.info["origin"]["start"])

    def _base_model(self, paths: dict[str, str]) -> str:
        """A digest of how the files name the base model, which can be renamed without changing any key."""
        return key_of([self.context.model.label, loading_code(self.recipe, self.context.model, paths)])

    def outdated(self, result: Result) -> str | None:
        now = self._base_model(result.info["paths"])
        return (
            None if result.info.get("base model", now) == now else "the base model has another name or place"
        )

    def estimate(self) -> Work:
        formats, others = self.recipe.export.formats, len(self._others)
        return Work(
            len(formats) + others, 0, ", ".join(formats) + (f"; {others} more files" if others else "")
        )

    def build(self, draft: Draft) -> Work:
        checkpoint = self._checkpoint
        request = ExportRequest(checkpoint["manifest"], str(draft.folder), self._metadata(checkpoint))
        paths, differences = self.context.call(request)
        self._move_embeddings(draft.folder, paths)
        draft.info.update({"paths": paths, "revision": _REVISION, "base model": self._base_model(paths)})
        others = draft.info["also"] = {
            str(other["step"]): self._export_other(other, draft) for other in self._others
        }
        if picture := card_picture(self.context, checkpoint["step"]):
            (draft.folder / picture.file).write_bytes(picture.png)
        (draft.folder / f"{self.recipe.name}.md").write_text(
            model_card(self.context, checkpoint, paths, self._lineage, others, picture), "utf-8"
        )
        return Work(
            len(paths) + len(others), 0, "each file reloaded and compared", {"differences": differences}
        )

    def _metadata(self, checkpoint: dict[str, Any]) -> dict[str, str]:
        return file_metadata(self.context, self.context.result("train"), checkpoint)

    def _move_embeddings(self, folder: Path, paths: dict[str, str]) -> None:
        if "embedding" in paths and self._embeddings != EMBEDDINGS:
            files = list((folder / EMBEDDINGS).iterdir())
            (folder / self._embeddings).mkdir()
            for file in files:
                file.rename(folder / self._embeddings / file.name)
            paths["embedding"] = export_path(
                "embedding", self.recipe.name, self.recipe.method, self._embeddings
            )

    def _export_other(self, checkpoint: dict[str, Any], draft: Draft) -> str:
        """Write and verify it as the chosen one is, but in the UIs' format alone. Returns its main file."""
        recipe, own = self.recipe, formats_for_uis(self.recipe.export.formats)
        export = recipe.export.model_copy(update={"formats": own})
        context = dataclasses.replace(self.context, recipe=recipe.model_copy(update={"export": export}))
        with self.store.scratch() as scratch:
            paths, _ = context.call(
                ExportRequest(checkpoint["manifest"], str(scratch), self._metadata(checkpoint))
            )
            self._move_embeddings(scratch, paths)
            for file in [file for file in scratch.rglob("*") if file.is_file()]:
                name = numbered_path(file.relative_to(scratch).as_posix(), recipe.name, checkpoint["step"])
                (draft.folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.move(file, draft.folder / name)
        return numbered_path(paths[own[0]], recipe.name, checkpoint["step"])

    def corrections(self, result: Result) -> list[str]:
        revision, found = result.info.get("revision", 1), []
        if revision < 3 and self.context.result("train").info["origin"]["start"]:
            found.append("the model card counts the training of earlier versions")
        if revision < 4:
            found.append("the model card has the hub's front matter")
        if revision < 6:
            found.append("the model card has a sample and the main settings")
        if revision < 5 and self.context.model.family.lora_prefix and "kohya" in result.info["paths"]:
            found.append("the kohya file's metadata names no module of sd-scripts, which cannot read it")
        if revision >= 2:
            return found
        method, paths = self.recipe.method, result.info["paths"]
        applies = {
            "the diffusers file has its scale multiplied in, which ComfyUI needs": (
                "diffusers" in paths and method.alpha != method.rank
            ),
            "the metadata names networks.lora_flux": "kohya" in paths
            and self.context.model.family_name == "flux",
            "the model card says how to use the files in ComfyUI": bool(usage_notes(self.context)),
            "the model card's code finds a local base model": not is_hub_id(self.recipe.model.source),
        }
        return found + [correction for correction, is_so in applies.items() if is_so]

    def unpublished(self, result: Result) -> str | None:
        publisher = self._publisher()
        current, wrong = publisher.history.current, publisher.wrong_files(result)
        if not (publisher.is_side_copy or (current and current["export"] == result.key)):
            return "it is not the published version"
        if (
            current
            and not publisher.is_side_copy
            and not wrong
            and not self.store.folder.stat(current["checkpoint"])
        ):
            return "the published version has lost its checkpoint"
        return some([f"{name} {how}" for name, how in wrong.items()], 2) or None

    def _facts(self) -> dict[str, Any]:
        checkpoint = self._checkpoint
        return {
            "step": checkpoint["step"],
            "weights": checkpoint["weights"],
            "checkpoint": checkpoint["manifest"],
            **self.context.result("train").info["origin"],
            "scores": self._measured["scores"][label_of(checkpoint["step"])],
            **saved(self.store, self._lineage),
        }

    def publish(self, result: Result) -> None:
        self._is_new_version = self._publisher().publish(
            result, self._facts, self._checkpoint["manifest"], self.context.session.invocation
        )

    def outputs(self, result: Result | None) -> dict[str, Any]:
        if not result:
            return {}
        out, history = Folder(self.recipe.export.to), self._publisher().history
        numbers = (
            v["version"]
            for v in (history.current, *history.versions[::-1])
            if v and v["export"] == result.key
        )
        return {
            "evaluation": self._evaluation,
            "exports": {name: out.location(path) for name, path in result.info["paths"].items()},
            "files": {
                **{f"step {step}": out.location(path) for step, path in result.info.get("also", {}).items()},
                **self.context.upstream.files,
                "model card": out.location(f"{self.recipe.name}.md"),
            },
            "version": next(numbers, None),
            "published": self._is_new_version,
        }
