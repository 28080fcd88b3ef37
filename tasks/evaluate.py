"""The evaluate stage: pictures and scores of the base model and each kept checkpoint."""

from __future__ import annotations

import functools
import json
from typing import Any

from ..data.images import png_bytes, thumbnail_url
from ..data.models.scorers import Scorer, find_scorer
from ..store.keys import key_of
from ..store.results import Draft, Result
from ..trainer.evidence import measured_examples, recommended
from . import scores
from .gallery import BASE, Gallery, label_of
from .gates import judge
from .stage import Stage, Work

VERSION = 1


class EvaluateStage(Stage):
    name = "evaluate"
    after = ("train",)

    @functools.cached_property
    def _checkpoints(self) -> list[dict[str, Any]]:
        return self.run.result("train").info["checkpoints"]

    @functools.cached_property
    def _gallery(self) -> Gallery:
        return Gallery(self.run, self._checkpoints)

    @functools.cached_property
    def _scorers(self) -> dict[str, Scorer]:
        """Looked for on every run and keyed, so a missing score is made once its model can be had."""
        settings, wanted = self.recipe.evaluate, bool(self._gallery.rows)
        return {
            role: find_scorer(
                location if wanted else "",
                f"evaluate.{role}_model",
                self.store.digests,
                None if self.run.planning else self.run,
            )
            for role, location in (("subject", settings.subject_model), ("prompt", settings.prompt_model))
        }

    def _measured_on(self) -> dict[str, Any]:
        sizes = {**self.recipe.validation.keyed(), "items": self.recipe.check.items}
        return {"training": self.run.result("train").info["trajectory"], **sizes}

    def inputs(self) -> dict[str, Any]:
        gallery = self._gallery
        return {
            "version": VERSION,
            "model": gallery.space,
            "checkpoints": key_of(gallery.identities),
            "prompts": key_of(
                [[row.is_class, [p.model_dump() for p in row.pictures]] for row in gallery.rows]
            ),
            **{f"{role}_model": scorer.digest for role, scorer in self._scorers.items()},
            "losses": self._measured_on(),
        }

    def claims(self) -> list[str]:
        features = [f"packs/features/{scorer.digest}" for scorer in self._scorers.values() if scorer.digest]
        return [
            self._gallery.cache.prefix,
            "packs/prompts",
            f"packs/losses/{key_of(self._measured_on())}",
            *features,
        ]

    def outlook(self) -> Work:
        return self._gallery.need().outlook()

    def build(self, draft: Draft) -> Work:
        run, gallery = self.run, self._gallery
        losses = scores.measure_losses(run, gallery, key_of(self._measured_on()), draft)
        work = gallery.draw(draft)
        found = scores.loss_scores(run, losses)
        for role, scoring in (("subject", scores.likeness_scores), ("prompt", scores.prompt_scores)):
            if self._scorers[role].digest:
                for label, more in scoring(run, gallery, self._scorers[role], draft).items():
                    found[label] |= more
        held_out = measured_examples(run.corpus, self.recipe)[1]
        index, rule = recommended([losses[label_of(c["step"])]["loss"] for c in self._checkpoints], held_out)
        step = self._checkpoints[index]["step"]
        draft.info.update(recommended=step, rule=rule, held_out=held_out)
        (draft.folder / "scores.json").write_text(json.dumps({"losses": losses, "scores": found}))
        (draft.folder / "gallery.json").write_text(json.dumps(self._write_pictures(draft)))
        if gallery.rows:
            (draft.folder / "grid.png").write_bytes(gallery.grid(label_of(step)))
        return work

    def _write_pictures(self, draft: Draft) -> list[dict[str, Any]]:
        """Returns them once more, as thumbnails for the report."""
        rows = []
        for number, row in enumerate(self._gallery.rows):
            thumbnails = {} if row.control is None else {"control": [thumbnail_url(row.control)]}
            for label in self._gallery.manifests:
                (draft.folder / label).mkdir(exist_ok=True)
                for picture in row.pictures:
                    pixels = self._gallery.pixels(label, picture)
                    (draft.folder / label / f"{number}-{picture.seed}.png").write_bytes(png_bytes(pixels))
                    thumbnails.setdefault(label, []).append(thumbnail_url(pixels))
            rows.append(
                {"prompt": row.pictures[0].prompt, "is_class": row.is_class, "thumbnails": thumbnails}
            )
        return rows

    def review(self, result: Result) -> None:
        measured = json.loads(self.store.read(result, "scores.json"))
        absent = [name for name in scores.SCORES if name not in measured["scores"][BASE]]
        missing = {name: scores.why_missing(name, self._scorers, bool(self._gallery.rows)) for name in absent}
        for scorer in self._scorers.values():
            if scorer.missing and not scorer.missing.endswith("is off."):
                self.run.note(f"{scorer.missing} Its scores are missing.")
        if "grid.png" in result.files:
            self.run.outcome.files["grid"] = self.store.location(result, "grid.png")
        judge(self.run, result, measured, missing)
