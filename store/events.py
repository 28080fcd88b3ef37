"""What a run tells whoever watches it: the terminal, Python, Prefect's UI and the trackers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import ConfigDict, Field, TypeAdapter


@dataclass(frozen=True, kw_only=True)
class _Event:
    __pydantic_config__ = ConfigDict(ser_json_inf_nan="constants")

    stage: str = ""
    time: float = 0.0
    """Seconds since the epoch."""


@dataclass(frozen=True)
class StageChange(_Event):
    """A stage has begun or ended."""

    state: Literal["running", "ran", "cached", "failed", "stopped"]
    reason: str = ""
    seconds: float = 0.0
    kind: Literal["stage"] = "stage"


@dataclass(frozen=True)
class Progress(_Event):
    """How far a stage has come with a part of its work."""

    done: int
    total: int
    detail: str = ""
    is_download: bool = False
    """If so, the counts are bytes, and `detail` names the file."""
    kind: Literal["progress"] = "progress"


@dataclass(frozen=True)
class Step(_Event):
    """One update of the weights."""

    step: int
    steps: int
    loss: float
    metrics: dict[str, float] = field(default_factory=dict)
    """The others, such as `gradient_norm`, and at a check `validation_loss` or `training_image_loss`."""
    kind: Literal["step"] = "step"


@dataclass(frozen=True)
class Preview(_Event):
    step: int
    picture: str
    """The location of a grid, with the base model's samples beside this step's."""
    folder: str
    """Where each sample is a file of its own."""
    kind: Literal["preview"] = "preview"


@dataclass(frozen=True)
class Checkpoint(_Event):
    """A checkpoint is in the store, from where it can be sampled, exported and resumed."""

    step: int
    snapshot: str | None = None
    """With `export.snapshots`: the location of the file to load."""
    kind: Literal["checkpoint"] = "checkpoint"


@dataclass(frozen=True)
class Note(_Event):
    message: str
    level: Literal["info", "alert", "waiting"] = "info"
    """The user must not miss an `alert`. After `waiting`, the run is queued until its next event."""
    kind: Literal["note"] = "note"


Event = StageChange | Progress | Step | Preview | Checkpoint | Note
Listener = Callable[[Event], None]
EVENTS: TypeAdapter[Event] = TypeAdapter(
    Annotated[Event, Field(discriminator="kind")], config=ConfigDict(defer_build=True)
)


def ignore(event: object) -> None:
    """The listener of those who do not watch."""
