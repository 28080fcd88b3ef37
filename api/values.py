"""What the front ends need of the layers below, to render events, outcomes and errors."""

from __future__ import annotations

import dataclasses
from typing import Any

from ..store.background import heartbeat
from ..store.events import Checkpoint, Event, Listener, Note, Preview, Progress, StageChange, Step
from ..store.failures import message_of
from ..tasks.engine.outcomes import STOPPED, Conclusion, Evaluation, Outcome, StageReport
from ..tasks.reporting.curve import LossCurve
from .rates import RateMeter

__all__ = [
    "STOPPED",
    "Checkpoint",
    "Conclusion",
    "Evaluation",
    "Event",
    "Listener",
    "LossCurve",
    "Note",
    "Outcome",
    "Preview",
    "Progress",
    "RateMeter",
    "StageChange",
    "StageReport",
    "Step",
    "heartbeat",
    "message_of",
]
OPTIONAL = {"optional": True}
"""The metadata of a field that JSON leaves out while it is None."""


def as_json(value: object) -> Any:
    """A value of this package, as `json` can write it."""
    if dataclasses.is_dataclass(value):
        pairs = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
        return {f.name: as_json(v) for f, v in pairs if v is not None or not f.metadata.get("optional")}
    if isinstance(value, dict):
        return {name: as_json(item) for name, item in value.items()}
    return list(map(as_json, value)) if isinstance(value, list | tuple) else value
