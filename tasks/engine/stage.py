"""What a stage is, and the one decision that both a plan and a run make about it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar

import pyarrow as pa
import pyarrow.compute as pc

from ...configs.errors import some
from ...configs.recipe import Recipe
from ...store.keys import changes, key_of
from ...store.leases import Lease
from ...store.results import Draft, Result
from .context import StageContext
from .references import Reference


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
    """The stored result, if it is intact."""
    reason: str
    """Why the stage has to run; empty if it does not."""

    def cached_work(self) -> Work:
        assert self.result
        info = self.result.info
        if self.reason:  # only its copies outside the store are lacking
            return Work(info["items"], 0)
        details = {name: value for name, value in info["details"].items() if name != "bytes"}
        return Work(0, info["items"], "unchanged", details)


class Stage(ABC):
    """One object serves one attempt. The runner calls `prepare`, `decide`, `build` and `publish` in turn."""

    name: ClassVar[str]
    """The stage's name in the store and on the command line."""
    task: ClassVar[str]
    """The name of its public task."""
    activity: ClassVar[str] = "scanning"
    """What the timeline counts its time as, where nothing says otherwise."""
    reads: ClassVar[tuple[str, ...]] = ()
    """The stages that its references have to lead to, unless the recipe skips them."""
    slot: ClassVar[str] = ""
    """The stage whose result its own replaces downstream."""

    def __init__(self, context: StageContext) -> None:
        self.context, self.recipe, self.store = context, context.recipe, context.store

    @staticmethod
    def is_listed(recipe: Recipe) -> bool:
        """Whether the recipe's outcome has a row for it."""
        return True

    def skip_reason(self) -> str | None:
        return None

    def prepare(self) -> None:
        """Do the scanning, downloading or judging that the key depends on."""
        self.context = self.context.with_weights()

    @abstractmethod
    def inputs(self) -> dict[str, Any]:
        """Everything that shapes the result, and nothing else. The names are shown to the user."""

    def spelled_inputs(self) -> dict[str, Any] | None:
        """The inputs as release 0.1 keyed them, if that differs. A result under that key is used too."""
        return None

    def changes_since(self, result: Result) -> list[str]:
        """How a result that a later stage was handed differs from what this recipe and model would give."""
        self.prepare()
        return changes(result.inputs, self.spelled_inputs() or self.inputs()) and changes(
            result.inputs, self.inputs()
        )

    def gc_roots(self) -> list[str]:
        """The folders in the store where the stage keeps work before it has a result."""
        return []

    def lease(self, key: str) -> Lease:
        """Runs with the same lease take turns."""
        return Lease(self.store.folder, f"{self.name}-{key}")

    @abstractmethod
    def estimate(self) -> Work:
        """What `build` would do, found without torch and without writing."""

    def keyless_details(self) -> dict[str, Any]:
        """What a plan can show of the stage while its key is still open."""
        return {}

    @abstractmethod
    def build(self, draft: Draft) -> Work: ...

    def outdated(self, result: Result) -> str | None:
        """Why a result has to be made again under the same key."""
        return None

    def unpublished(self, result: Result) -> str | None:
        """What is wrong with the result's copies outside the store."""
        return None

    def on_skip(self) -> None:  # noqa: B027
        """What a run does in place of a skipped stage."""

    def publish(self, result: Result) -> None:  # noqa: B027
        """Bring the result's copies outside the store up to date."""

    def show(self, result: Result) -> None:  # noqa: B027
        """Refresh the copies that are only there to be looked at. Every run does, and it is no work."""

    def corrections(self, result: Result) -> list[str]:
        """What this release would do differently from the one that made a cached result."""
        return []

    def correction_notes(self, result: Result) -> list[str]:
        found = "; ".join(self.corrections(result))
        note = f"This result is from an earlier release, and is kept. Since then: {found}. "
        return [f"{note}`--force {self.name}` applies that."] if found else []

    def notes(self, result: Result) -> list[str]:
        """What every run says of the result, new or cached."""
        return result.info.get("notes", [])

    def outputs(self, result: Result | None) -> dict[str, Any]:
        """Further fields of the stage's reference. A plan has no result for a pending stage."""
        return {}

    def skipped(self, reason: str) -> Reference:
        fields = {"state": "skipped", "reason": reason, "key": None, "manifest": None}
        return self.context.upstream.model_copy(update=fields)

    def reference(
        self, state: str, decision: Decision | None, work: Work, result: Result | None
    ) -> Reference:
        upstream, manifest = self.context.upstream, result and result.manifest
        fields = {
            "state": state,
            "key": decision and decision.key,
            "manifest": manifest,
            "reason": "; ".join(filter(None, [decision.reason if decision else "", work.remark])),
            "computed": work.computed,
            "reused": work.reused,
            "details": work.details,
            "lineage": {**upstream.lineage, self.slot or self.name: manifest},
        }
        return upstream.model_copy(update=fields | self.outputs(result))

    def decide(self) -> Decision:
        inputs = self.inputs()
        key = key_of([self.name, inputs])
        result = self.store.latest(self.name, key)
        if not result and (spelled := self.spelled_inputs()) not in (None, inputs):
            result = self.store.latest(self.name, key_of([self.name, spelled]))
            key, inputs = (result.key, result.inputs) if result else (key, inputs)
        if (oldest := self.context.min_generation) and not (result and result.generation >= oldest):
            return Decision(key, inputs, None, "forced")
        if result is None:
            return Decision(key, inputs, None, self._why_missing(key, inputs))
        if damage := self.store.damage(result):
            return Decision(key, inputs, None, some(list(map(str, damage)), 3))
        if reason := self.outdated(result):
            return Decision(key, inputs, None, reason)
        return Decision(key, inputs, result, self.unpublished(result) or "")

    def _why_missing(self, key: str, inputs: dict[str, Any]) -> str:
        previous = self.context.session.journal.previous(self.name)
        if previous is None:
            return "first run"
        if previous.key == key and previous.done:
            return "its result is no longer in the store"
        if previous.key == key:
            return "the last run did not finish"
        return some(changes(previous.inputs, inputs), 4) or "its inputs changed"


