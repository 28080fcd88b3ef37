"""One file a stage. Their order and their inputs are stated in `flows/pipeline.py`."""

from __future__ import annotations

from ..engine.stage import Stage
from .bucket import BucketStage
from .caption import CaptionStage
from .curate import CurateStage
from .evaluate import EvaluateStage
from .export import ExportStage
from .latents import LatentsStage
from .mask import MaskStage
from .priors import PriorsStage
from .scan import ScanStage
from .select import SelectStage
from .text import TextStage
from .train import TrainStage

STAGES: dict[str, type[Stage]] = {
    stage.name: stage
    for stage in (
        BucketStage,
        CaptionStage,
        CurateStage,
        EvaluateStage,
        ExportStage,
        LatentsStage,
        MaskStage,
        PriorsStage,
        ScanStage,
        SelectStage,
        TextStage,
        TrainStage,
    )
}
