"""The evaluate stage: samples and scores of the base model and each kept checkpoint."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import json
from collections.abc import Iterator
from typing import Any

from ...data.cache_entries import PixelReader
from ...data.images import png_bytes, thumbnail_url
from ...models.scorers import SIGLIPS, find_scorer
from ...store.keys import key_of
from ...store.packs import Arrays
from ...store.results import Draft, Result
from ...store.sample_files import SampleFiles
from ...trainer.validation.statistics import measured_examples, recommended, score_name
from ..engine.stage import Stage, Work
from ..evaluation import halving, previews, scores, suspects
from ..evaluation.choice import Evidence
from ..evaluation.gates import judge
from ..evaluation.samples import BASE, SampleSet, grid_name, identities_of, label_of, step_of

VERSION = 1
_PHOTOS = 64


class EvaluateStage(Stage):
    name = task = "evaluate"
    activity = "evaluation"
    reads = ("train",)

    def prepare(self) -> None:
        """Scoring models are looked for on every run and keyed, so a missing score is made once it can be."""
        self._checkpoints = self.context.result("train").info["checkpoints"]
        super().prepare()
        self._sample_set = SampleSet(self.context, self._checkpoints)
        settings, listener = self.recipe.evaluate, None if self.context.session.planning else self.context
        self._scorers = {
            role: find_scorer(
                location if self._sample_set.rows and not self.recipe.reference_count else "",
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
        sizes |= {"unrounded": True} if self.recipe.evaluate.adaptive else {}
        return {"training": self.context.result("train").info["trajectory"], **sizes}

    @property
    def _halves(self) -> bool:
        has_choice = len(self._checkpoints) > 1 and len(self._sample_set.rows) > 1
        if self.recipe.reference_count:  # the first rows alone may have no target to be scored by
            has_choice = has_choice and all(row.target for row in self._sample_set.rows)
        return has_choice and self.recipe.evaluate.adaptive and self.recipe.export.checkpoint == "best"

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
            **({"adaptive": True} if self._halves else {}),
        }

    def gc_roots(self) -> list[str]:
        features = [f"packs/features/{scorer.digest}" for scorer in self._scorers.values() if scorer.digest]
        return [
            self._sample_set.cache.prefix,
            "packs/prompts",
            f"packs/losses/{key_of(self._measured_on())}",
            *features,
        ]

    def outdated(self, result: Result) -> str | None:
        """An earlier release measured less. That matters only to a recipe that asks for what is new."""
        recipe = self.recipe
        asks = recipe.export.checkpoint == "best" or any(
            gate.score == "color_similarity" for gate in recipe.gates
        )
        return (
            "an earlier release made it, with fewer scores"
            if asks and "suspects.json" not in result.files
            else None
        )

    def estimate(self) -> Work:
        if not self._halves:
            return self._sample_set.cache_request().estimate()
        sample_set = SampleSet(self.context, self._checkpoints)  # as if each were better than the one before
        halving.halve(sample_set, lambda labels: sorted(labels, key=step_of, reverse=True))
        halving.complete_best(sample_set, lambda: self._checkpoints[-1]["step"])
        work = sample_set.cache_request().estimate()
        return dataclasses.replace(work, remark=f"about {work.remark}")

    def _measure(self, draft: Draft, held_out: bool) -> tuple[dict[str, Any], Arrays, Work]:
        """The contents of `scores.json`, and the captions' fit."""
        sample_set, scoring = self._sample_set, scores.Scoring(self.context, self._sample_set, draft)
        if sample_set.cache_request().estimate().computed:
            sample_set.encode_prompts()  # before the losses load the denoiser
        losses, fit = scoring.losses(key_of(self._measured_on()), suspects.allowed_passes(self.context))
        works = []

        @functools.cache
        def measured(row_counts: tuple[int, ...]) -> dict[str, Any]:
            works.append(sample_set.generate(draft))
            parts = [scoring.loss_scores(losses)]
            parts.append(scoring.edit_scores() if self.recipe.reference_count else scoring.color_scores())
            for role, score in (("subject", scoring.likeness_scores), ("prompt", scoring.prompt_scores)):
                parts += [score(self._scorers[role])] if self._scorers[role].digest else []
            found = {
                label: {n: v for part in parts for n, v in part.get(label, {}).items()} for label in losses
            }
            scale = {"prompt scale": "siglip"} if self._scorers["prompt"].model_type in SIGLIPS else {}
            return {"losses": losses, "scores": found, "training images": scoring.training_images, **scale}

        def so_far() -> dict[str, Any]:
            return measured(tuple(sample_set.row_counts.values()))

        if self._halves:
            halving.halve(sample_set, lambda labels: Evidence(so_far(), held_out).ranking(labels))
            halving.complete_best(sample_set, lambda: Evidence(so_far(), held_out).best()[0])
        found, new = so_far(), sum(work.computed for work in works)
        cached = works[-1].computed + works[-1].reused - new
        details = {"bytes": sum(work.details["bytes"] for work in works)}
        return found, fit, Work(new, cached, f"{new:,} new, {cached:,} cached", details)

    def build(self, draft: Draft) -> Work:
        context, sample_set = self.context, self._sample_set
        held_out = measured_examples(context.dataset(), self.recipe)[1]
        measured, fit, work = self._measure(draft, held_out)
        losses, found = measured["losses"], measured["scores"]
        index, rule = recommended([losses[label_of(c["step"])]["loss"] for c in self._checkpoints], held_out)
        step = self._checkpoints[index]["step"]
        draft.info.update(recommended=step, rule=rule, held_out=held_out, entries=sorted(draft.entries))
        (draft.folder / "scores.json").write_text(json.dumps(measured))
        (draft.folder / "gallery.json").write_text(json.dumps(self._write_samples(draft)))
        (draft.folder / "suspects.json").write_text(json.dumps(suspects.described(context, fit)))
        if sample_set.rows:
            for label in set(sample_set.manifests) - {BASE}:
                name = "grid.png" if label == label_of(step) else f"grid-{label}.png"
                (draft.folder / name).write_bytes(sample_set.grid(label))
        shown = {
            label: {score_name(name, held_out): scores.overall(name, values) for name, values in own.items()}
            for label, own in found.items()
        }
        previews.track(context, context.result("train").info["trajectory"], sample_set, shown)
        return work

    def show(self, result: Result) -> None:
        rows, files = self._sample_set.rows, self._sample_files()
        if rows and not files.holds(result.manifest):
            names = {
                previews.file_name(label, number, sample.seed): f"{label}/{number}-{sample.seed}.png"
                for label in self._sample_set.manifests
                for number, row in enumerate(rows)
                for sample in row.samples
            }
            kept = (
                (name, self.store.read(result, own)) for name, own in names.items() if own in result.files
            )
            files.add(kept, result.manifest)

    def _sample_files(self) -> SampleFiles:
        return previews.sample_files(self.context, self._sample_set, self.context.result("train").key)

    def _write_samples(self, draft: Draft) -> list[dict[str, Any]]:
        """Write each sample as a PNG, and return the thumbnails for the report."""
        rows, photos = [], self._training_photos()
        for number, row in enumerate(self._sample_set.rows):
            guides = [thumbnail_url(guide.pixels()) for guide in row.guides]
            thumbnails = {"control": guides} if self.recipe.conditioning == "control" else {}
            for label in self._sample_set.manifests:
                (draft.folder / label).mkdir(exist_ok=True)
                thumbnails[label] = []
                if number >= self._sample_set.row_counts[label]:
                    continue
                for sample in row.samples:
                    pixels = self._sample_set.pixels(label, sample)
                    (draft.folder / label / f"{number}-{sample.seed}.png").write_bytes(png_bytes(pixels))
                    thumbnails[label].append(thumbnail_url(pixels))
            rows.append({"prompt": row.samples[0].prompt, "is_class": row.is_class, "thumbnails": thumbnails})
            if row.samples[0].references:
                rows[-1] |= {"photos": guides, "target": row.target and thumbnail_url(row.target())}
            else:
                rows[-1]["photos"] = [] if row.is_class else list(itertools.islice(photos, len(row.samples)))
        return rows

    def _training_photos(self) -> Iterator[str]:
        """Thumbnails to stand beside the samples. They begin again when all have been shown."""
        context, dataset = self.context, self.context.dataset()
        pixels = PixelReader(self.recipe, context.sources(), context.model.vae_scale_factor)
        examples = dataset.take(dataset.training_rows[:_PHOTOS].tolist())
        return itertools.cycle(thumbnail_url(pixels.of(example)) for example in examples)

    def outputs(self, result: Result | None) -> dict[str, Any]:
        if not result:
            return {}
        measured = json.loads(self.store.read(result, "scores.json"))
        absent = [name for name in scores.SCORES if name not in measured["scores"][BASE]]
        kinds = bool(self._sample_set.rows), bool(self.recipe.reference_count)
        missing = {name: scores.why_missing(name, self._scorers, *kinds) for name in absent}
        for scorer in self._scorers.values():
            if scorer.missing and not scorer.is_off:
                self.context.note(f"{scorer.missing} Its scores are missing.")
        prompts = [row.samples[0].prompt for row in self._sample_set.rows if not row.is_class]
        summary = self.context.summary | {"prompt to try": prompts[-1] if prompts else ""}
        evaluation = judge(self.context, result, measured, missing, summary["prompt to try"])
        for gate in evaluation.gates:
            if gate.state == "inconclusive":
                self.context.note(f"Warning: {gate.message}")
            elif gate.state == "failed" and self.recipe.export.despite_gates:
                self.context.note(f"Exporting anyway: {gate.message}")
        files = {}
        if self._sample_set.rows:
            grid = self.store.location(result, grid_name(result, evaluation.checkpoint))
            files = {"grid": grid, "samples": self._sample_files().location}
        return {"evaluation": evaluation, "files": files, "summary": summary}
