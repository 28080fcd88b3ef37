"""A run as anyone sees it, from any process: all of it is read from the store."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime

from pydantic import TypeAdapter

from ..configs import Recipe, errors
from ..configs.errors import SafelightError, Stale, Stopped, UserError, some
from ..configs.loading import Overrides, RecipeSource
from ..store.event_log import EventReader
from ..store.events import Event, Step
from ..store.journal import OUTCOME, STOP_REQUEST
from ..store.keys import changes, checksummed
from ..store.promotions import history_name
from ..store.results import Result, Store, generation_at
from ..store.run_records import (
    HEARTBEAT_SECONDS,
    RunRecord,
    Status,
    attachment,
    log_of,
    read_record,
    records,
    runs_folder,
)
from ..store.sweeps import last_sweep
from ..tasks.engine.outcomes import Outcome
from .opening import opened

_LIVE = ("queued", "running")
_LOCAL_POLL_SECONDS, _REMOTE_POLL_SECONDS = 0.1, 0.5


class Run:
    """One run of a recipe. `start` and `runs` give these. Each property says how it stands now."""

    def __init__(self, stored: StoredRun) -> None:
        self._stored = stored

    def __repr__(self) -> str:
        return f"<Run {self.id} of {self._stored.recipe.name}: {self.status}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Run) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    @property
    def id(self) -> str:
        return self._stored.id

    @property
    def status(self) -> Status:
        """`queued`, `running`, `stopped`, `failed`, `crashed` or `done`."""
        return self._stored.refreshed().record.status

    @property
    def step(self) -> int:
        """The last step that it has trained."""
        return self._stored.refreshed().step()

    @property
    def steps(self) -> int | None:
        """The length of its training. None until it gets there."""
        return self._stored.refreshed().steps()

    @property
    def checkpoints(self) -> list[int]:
        """The steps of those that are still in the store, rising."""
        return list(self._stored.refreshed().checkpoints())

    def events(self, *, last: int | None = None, follow: bool = True) -> Iterator[Event]:
        """Its events from the start, or only from the `last` few on. With `follow` they end when it does."""
        return self._stored.events(last, follow)

    def stop(self) -> None:
        """Have it save and end, and wait for that. It does nothing to a run that has ended."""
        self._stored.ask_to_stop()
        self._stored.wait()

    def result(self) -> Outcome:
        """Wait for its end. Returns what `finetune` would, or raises its error."""
        return self._stored.wait().outcome()

    def export(self, checkpoint: int, out: str | os.PathLike[str]) -> str:
        """Write the checkpoint of that step to a file, and return its location. Nothing is published."""
        from .checkpoints import export_checkpoint

        with opened(self._stored.recipe):
            return export_checkpoint(self._stored.refreshed(), checkpoint, os.fspath(out)).file


def runs(recipe: RecipeSource, *, set: Overrides = ()) -> list[Run]:
    """The recipe's runs that its store still has, the newest first, however they were started."""
    with opened(recipe, set) as loaded:
        return list(map(Run, stored_runs(loaded)))


@dataclass(frozen=True)
class RunSummary:
    id: str
    status: Status
    step: int
    steps: int | None
    checkpoints: list[int]
    started: str
    """In ISO 8601."""
    error: str | None
    waiting_for: str | None
    flow_run: str | None
    """Prefect's id of it."""