class ItemsStage(Stage):
    """An optional stage that changes the items. Downstream, its result stands for the scan's."""

    reads = ("scan",)
    slot = "scan"

    def skipped(self, reason: str) -> Reference:
        return self.context.upstream.model_copy(update={"state": "skipped", "reason": reason})

    def _sides(self) -> dict[str, Any]:
        """The settings by which the scan has held images out, if it has. The items carry its decision."""
        sides = self.context.summary.get("rules", {}).get("validation")
        return {"validation": sides} if sides else {}

    def _items_inputs(self) -> dict[str, Any]:
        """The scan counts too, as its problems are passed on."""
        summary = self.context.summary
        return {"items": summary["files"], "scan": summary.get("scan"), **self._sides()}

    def spelled_inputs(self) -> dict[str, Any] | None:
        """Release 0.2 keyed no `_sides`. Its result counts if it holds out the same images."""
        if not self._sides():
            return None
        inputs = {name: value for name, value in self.inputs().items() if name != "validation"}
        if not (result := self.store.latest(self.name, key_of([self.name, inputs]))) or self.store.damage(
            result
        ):
            return None
        stored, items = self.store.table(result, "items.arrow"), self.context.items()
        if "held_out" not in stored.column_names:
            return None
        rows = pc.index_in(stored["image"], items["image"].combine_chunks())
        return inputs if stored["held_out"].equals(items["held_out"].take(rows)) else None

    def _own_items(self) -> pa.Table:
        """Without the class images."""
        items = self.context.items()
        return items.filter(pc.invert(items["is_class"])) if pc.any(items["is_class"]).as_py() else items

    def new_items(self, result: Result | None, *, is_open: bool) -> dict[str, Any]:
        """The `outputs`. Until it has run, a plan has the old items, and `is_open` if they may change."""
        upstream = self.context.upstream
        if not result:
            awaited = [*upstream.summary.get("awaits", ()), *([self.name] if is_open else [])]
            summary = upstream.summary | {"awaits": awaited}
            return {"summary": summary, "lineage": {**upstream.lineage, self.name: None}}
        lineage = {**upstream.lineage, "scan": result.manifest, self.name: result.manifest}
        return {"summary": upstream.summary | result.info["summary"], "unsaved": {}, "lineage": lineage}
