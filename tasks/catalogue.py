"""The stages, in the order that they run in."""

from __future__ import annotations

from .bucket import BucketStage
from .evaluate import EvaluateStage
from .export import ExportStage
from .latents import LatentsStage
from .priors import PriorsStage
from .run import Run
from .scan import ScanStage
from .stage import Stage
from .text import TextStage
from .train import TrainStage

_ORDER = (
    PriorsStage,
    ScanStage,
    BucketStage,
    LatentsStage,
    TextStage,
    TrainStage,
    EvaluateStage,
    ExportStage,
)
STAGES: dict[str, type[Stage]] = {stage.name: stage for stage in _ORDER}


def stage_names(run: Run) -> list[str]:
    return [name for name in STAGES if name != "priors" or run.recipe.prior]