@dataclass
class StoredRun:
    """What `Run` is made of, for the other modules here."""

    recipe: Recipe
    """As it is now. The record has it as it was."""
    store: Store
    file: str
    record: RunRecord

    @property
    def id(self) -> str:
        return self.file.rpartition("/")[2].removesuffix(".json")

    @property
    def name(self) -> str:
        """That of the recipe as it ran, which in a sweep is the variant's."""
        return (self.record.recipe or {}).get("name", self.recipe.name)

    @property
    def started(self) -> datetime:
        return datetime.fromtimestamp(int(self.id.partition("-")[0], 16) / 1e9, UTC)

    @property
    def is_live(self) -> bool:
        return self.record.status in _LIVE

    def changes_since(self, earlier: StoredRun) -> list[str]:
        """Of its settings, as in `steps 300 → 500`."""
        old, new = earlier.record.recipe, self.record.recipe
        return changes(old, new) if old and new else []

    def refreshed(self) -> StoredRun:
        if not self.record.ended:
            self.record = read_record(self.store, self.file) or self.record
        return self

    def _is_over(self) -> bool:
        """Looked at twice, as a run may end, and its process too, just after its record was read."""
        return not self.refreshed().is_live and not self.refreshed().is_live

    def _pause(self) -> None:
        time.sleep(_LOCAL_POLL_SECONDS if self.store.folder.is_local else _REMOTE_POLL_SECONDS)

    def wait(self) -> StoredRun:
        while not self._is_over():
            self._pause()
        return self

    def ask_to_stop(self) -> None:
        if self.refreshed().is_live:
            self.store.folder.write(attachment(self.file, STOP_REQUEST), b"")
            if self.record.queue:  # no process is there to answer. One that starts just now finds the request
                self.record = self.record.model_copy(update={"ended": True, "ending": "stopped"})
                self.store.folder.write(self.file, checksummed(self.record.model_dump(mode="json")))

    def events(self, last: int | None = None, follow: bool = False) -> Iterator[Event]:
        reader = EventReader(self.store.folder, log_of(self.file))
        if last is not None:
            reader.position = self.refreshed().record.events
            for _ in reader.new_events():  # the few since the record was written
                pass
            reader.position = max(0, reader.position - last)
        while True:
            is_over = not follow or self._is_over()
            yield from reader.new_events()
            if is_over:
                return
            self._pause()

    def saved_outcome(self) -> Outcome | None:
        """That of a run which is done, or has failed a gate."""
        try:
            fields = json.loads(self.store.folder.read(attachment(self.file, OUTCOME)))
        except FileNotFoundError:
            return None
        return TypeAdapter(Outcome).validate_python(fields)

    def outcome(self) -> Outcome:
        record = self.record
        if record.status == "done":
            if outcome := self.saved_outcome():
                return outcome
            raise SafelightError(
                f"The store has no outcome of run {self.id}. `start` the recipe again: it is all cached."
            )
        if record.status == "crashed":
            raise SafelightError(
                f"Run {self.id} was killed, or its machine was lost. Start it again to resume."
            )
        message = record.error.message if record.error else errors.RESUMES
        if record.status == "stopped":
            raise Stopped(message)
        kind = getattr(errors, record.error.kind if record.error else "", SafelightError)
        raise Stale(message, "") if kind is Stale else kind(message)

    def training_result(self) -> Result | None:
        entry = self.record.stages.get("train")
        return self.store.latest("train", entry.key) if entry and entry.done else None

    def checkpoints(self) -> dict[int, Result]:
        """By step, rising."""
        record, entry = self.record, self.record.stages.get("train")
        if result := self.training_result():
            kept = (self.store.manifest(each["manifest"]) for each in result.info["checkpoints"])
            return {checkpoint.info["step"]: checkpoint for checkpoint in kept if checkpoint}
        if not (entry and entry.claims and (record.course or not record.host)):
            return {}
        found = self.store.results(entry.claims[0].removeprefix("results/"))
        if course := record.course:
            last = record.step if record.ended else record.steps or 0
            found = [
                checkpoint
                for checkpoint in found
                if checkpoint.key.partition("-")[2] in course.endings
                and checkpoint.generation >= course.oldest
                and checkpoint.info["step"] <= last
            ]
        if not self.is_live and not (record.ended and course):  # a later run may have saved there too
            silence = 0 if record.ended else 2 * HEARTBEAT_SECONDS if course else 60
            end = generation_at(datetime.fromtimestamp(record.heartbeat + silence, UTC))
            found = [checkpoint for checkpoint in found if checkpoint.generation <= end]
        return {checkpoint.info["step"]: checkpoint for checkpoint in found}

    def step(self) -> int:
        if self.record.ending:
            return self.record.step
        logged = (event.step for event in self.events(last=10) if isinstance(event, Step))
        return max([self.record.step, *logged, *self.checkpoints()])

    def steps(self) -> int | None:
        if not self.record.steps and (result := self.training_result()):  # of an earlier release
            return result.info["checkpoints"][-1]["step"]
        return self.record.steps

    def summary(self) -> RunSummary:
        record = self.record
        return RunSummary(
            id=self.id,
            status=record.status,
            step=self.step(),
            steps=self.steps(),
            checkpoints=list(self.checkpoints()),
            started=self.started.isoformat(timespec="seconds"),
            error=record.error.message if record.error and record.ending == "failed" else None,
            waiting_for=record.waiting_for if self.is_live else None,
            flow_run=record.flow_run,
        )


def stored_runs(recipe: Recipe, history: str = "") -> Iterator[StoredRun]:
    """The newest first."""
    if (store := Store(recipe.store)).exists:
        for file, record in records(store, runs_folder(history or history_name(store, recipe))):
            yield StoredRun(recipe, store, file, record)


def runs_with_sweep(recipe: Recipe) -> Iterator[StoredRun]:
    """The recipe's own, and then those of its last sweep."""
    for history in ("", *last_sweep(Store(recipe.store), recipe.history or recipe.name)):
        yield from stored_runs(recipe, history)


def list_runs(recipe: Recipe) -> list[RunSummary]:
    return [run.summary() for run in stored_runs(recipe)]


def named_run(recipe: Recipe, start_of_id: str) -> StoredRun:
    every = list(runs_with_sweep(recipe))
    found = [run for run in every if run.id.startswith(start_of_id)]
    if len(found) != 1:
        how_many = "several runs" if found else "no run"
        fix = f"Choose among {some([run.id for run in found or every], 3)}." if every else "Run it first."
        raise UserError(f"--run: {recipe.name} has {how_many} {start_of_id}. {fix}")
    return found[0]


def stop_runs(recipe: Recipe) -> list[RunSummary]:
    """Stop the recipe's live runs, those of its sweep too, and wait for them. Returns how each has ended."""
    live = [run for run in runs_with_sweep(recipe) if run.is_live]
    for run in live:
        run.ask_to_stop()
    return [run.wait().summary() for run in live]
