"""The scores of each model in a sample set. A score is a value for each item, so that two can be paired."""

from __future__ import annotations

import functools
import math
import statistics
from collections.abc import Mapping
from typing import get_args

import numpy as np

from ...configs.quality import ScoreName
from ...configs.recipe import Recipe
from ...data.cache_entries import LatentKeys, PixelReader
from ...data.curation.findings import shown_text
from ...models.scorers import SIGLIPS, Scorer
from ...store.keys import key_of
from ...store.packs import Arrays, ItemCache
from ...store.results import Draft
from ...trainer.protocol.requests import Embed, MeasureLosses
from ...trainer.protocol.samples import SampleRequest
from ...trainer.validation.statistics import measured_examples
from ..engine.caching import CacheRequest, Fill
from ..engine.context import StageContext
from .colors import color_features
from .edits import EDIT_MATCH, edit_match
from .samples import BASE, SampleSet

SCORES: tuple[str, ...] = get_args(ScoreName)
_REFERENCES, _COLOR_REFERENCES = 256, 64
_FROM_SUBJECT_MODEL = ("subject_similarity", "copying", "diversity", "class_drift")

Values = dict[str, float]
Scores = dict[str, dict[str, Values]]
"""Values by model, then by score."""


def overall(name: str, values: Mapping[str, float]) -> float:
    """Losses and their ratios differ between images by factors, so their means are geometric."""
    if name == "validation_loss":
        return statistics.geometric_mean([value + 1e-30 for value in values.values()])
    if name == "control_gain":
        return math.expm1(statistics.fmean(map(math.log1p, values.values())))
    return statistics.fmean(values.values())


def suits(name: str, recipe: Recipe) -> bool:
    """Whether a recipe of its kind can have that score."""
    if recipe.reference_count:
        return name in ("validation_loss", EDIT_MATCH)
    return name != EDIT_MATCH and (name != "control_gain" or recipe.method.needs_control)


def why_missing(name: str, scorers: Mapping[str, Scorer], has_samples: bool, edits: bool) -> str:
    if name == "control_gain":
        return "it is for control methods."
    if not has_samples:
        return "evaluate.prompts is empty."
    if name == EDIT_MATCH:
        return "it is for edits."
    if edits:
        return "it does not suit an edit."
    if name == "color_similarity":
        return "it needs a prompt, and an evaluation by this release."
    wants = "it needs evaluate.class_prompt." if name == "class_drift" else "it needs two seeds and a prompt."
    return scorers["subject" if name in _FROM_SUBJECT_MODEL else "prompt"].missing or wants


def _id(sample: SampleRequest) -> str:
    return key_of(sample.model_dump())[:12]


