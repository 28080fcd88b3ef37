"""The export stage. Verified files go into the store, and from there to the recipe's destination."""

from __future__ import annotations

import json
from typing import Any

from ...configs.errors import GateFailed, some
from ...configs.locations import is_hub_id
from ...store.folder import Folder
from ...store.keys import key_of
from ...store.promotions import Promotions
from ...store.results import Draft, Result
from ...trainer.worker.requests import Export
from ..engine.context import Pending
from ..engine.stage import Stage, Work
from ..evaluation.gates import chosen_checkpoint, judge, refuse_failed
from ..evaluation.samples import label_of
from ..publish import lease_name, publish_export, wrong_files
from ..reporting.metadata import file_metadata
from ..reporting.model_card import model_card, usage_notes

VERSION = 1
_REVISION = 2  # of the files. It is in no key, so that a correction republishes nothing unasked


class ExportStage(Stage):
    name = task = "export"
    reads = ("train", "evaluate")
    _is_new_version = False

    @property
    def _checkpoint(self) -> dict[str, Any]:
        return chosen_checkpoint(self.context, self.context.result("evaluate"))

    def skip_reason(self) -> str | None:
        if not (self.context.has("train") and self.context.has("evaluate")):
            return None
        version = Promotions(self.store, self.recipe.name).withdrawn(key_of([self.name, self.inputs()]))
        number = version and version["version"]
        return (
            f"version {number} was withdrawn; `safelight promote --to {number}` restores it"
            if number
            else None
        )

    def prepare(self) -> None:
        """The gates are judged here too, as this recipe's may not be those that `evaluate` had."""
        context, result = self.context, self.context.result("evaluate")
        assert context.upstream.evaluation
        self._measured = json.loads(self.store.read(result, "scores.json"))
        self._evaluation = judge(context, result, self._measured, context.upstream.evaluation.missing)
        try:
            refuse_failed(self.recipe, self._evaluation)
        except GateFailed:
            if not context.session.planning:
                raise
            gate = self._evaluation.failed_gates[0].name
            raise Pending(f"the {gate} gate fails, so nothing would be published") from None
        super().prepare()

    def inputs(self) -> dict[str, Any]:
        return {
            "version": VERSION,
            "name": self.recipe.name,
            "checkpoint": self._checkpoint["weights"],
            "training": self.context.result("train").key,  # the files tell how they were made
            **self.recipe.export.keyed("to", "checkpoint", "despite_gates"),
        }

    def lease_name(self, key: str) -> str:
        return lease_name(self.recipe)

    def estimate(self) -> Work:
        return Work(len(self.recipe.export.formats), 0, ", ".join(self.recipe.export.formats))

    def build(self, draft: Draft) -> Work:
        checkpoint = self._checkpoint
        request = Export(checkpoint["manifest"], str(draft.folder), file_metadata(self.context, checkpoint))
        paths, differences = self.context.call(request)
        draft.info.update(paths=paths, revision=_REVISION)
        (draft.folder / f"{self.recipe.name}.md").write_text(
            model_card(self.context, checkpoint, paths), "utf-8"
        )
        return Work(len(paths), 0, "each file reloaded and compared", {"differences": differences})

    def corrections(self, result: Result) -> list[str]:
        if result.info.get("revision", 1) >= _REVISION:
            return []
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
        return [correction for correction, is_so in applies.items() if is_so]

    def unpublished(self, result: Result) -> str | None:
        wrong = wrong_files(self.store, result, Folder(self.recipe.export.to))
        current = Promotions(self.store, self.recipe.name).current
        if not current or current["export"] != result.key:
            return "it is not the published version"
        return some([f"{name} {how}" for name, how in wrong.items()], 2) or None

    def publish(self, result: Result) -> None:
        checkpoint = self._checkpoint
        record = {
            "step": checkpoint["step"],
            "weights": checkpoint["weights"],
            "checkpoint": checkpoint["manifest"],
            **self.context.result("train").info["origin"],
            "scores": self._measured["scores"][label_of(checkpoint["step"])],
        }
        self._is_new_version = publish_export(self.recipe, self.store, result, record, self.context.note)

    def outputs(self, result: Result | None) -> dict[str, Any]:
        if not result:
            return {}
        out, versions = Folder(self.recipe.export.to), Promotions(self.store, self.recipe.name)
        return {
            "evaluation": self._evaluation,
            "exports": {name: out.location(path) for name, path in result.info["paths"].items()},
            "files": {**self.context.upstream.files, "model card": out.location(f"{self.recipe.name}.md")},
            "version": versions.current and versions.current["version"],
            "published": self._is_new_version,
        }
