"""The evaluate stage: samples and scores of the base model and each kept checkpoint."""

from __future__ import annotations

import json
from typing import Any

from ...data.images import png_bytes, thumbnail_url
from ...models.scorers import find_scorer
from ...store.keys import key_of
from ...store.results import Draft, Result
from ...trainer.validation.statistics import measured_examples, recommended
from ..engine.stage import Stage, Work
from ..evaluation import scores
from ..evaluation.gates import judge
from ..evaluation.samples import BASE, SampleSet, identities_of, label_of

VERSION = 1


class EvaluateStage(Stage):
    name = task = "evaluate"
    reads = ("train",)

    def prepare(self) -> None:
        """Scoring models are looked for on every run and keyed, so a missing score is made once it can be."""
        self._checkpoints = self.context.result("train").info["checkpoints"]
        super().prepare()
        self._sample_set = SampleSet(self.context, self._checkpoints)
        settings, listener = self.recipe.evaluate, None if self.context.session.planning else self.context
        self._scorers = {
            role: find_scorer(
                location if self._sample_set.rows else "",
                f"evaluate.{role}_model",
                self.store.digests,
                listener,
            )
            for role, location in (("subject", settings.subject_model), ("prompt", settings.prompt_model))
        }

    def changes_since(self, result: Result) -> list[str]:
        identities = identities_of(self.context, self.context.result("train").info["checkpoints"])
        return [] if result.inputs["checkpoints"] == key_of(identities) else ["it is of other checkpoints"]

    def _measured_on(self) -> dict[str, Any]:
        sizes = {**self.recipe.validation.keyed(), "items": self.recipe.check.items}
        return {"training": self.context.result("train").info["trajectory"], **sizes}

    def inputs(self) -> dict[str, Any]:
        sample_set = self._sample_set
        return {
            "version": VERSION,
            "model": sample_set.namespace,
            "checkpoints": key_of(sample_set.identities),
            "prompts": key_of(
                [[row.is_class, [p.model_dump() for p in row.samples]] for row in sample_set.rows]
            ),
            **{f"{role}_model": scorer.digest for role, scorer in self._scorers.items()},
            "losses": self._measured_on(),
        }

    def gc_roots(self) -> list[str]:
        features = [f"packs/features/{scorer.digest}" for scorer in self._scorers.values() if scorer.digest]
        return [
            self._sample_set.cache.prefix,
            "packs/prompts",
            f"packs/losses/{key_of(self._measured_on())}",
            *features,
        ]

    def estimate(self) -> Work:
        return self._sample_set.cache_request().estimate()

    def build(self, draft: Draft) -> Work:
        context, sample_set = self.context, self._sample_set
        scoring = scores.Scoring(context, sample_set, draft)
        losses = scoring.losses(key_of(self._measured_on()))
        work = sample_set.generate(draft)
        found = scoring.loss_scores(losses)
        for role, score in (("subject", scoring.likeness_scores), ("prompt", scoring.prompt_scores)):
            if self._scorers[role].digest:
                for label, more in score(self._scorers[role]).items():
                    found[label] |= more
        held_out = measured_examples(context.dataset(), self.recipe)[1]
        index, rule = recommended([losses[label_of(c["step"])]["loss"] for c in self._checkpoints], held_out)
        step = self._checkpoints[index]["step"]
        draft.info.update(recommended=step, rule=rule, held_out=held_out, entries=sorted(draft.entries))
        (draft.folder / "scores.json").write_text(json.dumps({"losses": losses, "scores": found}))
        (draft.folder / "gallery.json").write_text(json.dumps(self._write_samples(draft)))
        if sample_set.rows:
            (draft.folder / "grid.png").write_bytes(sample_set.grid(label_of(step)))
        return work

    def _write_samples(self, draft: Draft) -> list[dict[str, Any]]:
        """Write each sample as a PNG, and return the thumbnails for the report."""
        rows = []
        for number, row in enumerate(self._sample_set.rows):
            thumbnails = {} if row.control is None else {"control": [thumbnail_url(row.control)]}
            for label in self._sample_set.manifests:
                (draft.folder / label).mkdir(exist_ok=True)
                for sample in row.samples:
                    pixels = self._sample_set.pixels(label, sample)
                    (draft.folder / label / f"{number}-{sample.seed}.png").write_bytes(png_bytes(pixels))
                    thumbnails.setdefault(label, []).append(thumbnail_url(pixels))
            rows.append({"prompt": row.samples[0].prompt, "is_class": row.is_class, "thumbnails": thumbnails})
        return rows

    def outputs(self, result: Result | None) -> dict[str, Any]:
        if not result:
            return {}
        measured = json.loads(self.store.read(result, "scores.json"))
        absent = [name for name in scores.SCORES if name not in measured["scores"][BASE]]
        missing = {
            name: scores.why_missing(name, self._scorers, bool(self._sample_set.rows)) for name in absent
        }
        for scorer in self._scorers.values():
            if scorer.missing and not scorer.is_off:
                self.context.note(f"{scorer.missing} Its scores are missing.")
        evaluation = judge(self.context, result, measured, missing)
        for gate in evaluation.gates:
            if gate.state == "inconclusive":
                self.context.note(f"Warning: {gate.message}")
            elif gate.state == "failed" and self.recipe.export.despite_gates:
                self.context.note(f"Exporting anyway: {gate.message}")
        files = {"grid": self.store.location(result, "grid.png")} if "grid.png" in result.files else {}
        return {"evaluation": evaluation, "files": files}