class Scoring:
    """Scores the models of a sample set, from measurements that it caches and adds to the draft."""

    def __init__(self, context: StageContext, sample_set: SampleSet, draft: Draft) -> None:
        self._context, self._set, self._draft = context, sample_set, draft
        self._colors: dict[str, np.ndarray] = {}
        self.training_images: dict[str, float] = {"count": len(context.dataset().training_rows)}
        """What they score among themselves, which is the scale for the samples' scores."""

    def _cached(self, kind: str, namespace: str, keys: list[str], fill: Fill) -> dict[str, Arrays]:
        cache = ItemCache(self._context.store, kind, namespace)
        _, reader = CacheRequest(self._context, cache, [{key: 0} for key in keys]).reader(fill, self._draft)
        return {key: reader.read(key) for key in keys}

    def losses(self, namespace: str, passes: int) -> tuple[dict[str, dict[str, list[float]]], Arrays]:
        """Those of each model, and the captions' fit, which may take that many forward passes."""
        keys = {label: key_of([namespace, identity]) for label, identity in self._set.identities.items()}
        manifests = {keys[label]: manifest for label, manifest in self._set.manifests.items()}
        fit = key_of([namespace, "caption fit", passes])

        def fill(missing: list[str]) -> None:
            models = {key: manifests[key] for key in missing if key != fit}
            self._context.call(MeasureLosses(namespace, models, (fit, passes) if fit in missing else None))

        found = self._cached("losses", namespace, [*manifests, fit], fill)
        losses = {label: {name: a.tolist() for name, a in found[key].items()} for label, key in keys.items()}
        return losses, found[fit]

    def loss_scores(self, losses: Mapping[str, Mapping[str, list[float]]]) -> Scores:
        examples, _ = measured_examples(self._context.dataset(), self._context.recipe)
        ids = [key_of([i.image, i.caption, i.control + i.references, g])[:12] for i, g in examples]
        scores: Scores = {}
        for label, found in losses.items():
            scores[label] = {"validation_loss": dict(zip(ids, found["loss"], strict=True))}
            if "wrong" in found:
                pairs = zip(ids, found["wrong"], found["right"], strict=True)
                scores[label]["control_gain"] = {
                    name: (wrong + 1e-30) / (right + 1e-30) - 1 for name, wrong, right in pairs
                }
        return scores

    def _vectors(self, scorer: Scorer, others: Mapping[str, int | str]) -> dict[str, np.ndarray]:
        """The features of every sample in the set, and of `others`, which are as `Embed` takes them."""
        namespace, own = str(scorer.digest), self._set
        inputs: dict[str, int | str | None] = {**dict.fromkeys(own.keyed()), **others}

        def fill(missing: list[str]) -> None:
            wanted = {key: inputs[key] for key in missing}
            self._context.call(Embed(scorer.setting, scorer.folder, namespace, own.namespace, wanted))

        return {
            key: entry["vector"]
            for key, entry in self._cached("features", namespace, list(inputs), fill).items()
        }

    def likeness_scores(self, scorer: Scorer) -> Scores:
        dataset, keys = self._context.dataset(), LatentKeys(self._context.recipe, self._context.digests)
        rows = dataset.training_rows[:_REFERENCES].tolist()
        examples = {keys.of(e, False)["image"]: row for row, e in zip(rows, dataset.take(rows), strict=True)}
        vectors = self._vectors(scorer, examples)
        references = np.stack([vectors[key] for key in examples])
        if (count := len(references)) > 1:
            others = (references @ references.T)[~np.eye(count, dtype=bool)].reshape(count, -1)
            self.training_images |= {
                "subject_similarity": float(others.mean()),
                "copying": float(others.max(1).mean()),
            }
        scores = {}
        for label in self._set.manifests:
            found: dict[str, Values] = {name: {} for name in _FROM_SUBJECT_MODEL}
            for row in self._set.rows_of(label):
                own = np.stack([vectors[self._set.key(label, sample)] for sample in row.samples])
                for index, sample in enumerate(row.samples):
                    name, vector = _id(sample), own[index]
                    if row.is_class:
                        before = vectors[self._set.key(BASE, sample)]
                        found["class_drift"][name] = max(0, 1 - float(vector @ before))
                        continue
                    cosines = references @ vector
                    found["subject_similarity"][name] = float(cosines.mean())
                    found["copying"][name] = float(cosines.max())
                    if len(own) > 1:
                        found["diversity"][name] = 1 - float((np.delete(own, index, 0) @ vector).mean())
            scores[label] = {name: values for name, values in found.items() if values}
        return scores

    def _subject_samples(self, label: str) -> list[SampleRequest]:
        return [sample for row in self._set.rows_of(label) if not row.is_class for sample in row.samples]

    @functools.cached_property
    def _training_colors(self) -> np.ndarray:
        context, dataset = self._context, self._context.dataset()
        reader = PixelReader(context.recipe, context.sources(), context.model.vae_scale_factor)
        examples = dataset.take(sorted(dataset.training_rows[:_COLOR_REFERENCES].tolist()))
        return np.stack([color_features(reader.of(example)) for example in examples])

    def color_scores(self) -> Scores:
        def nearest(label: str, sample: SampleRequest) -> float:
            if (key := self._set.key(label, sample)) not in self._colors:
                self._colors[key] = color_features(self._set.pixels(label, sample))
            return float((self._training_colors @ self._colors[key]).max())

        return {
            label: {"color_similarity": {_id(sample): nearest(label, sample) for sample in samples}}
            for label in self._set.manifests
            if (samples := self._subject_samples(label))
        }

    def edit_scores(self) -> Scores:
        def matches(label: str) -> Values:
            return {
                _id(sample): edit_match(row.guides[0].pixels(), self._set.pixels(label, sample), row.target())
                for row in self._set.rows_of(label)
                if row.target
                for sample in row.samples
            }

        return {label: {EDIT_MATCH: found} for label in self._set.manifests if (found := matches(label))}

    def prompt_scores(self, scorer: Scorer) -> Scores:
        def readable(prompt: str) -> str:  # CLIP has never seen the new tokens
            for token in self._context.recipe.method.tokens:
                prompt = prompt.replace(token.token, token.init or token.stem)
            # Nor has it seen the trigger, but leaving that out would change the scores that CLIP has given.
            is_siglip = scorer.model_type in SIGLIPS
            return shown_text(prompt, self._context.recipe.captions.trigger) if is_siglip else prompt

        texts = {s: readable(s.prompt) for s in self._subject_samples(BASE)}
        vectors = self._vectors(scorer, {key_of(text): text for text in texts.values()})

        scale = "siglip:" if scorer.model_type in SIGLIPS else ""  # so that no gate compares them with others

        def cosines(label: str) -> Values:
            return {
                scale + _id(s): float(vectors[self._set.key(label, s)] @ vectors[key_of(texts[s])])
                for s in self._subject_samples(label)
            }

        return {label: {"prompt_following": cosines(label)} for label in self._set.manifests if texts}
