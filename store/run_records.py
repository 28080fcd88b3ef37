"""The record of each run: how it stands, and what it has read and made. `gc` keeps what those need."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from .keys import key_of, verified_json
from .leases import has_died, this_host
from .results import Store

Status = Literal["queued", "running", "stopped", "failed", "crashed", "done"]
HEARTBEAT_SECONDS = 5
_SILENT_SECONDS = 45
_LIVE_SECONDS = 600


class StageEntry(BaseModel):
    key: str
    inputs: dict[str, Any]
    claims: list[str]
    """The folders where the stage keeps unfinished work. The first of `train` has its checkpoints."""
    done: bool


Stages = Mapping[str, StageEntry]


class Forced(BaseModel):
    stages: list[str]
    generation: str


class RunError(BaseModel):
    kind: str
    """The name of its class in `configs.errors`."""
    message: str


class Course(BaseModel):
    """Which checkpoints in the train stage's folder are this run's. Runs of other lengths share it."""

    endings: list[str]
    """Those of their keys, one for each phase."""
    oldest: str
    """For a forced run: the first generation that counts."""


class RunRecord(BaseModel):
    """Releases 0.1 and 0.2 wrote the fields up to `forced`, and not all of those."""

    name: str
    """The history that it is filed under."""
    ended: bool = False
    heartbeat: float = 0.0
    stages: dict[str, StageEntry] = {}
    memos: list[str] | None = None
    read: list[str] | None = None
    """The digests of files from outside its datasets, by which `forget` knows what the run may show."""
    job: str | None = None
    forced: Forced | None = None

    ending: Literal["stopped", "failed", "done"] | None = None
    error: RunError | None = None
    waiting_for: str | None = None
    queue: str | None = None
    """The name of the queue in which Prefect keeps it. It has no process until it leaves that."""
    until: str | None = None
    """The stage that it was asked to end with."""
    recipe: dict[str, Any] | None = None
    """As it was when the run began, with its overrides."""
    step: int = 0
    steps: int | None = None
    course: Course | None = None
    events: int = 0
    """The log has at least so many."""
    flow_run: str | None = None
    """Prefect's id of it."""
    host: str = ""
    pid: int = 0

    @property
    def is_live(self) -> bool:
        """Whether it may still write. One on another machine could be cut off only for a while."""
        is_recent = time.time() - self.heartbeat < _LIVE_SECONDS
        return not (self.ended or self.queue) and is_recent and not has_died(self.host, self.pid)

    @property
    def status(self) -> Status:
        if self.ended:
            # Earlier releases did not tell a stop from a failure.
            return self.ending or ("done" if all(entry.done for entry in self.stages.values()) else "stopped")
        if self.queue:
            return "queued"
        is_elsewhere = self.host not in ("", this_host())
        if not self.is_live or (is_elsewhere and time.time() - self.heartbeat > _SILENT_SECONDS):
            return "crashed"
        return "queued" if self.waiting_for else "running"


def runs_folder(history: str) -> str:
    return f"runs/{key_of(history)}"


def attachment(file: str, suffix: str) -> str:
    """The name of a file that stays for as long as the record in `file` does."""
    return file.removesuffix(".json") + suffix


def log_of(file: str) -> str:
    """The folder of a record's events. It lies apart, so that listing the runs does not list those."""
    return "events" + file.removeprefix("runs").removesuffix(".json")


def read_record(store: Store, file: str) -> RunRecord | None:
    """None if it is damaged, or has been collected."""
    try:
        return RunRecord.model_validate(verified_json(store.folder.read(file)))
    except (FileNotFoundError, ValidationError):
        return None


def records(store: Store, under: str = "runs") -> Iterator[tuple[str, RunRecord]]:
    """Each readable record with its file's name, the newest of each recipe first."""
    for file in sorted((name for name in store.folder.walk(under) if name.endswith(".json")), reverse=True):
        if record := read_record(store, file):
            yield file, record
