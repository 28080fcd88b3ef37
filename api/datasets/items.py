"""What an inspection finds."""

from __future__ import annotations

from dataclasses import dataclass, field

from ...configs import UserError
from ..values import OPTIONAL


@dataclass(slots=True)
class InspectedItem:
    dataset: int
    path: str
    caption: str
    """As it is trained, with the trigger."""
    tokens: int
    size: tuple[int, int]
    bucket: tuple[int, int]
    cropped: float
    """The share that is cut off."""
    enlarged: bool
    repeats: int
    split: str
    """`train`, `validation`, `class`, or `dropped` for one that `curate.drop` leaves out."""
    flags: list[str] = field(default_factory=list)
    """After the curate stage: `stranger` and `mismatch`."""
    reasons: list[str] = field(default_factory=list)
    """One for each flag. It goes on from the path."""
    duplicate_group: int | None = None
    preview: str | None = None
    control_preview: str | None = field(default=None, metadata=OPTIONAL)
    references: list[str] | None = field(default=None, metadata=OPTIONAL)
    """Their paths, each within its folder."""
    reference_previews: list[str] | None = field(default=None, metadata=OPTIONAL)
    mask_preview: str | None = field(default=None, metadata=OPTIONAL)
    negative: str | None = field(default=None, metadata=OPTIONAL)
    alternatives: list[str] | None = field(default=None, metadata=OPTIONAL)
    variants: list[str] | None = field(default=None, metadata=OPTIONAL)


@dataclass(frozen=True)
class DatasetProblem:
    dataset: int
    path: str
    message: str
    skipped: bool

    def __str__(self) -> str:
        return f"{self.path} {self.message}{' (skipped)' if self.skipped else ''}"


@dataclass(frozen=True)
class BucketCount:
    bucket: tuple[int, int]
    items: int


@dataclass
class Inspection:
    layouts: list[str]
    notes: list[str]
    items: list[InspectedItem]
    problems: list[DatasetProblem]
    buckets: list[BucketCount]
    """The fullest first."""
    contact_sheet: str | None
    page: str | None = field(default=None, metadata=OPTIONAL)
    caption_files: list[str] | None = field(default=None, metadata=OPTIONAL)
    mask_files: list[str] | None = field(default=None, metadata=OPTIONAL)
    refusal: str | None = field(default=None, metadata=OPTIONAL)
    """Why a run would be refused."""


class NoItems(UserError):
    """The dataset has no image to show. `inspection` has the reasons."""

    def __init__(self, message: str, inspection: Inspection) -> None:
        super().__init__(message)
        self.inspection = inspection
