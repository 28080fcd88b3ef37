"""References: what tasks take and return."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from ...configs.errors import UserError
from .outcomes import Evaluation, Outcome, StageReport


class Reference(BaseModel, frozen=True):
    """Where a stage's result lies in the store, and what it was made from. It survives JSON."""

    stage: str
    state: str
    """`ran`, `cached` or `skipped`; in a plan, `pending` for `ran`."""
    key: str | None = None
    manifest: str | None = None
    """The result's manifest, as a path within the store."""
    reason: str = ""
    computed: int = 0
    reused: int = 0
    seconds: float = 0.0
    timeline: dict[str, float] = {}
    """Those seconds, by activity."""
    details: dict[str, Any] = {}
    evaluation: Evaluation | None = None
    """From `evaluate` on: the verdict, gates and scores."""
    files: dict[str, str] = {}
    """The locations of things to look at, such as the grid of samples."""
    exports: dict[str, str] = {}
    """From `export`: the location of each format."""
    version: int | None = None
    """From `export`: the number of the version that those files are."""
    published: bool = False
    """From `export`: whether this run made that version."""

    # Private, though part of the JSON.
    lineage: dict[str, str | None] = Field(default={}, repr=False)
    """The manifest of this stage and of each one upstream; None for one that is pending in a plan."""
    summary: dict[str, Any] = Field(default={}, repr=False)
    """The counts and digests of the items, which later stages are keyed on."""
    unsaved: dict[str, Any] = Field(default={}, repr=False, exclude=True)
    """In a plan: the tables of pending stages, as `STAGE/NAME`."""

    def add_to(self, outcome: Outcome) -> None:
        """Copy the evaluation, files and version into a run's outcome."""
        outcome.evaluation = self.evaluation or outcome.evaluation
        outcome.files.update(self.files)
        if self.exports:
            outcome.exports, outcome.version = self.exports, self.version
            outcome.published |= self.published

    def report(self) -> StageReport:
        figures = self.computed, self.reused, self.seconds, self.details
        return StageReport(self.stage, self.state, self.key, self.reason, *figures)


ReferenceLike = Reference | Mapping[str, Any] | str


def _parsed(given: ReferenceLike, stage: str) -> Reference:
    try:
        return (
            Reference.model_validate_json(given)
            if isinstance(given, str)
            else Reference.model_validate(given)
        )
    except ValidationError:
        raise UserError(
            f"{stage} was given a {type(given).__name__} that is no reference. "
            "Pass what the task before it returned, or that reference's JSON."
        ) from None


def merged(stage: str, given: Sequence[ReferenceLike]) -> Reference:
    """All that a stage's references carry downstream. Where two differ, the first counts."""
    references = [_parsed(reference, stage) for reference in given][::-1]
    carried: dict[str, Any] = {
        name: {key: value for reference in references for key, value in getattr(reference, name).items()}
        for name in ("lineage", "summary", "unsaved", "files")
    }
    evaluation = next((r.evaluation for r in reversed(references) if r.evaluation), None)
    if references:
        carried.update(key=references[-1].key, manifest=references[-1].manifest)
    return Reference(stage=stage, state="pending", evaluation=evaluation, **carried)
