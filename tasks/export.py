"""The export stage. Verified files go into the store, and from there to the recipe's destination."""

from __future__ import annotations

from typing import Any

from ..configs.errors import some
from ..store.folder import Folder
from ..store.keys import key_of
from ..store.results import Draft, Result
from ..trainer.pictures import model_inputs
from .stage import Stage, Work
from .train import final_checkpoint, method_inputs

VERSION = 1


class ExportStage(Stage):
    name = "export"
    after = ("train", "evaluate")

    def _metadata(self) -> dict[str, str]:
        recipe, (width, height) = self.recipe, self.recipe.buckets.size
        metadata = {
            "ss_output_name": recipe.name,
            "ss_steps": str(final_checkpoint(self.run)["step"]),
            "modelspec.sai_model_spec": "1.0.1",
            "modelspec.implementation": "diffusers",
            "modelspec.title": recipe.name,
            "modelspec.resolution": f"{width}x{height}",
            "modelspec.trigger_phrase": recipe.captions.trigger,
            "ss_clip_skip": recipe.captions.clip_skip and str(recipe.captions.clip_skip),
        }
        return {name: text for name, text in metadata.items() if text}

    def inputs(self) -> dict[str, Any]:
        return {
            "version": VERSION,
            "checkpoint": final_checkpoint(self.run)["weights"],
            "model": key_of(model_inputs(self.recipe, self.run.model, self.run.digests)),
            "method": key_of(method_inputs(self.run)),
            "metadata": key_of(self._metadata()),
            **self.recipe.export.keyed("to"),
        }

    def outlook(self) -> Work:
        return Work(len(self.recipe.export.formats), 0, ", ".join(self.recipe.export.formats))

    def build(self, draft: Draft) -> Work:
        checkpoint = final_checkpoint(self.run)["manifest"]
        answer = self.run.in_child(
            "exporting.export", checkpoint=checkpoint, folder=str(draft.folder), metadata=self._metadata()
        )
        draft.info["paths"] = answer["paths"]
        return Work(
            len(answer["paths"]), 0, "each file reloaded and compared", {"differences": answer["differences"]}
        )

    def _wrong_files(self, result: Result) -> dict[str, str]:
        out = Folder(self.recipe.export.to)
        found = {name: self.store.digests.of_file(out, name) for name in result.files}
        return {
            name: "differs" if found[name] else "is missing"
            for name in found
            if found[name] != result.files[name]
        }

    def undelivered(self, result: Result) -> str | None:
        return some([f"{name} {how}" for name, how in self._wrong_files(result).items()], 2) or None

    def deliver(self, result: Result) -> None:
        out = Folder(self.recipe.export.to)
        for name in self._wrong_files(result):
            with self.store.local_file(result, name) as path:
                out.put(name, path)

    def review(self, result: Result) -> None:
        out = Folder(self.recipe.export.to)
        self.run.outcome.exports.update(
            {name: out.location(path) for name, path in result.info["paths"].items()}
        )
