"""A run's hand on its own record and event log, and its view of the recipe's earlier runs."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from ..configs.errors import SafelightError, is_stop
from ..configs.recipe import Recipe
from .background import heartbeat
from .event_log import EventWriter
from .events import Checkpoint, Event, Note, Progress, Step
from .failures import message_of
from .keys import checksummed
from .leases import this_host
from .results import Result, Store, new_generation
from .run_records import (
    HEARTBEAT_SECONDS,
    Forced,
    RunError,
    RunRecord,
    StageEntry,
    Stages,
    attachment,
    log_of,
    records,
    runs_folder,
)

STOP_REQUEST, OUTCOME, REPORT = ".stop", ".outcome", ".html"
"""The suffixes of a record's attachments."""
_LOCAL_FLUSH_SECONDS, _REMOTE_FLUSH_SECONDS = 0.3, 1.0
_PROGRESS_SECONDS = 1.0


class Journal:
    """It writes only inside `recording`, or to `enqueue` a run for another process."""

    def __init__(self, store: Store, history: str, recipe: Recipe | None = None, file: str = "") -> None:
        """`file` is that of a run which another process has enqueued."""
        self._store, self._folder = store, runs_folder(history)
        self.file = file or f"{self._folder}/{new_generation()}.json"
        frozen = recipe.model_dump(mode="json", exclude_unset=True) if recipe else None
        self.record = RunRecord(
            name=history, memos=[], read=[], recipe=frozen, host=this_host(), pid=os.getpid()
        )
        self.stop = threading.Event()
        """Set once the run has been asked to stop."""
        self._log = EventWriter(store.folder, log_of(self.file))
        self._last_progress = Progress(0, 0)
        self._is_recording = self._has_news = False
        self._lock = threading.Lock()

    # Earlier runs.

    def _begun(self) -> Iterator[RunRecord]:
        found = records(self._store, self._folder)
        return (record for file, record in found if record.stages and file != self.file)

    def earlier(self) -> Iterator[Stages]:
        """The stages' entries of each earlier run, the newest first."""
        return (record.stages for record in self._begun())

    def previous(self, stage: str) -> StageEntry | None:
        """The stage's entry in the last earlier run that reached it."""
        return next((stages[stage] for stages in self.earlier() if stage in stages), None)

    def has_just_finished(self, job: str) -> bool:
        """Whether the last run did that job to its end. Release 0.1 named none, so any counts."""
        last = next(self._begun(), None)
        return bool(last and last.job in (None, job) and all(entry.done for entry in last.stages.values()))

    # This run.

    def begin(self, stage: str, key: str, inputs: Mapping[str, Any], gc_roots: Sequence[str]) -> None:
        """`gc_roots` are the folders where the stage keeps unfinished work."""
        with self._lock:
            self.record.stages[stage] = StageEntry(
                key=key, inputs=dict(inputs), claims=list(gc_roots), done=False
            )
        self.write()

    def finish(self, stage: str) -> None:
        self.record.stages[stage].done = True
        self.write()

    def keep(self, result: Result) -> None:
        """Record that this run reads a result which another one made."""
        with self._lock:
            self.record.stages[result.kind] = StageEntry(
                key=result.key, inputs=result.inputs, claims=[], done=True
            )

    def note_read(self, digests: Iterable[str]) -> None:
        self.record.read = sorted({*(self.record.read or ()), *digests})

    def force(self, stages: Collection[str], generation: str) -> str:
        """Record that the stages are forced, and return the oldest generation that counts for them.

        If the last run forced the same ones and was cut short, that is its generation, so that this resumes.
        """
        last = next(self._begun(), None)
        if last and last.forced and last.forced.stages == sorted(stages):
            done = {stage: entry.done for stage, entry in last.stages.items()}
            if not all(done.values()) and not all(map(done.get, stages)):
                generation = last.forced.generation
        self.record.forced = Forced(stages=sorted(stages), generation=generation)
        return generation

    def attach(self, suffix: str, data: bytes) -> str:
        """Write a file that stays for as long as this run's record. Returns its location."""
        self._store.folder.write(name := attachment(self.file, suffix), data)
        return self._store.folder.location(name)

    def log(self, event: Event) -> None:
        if not self._is_recording:
            return
        self.wait_for(event.message if isinstance(event, Note) and event.level == "waiting" else None)
        if isinstance(event, Step | Checkpoint):
            self.record.step = max(self.record.step, event.step)
        elif isinstance(event, Progress):
            last = self._last_progress
            is_like_last = (last.stage, last.total, last.detail) == (event.stage, event.total, event.detail)
            if is_like_last and event.done < event.total and event.time - last.time < _PROGRESS_SECONDS:
                return
            self._last_progress = event
        self._log.append(event)

    def wait_for(self, what: str | None) -> None:
        """The run counts as queued while it waits."""
        self._has_news |= what != self.record.waiting_for
        self.record.waiting_for = what

    def write(self) -> None:
        if self._is_recording:
            self._save()

    def _save(self) -> None:
        with self._lock:
            self.record.heartbeat, self.record.events = time.time(), self._log.written
            self._store.folder.write(self.file, checksummed(self.record.model_dump(mode="json")))

    def enqueue(self, pid: int) -> None:
        """Write the record of a run that another process is about to take up."""
        self.record.pid, self.record.waiting_for = pid, "Its process is starting."
        self._save()

    def wait_in(self, queue: str) -> None:
        """Write the record of a run that Prefect keeps until its turn."""
        self.record.queue, self.record.waiting_for = queue, "It waits for its turn in the queue."
        self._save()

    def _keep_up(self) -> None:
        """Flush the log, look for a request to stop, and show that the run is alive."""
        self._log.flush()
        record = self.record
        if not self.stop.is_set() and self._store.folder.stat(attachment(self.file, STOP_REQUEST)):
            self.stop.set()
            if record.waiting_for and not self._log.written:  # its turn may be hours away
                record.ending, record.ended, self._has_news = "stopped", True, True
        if self._has_news or time.time() - record.heartbeat > HEARTBEAT_SECONDS:
            self._has_news = False
            self._save()

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """The run lasts as long as the outermost of these, and ends as that does."""
        if self._is_recording:
            yield
            return
        self._save()
        self._is_recording, record = True, self.record
        seconds = _LOCAL_FLUSH_SECONDS if self._store.folder.is_local else _REMOTE_FLUSH_SECONDS
        try:
            with heartbeat(self._keep_up, seconds):
                yield
            record.ending = "done"
        except BaseException as error:
            record.ending = "stopped" if is_stop(error) else "failed"
            kind = type(error) if isinstance(error, SafelightError) else SafelightError
            record.error = RunError(kind=kind.__name__, message=message_of(error))
            raise
        finally:
            self._is_recording, record.waiting_for = False, None
            # The log first, as its readers end with the record. Neither may hide the run's own error.
            with contextlib.suppress(Exception):
                self._log.flush()
            record.ended = True
            with contextlib.suppress(Exception):
                self._save()
