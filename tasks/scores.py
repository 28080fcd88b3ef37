"""The scores of each model in a gallery. A score is a value for each item, so that two can be paired."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping
from typing import Any, get_args

import numpy as np

from ..configs.quality import ScoreName
from ..data.entries import LatentKeys
from ..data.models.scorers import Scorer
from ..store.keys import key_of
from ..store.packs import ItemCache
from ..store.results import Draft
from ..trainer.evidence import measured_examples
from ..trainer.pictures import Picture
from .cached import Need
from .gallery import BASE, Gallery
from .run import Run

SCORES: tuple[str, ...] = get_args(ScoreName)
_REFERENCES = 256
_FROM_SUBJECT_MODEL = ("subject_similarity", "copying", "diversity", "class_drift")

Values = dict[str, float]
Scores = dict[str, dict[str, Values]]
"""By model, then by score."""


def overall(name: str, values: Mapping[str, float]) -> float:
    """Losses and their ratios differ between images by factors, so their means are geometric."""
    if name == "validation_loss":
        return statistics.geometric_mean([value + 1e-30 for value in values.values()])
    if name == "control_gain":
        return math.expm1(statistics.fmean(map(math.log1p, values.values())))
    return statistics.fmean(values.values())


def why_missing(name: str, scorers: Mapping[str, Scorer], has_pictures: bool) -> str:
    if name == "control_gain":
        return "it is for control methods."
    if not has_pictures:
        return "evaluate.prompts is empty."
    wants = "it needs evaluate.class_prompt." if name == "class_drift" else "it needs two seeds and a prompt."
    return scorers["subject" if name in _FROM_SUBJECT_MODEL else "prompt"].missing or wants


def measure_losses(run: Run, gallery: Gallery, space: str, draft: Draft) -> dict[str, dict[str, list[float]]]:
    keys = {label: key_of([space, identity]) for label, identity in gallery.identities.items()}

    def fill(missing: list[str]) -> None:
        checkpoints = {
            keys[label]: manifest for label, manifest in gallery.manifests.items() if keys[label] in missing
        }
        run.in_child("scoring.measure_losses", space=space, checkpoints=checkpoints)

    need = Need(run, ItemCache(run.store, "losses", space), [{key: 0} for key in keys.values()])
    _, reader = need.reader(fill, draft)
    return {
        label: {name: array.tolist() for name, array in reader.read(key).items()}
        for label, key in keys.items()
    }


def loss_scores(run: Run, losses: Mapping[str, Mapping[str, list[float]]]) -> Scores:
    examples, _ = measured_examples(run.corpus, run.recipe)
    ids = [key_of([item.image, item.caption, item.control, geometry])[:12] for item, geometry in examples]
    scores: Scores = {}
    for label, found in losses.items():
        scores[label] = {"validation_loss": dict(zip(ids, found["loss"], strict=True))}
        if "wrong" in found:
            pairs = zip(ids, found["wrong"], found["right"], strict=True)
            scores[label]["control_gain"] = {
                name: (wrong + 1e-30) / (right + 1e-30) - 1 for name, wrong, right in pairs
            }
    return scores


def _vectors(
    run: Run, gallery: Gallery, scorer: Scorer, others: dict[str, list[Any]], draft: Draft
) -> dict[str, np.ndarray]:
    """Of every picture in the gallery, and of the `others`, by key."""
    space = str(scorer.digest)
    keys = (gallery.key(label, picture) for label in gallery.manifests for picture in gallery.pictures)
    things = {key: ["sample", key] for key in keys} | others

    def fill(missing: list[str]) -> None:
        where = {"setting": scorer.setting, "folder": scorer.folder, "space": space, "samples": gallery.space}
        run.in_child("scoring.embed", **where, things={key: things[key] for key in missing})

    need = Need(run, ItemCache(run.store, "features", space), [{key: 0} for key in things])
    _, reader = need.reader(fill, draft)
    return {key: reader.read(key)["vector"] for key in things}


def _id(picture: Picture) -> str:
    return key_of(picture.model_dump())[:12]


def likeness_scores(run: Run, gallery: Gallery, scorer: Scorer, draft: Draft) -> Scores:
    rows = run.corpus.training_rows[:_REFERENCES].tolist()
    keys = LatentKeys(run.recipe, run.digests)
    examples = {
        keys.of(e, False)["image"]: ["example", row]
        for row, e in zip(rows, run.corpus.take(rows), strict=True)
    }
    vectors = _vectors(run, gallery, scorer, examples, draft)
    references = np.stack([vectors[key] for key in examples])
    scores = {}
    for label in gallery.manifests:
        found: dict[str, Values] = {name: {} for name in _FROM_SUBJECT_MODEL}
        for row in gallery.rows:
            own = np.stack([vectors[gallery.key(label, picture)] for picture in row.pictures])
            for index, picture in enumerate(row.pictures):
                name, vector = _id(picture), own[index]
                if row.is_class:
                    before = vectors[gallery.key(BASE, picture)]
                    found["class_drift"][name] = max(0, 1 - float(vector @ before))
                    continue
                cosines = references @ vector
                found["subject_similarity"][name] = float(cosines.mean())
                found["copying"][name] = float(cosines.max())
                if len(own) > 1:
                    found["diversity"][name] = 1 - float((np.delete(own, index, 0) @ vector).mean())
        scores[label] = {name: values for name, values in found.items() if values}
    return scores


def prompt_scores(run: Run, gallery: Gallery, scorer: Scorer, draft: Draft) -> Scores:
    def readable(prompt: str) -> str:  # CLIP has never seen the new tokens
        for token in run.recipe.method.tokens:
            prompt = prompt.replace(token.token, token.init or token.stem)
        return prompt

    pictures = [picture for row in gallery.rows if not row.is_class for picture in row.pictures]
    texts = {key_of(readable(p.prompt)): ["text", readable(p.prompt)] for p in pictures}
    vectors = _vectors(run, gallery, scorer, texts, draft)
    return {
        label: {
            "prompt_following": {
                _id(p): float(vectors[gallery.key(label, p)] @ vectors[key_of(readable(p.prompt))])
                for p in pictures
            }
        }
        for label in gallery.manifests
        if pictures
    }
