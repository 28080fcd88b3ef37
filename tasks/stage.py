"""What a stage is, and the one decision that both a plan and a run make about it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar

from ..configs.errors import some
from ..store.keys import changes, key_of
from ..store.results import Draft, Result
from .outcomes import StageReport
from .run import Run


@dataclass(frozen=True)
class Work:
    """What a stage has done, or would do."""

    computed: int = 0
    reused: int = 0
    remark: str = ""
    details: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Decision:
    key: str
    inputs: dict[str, Any]
    result: Result | None
    """Set if the store has a whole one."""
    reason: str
    """Why the stage has to run; empty if it does not."""

    def cached_work(self) -> Work:
        assert self.result
        info = self.result.info
        if self.reason:  # only its copies outside the store are lacking
            return Work(info["items"], 0)
        details = {name: value for name, value in info["details"].items() if name != "bytes"}
        return Work(0, info["items"], "unchanged", details)

    def report(self, name: str, state: str, work: Work, seconds: float = 0) -> StageReport:
        reason = "; ".join(filter(None, [self.reason, work.remark]))
        return StageReport(name, state, self.key, reason, work.computed, work.reused, seconds, work.details)


class Stage(ABC):
    name: ClassVar[str]
    after: ClassVar[tuple[str, ...]] = ()

    def __init__(self, run: Run) -> None:
        self.run, self.recipe, self.store = run, run.recipe, run.store
        self.since = run.since(self.name)

    def reason_to_skip(self) -> str | None:
        return None

    @abstractmethod
    def inputs(self) -> dict[str, Any]:
        """Everything that shapes the result, and nothing else. The names are shown to the user."""

    def claims(self) -> list[str]:
        """The folders in the store where the stage keeps work before it has a result."""
        return []

    def lease_name(self, key: str) -> str:
        """Runs that name the same lease take turns."""
        return f"{self.name}-{key}"

    @abstractmethod
    def outlook(self) -> Work:
        """What `build` would do, found without torch and without writing."""

    @abstractmethod
    def build(self, draft: Draft) -> Work: ...

    def undelivered(self, result: Result) -> str | None:
        """What is wrong with the result's copies outside the store."""
        return None

    def deliver(self, result: Result) -> None:  # noqa: B027
        """Bring the result's copies outside the store up to date."""

    def corrections(self, result: Result) -> list[str]:
        """What this release would do differently from the one that made a cached result."""
        return []

    def note_corrections(self, result: Result) -> None:
        if found := self.corrections(result):
            self.run.note(
                f"This result is from an earlier release, and is kept. Since then: {'; '.join(found)}. "
                f"`--force {self.name}` applies that."
            )

    def review(self, result: Result) -> None:
        """Called on every run, whether the result is new or cached."""
        for note in result.info.get("notes", ()):
            self.run.note(note)

    def decide(self) -> Decision:
        inputs = self.inputs()
        key = key_of([self.name, inputs])
        result = self.store.latest(self.name, key)
        if self.since and not (result and result.generation >= self.since):
            return Decision(key, inputs, None, "forced")
        if result is None:
            return Decision(key, inputs, None, self._why_missing(key, inputs))
        if damage := self.store.damage(result):
            return Decision(key, inputs, None, some(damage, 3))
        return Decision(key, inputs, result, self.undelivered(result) or "")

    def _why_missing(self, key: str, inputs: dict[str, Any]) -> str:
        previous = self.run.journal.previous(self.name)
        if previous is None:
            return "first run"
        if previous["key"] == key and previous["done"]:
            return "its result is no longer in the store"
        if previous["key"] == key:
            return "the last run did not finish"
        return some(changes(previous["inputs"], inputs), 4) or "its inputs changed"
