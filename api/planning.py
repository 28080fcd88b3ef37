"""What a run would do, and the figures of its training."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass

from ..configs import UserError
from ..configs.loading import Overrides, RecipeSource
from ..configs.locations import is_hub_id
from ..configs.shell import Invocation
from ..configs.units import size_text
from ..flows import planning
from ..models.scorers import find_scorer
from ..models.sources import ModelFinder
from ..store.events import Listener, ignore
from ..tasks.engine.outcomes import Evaluation, Outcome
from ..tasks.engine.session import Session
from ..trainer.validation.statistics import score_name
from .opening import opened

_STAGES = {"autocaption": "caption", "curate": "curate", "automask": "mask", "evaluate": "evaluate"}
"""By the table that names a vision model, the stage that loads it."""


def plan(recipe: RecipeSource, *, set: Overrides = (), listener: Listener = ignore) -> Outcome:
    """Say which stages would run, and why. It loads no model, and makes no store."""
    with opened(recipe, set) as loaded:
        session = Session(loaded, listener, planning=True)
        session.invocation = Invocation.of(recipe, set)
        outcome = planning.plan(session)
        outcome.downloads = _downloads(session, outcome)
        return outcome


def _downloads(session: Session, outcome: Outcome) -> list[str]:
    recipe, found = session.recipe, []
    if not session.model.is_fetched:
        (finder := ModelFinder(recipe.model)).describe()
        size = 0
        with contextlib.suppress(UserError):  # the hub is out of reach, which the run will say
            size = finder.bytes_to_download()
        found.append(f"the weights of {session.model.label}" + (f" ({size_text(size)})" if size > 0 else ""))
    pending = {stage.name for stage in outcome.stages if stage.state == "pending"}
    for setting, name in recipe.vision_models.items():
        is_needed = _STAGES[setting.partition(".")[0]] in pending and is_hub_id(name)
        if is_needed and find_scorer(name, setting, session.store.digests, None).missing:
            found.append(name)
    return list(dict.fromkeys(found))


@dataclass(frozen=True)
class CacheReads:
    cache: str
    reads: int
    compared: int
    """How many entries were compared with a fresh encode."""
    difference: float


@dataclass(frozen=True)
class Pace:
    images_per_second: float
    waiting_share: float
    device: str
    optimizations: list[str]
    peak_memory: dict[str, int]
    """Bytes, on the `card` and the `host`."""
    caches: list[CacheReads]


@dataclass(frozen=True)
class Sizing:
    gpus: int
    state_bytes: int
    """On each GPU: the denoiser's weights, gradients and optimizer state."""
    checkpoint_bytes: int


@dataclass(frozen=True)
class TrainingFigures:
    steps: int
    epochs: float
    views_per_image: float
    held_out: int
    pace: Pace | None
    """None unless this run has trained."""
    sizing: Sizing | None
    """None unless the training is still to come."""


def training_figures(outcome: Outcome) -> TrainingFigures | None:
    train = next((stage for stage in outcome.stages if stage.name == "train" and stage.details), None)
    if train is None:
        return None
    found, pace = train.details, None
    if train.state == "ran" and (spent := found["pace"]):
        caches = [
            CacheReads(cache, found["reads"].get(cache, 0), check["items"], check["difference"])
            for cache, check in found["compared"].items()
        ]
        rates = spent["images"] / spent["seconds"], spent.get("waiting", 0) / spent["seconds"]
        pace = Pace(*rates, found["device"], found["ways"], found["peak_memory"], caches)
    sizing = None
    if train.state == "pending":
        sizing = Sizing(found["gpus"], found["state_bytes"], found["checkpoint_bytes"])
    lengths = found["steps"], found["epochs"], found["views_per_image"], found["held_out"]
    return TrainingFigures(*lengths, pace, sizing)


def score_titles(evaluation: Evaluation) -> dict[str, str]:
    """What to call each of its scores."""
    return {name: score_name(name, evaluation.held_out) for name in evaluation.scores["base"]}
