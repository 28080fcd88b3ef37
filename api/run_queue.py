"""A folder's queue of runs. Prefect keeps it, as scheduled flow runs with one tag.

Each has its frozen recipe as its parameter, and a record in the store, by which `runs` and `stop` know it.
A process of its own works through them, so that closing the app ends neither a run nor the queue.
"""

from __future__ import annotations

import os
import socket
import subprocess
import tempfile
import threading
import time
from pathlib import Path
from typing import IO

from filelock import FileLock, Timeout
from prefect import get_client
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.objects import FlowRun, StateType
from prefect.client.schemas.sorting import FlowRunSort
from prefect.states import Scheduled

from ..configs import Recipe
from ..configs.redaction import redacted
from ..flows._finetune import finetune
from ..flows.selection import chosen_stages
from ..store.keys import key_of
from ..store.local_cache import cache_home
from ..tasks.engine.session import Session
from ..tasks.workers.process import start_python, tail
from .run import StoredRun, stored_runs
from .running import EVERYTHING, Selection, new_journal

BEGUN = StateType.PENDING, StateType.RUNNING
_ARRIVAL_SECONDS = 30  # between a run's record and its flow run


def _tag(queue: str) -> str:
    return f"safelight-queue-{queue}"


def flow_runs(queue: str, *states: StateType) -> list[FlowRun]:
    """The oldest first."""
    chosen = FlowRunFilter.model_validate(
        {"tags": {"all_": [_tag(queue)]}, "state": {"type": {"any_": list(states)}}}
    )
    with get_client(sync_client=True) as client:
        return client.read_flow_runs(flow_run_filter=chosen, sort=FlowRunSort.EXPECTED_START_TIME_ASC)


def runner_lock(queue: str) -> FileLock:
    (folder := cache_home() / "queues").mkdir(parents=True, exist_ok=True)
    return FileLock(folder / f"{queue}.lock")


class Queue:
    """It needs a Prefect server, and a call of `tend` now and then."""

    def __init__(self, folder: Path) -> None:
        self._name = key_of([socket.gethostname(), str(folder)])[:16]
        self._folder, self._env = folder, dict(os.environ)  # as yet without any block's credentials
        self._runner: subprocess.Popen[bytes] | None = None
        self._log: IO[bytes]
        self._lock = threading.Lock()
        self._kept: tuple[float, set[str]] = 0, set()
        """When Prefect was last asked, and the records of the runs that it then had."""
        self.trouble: str | None = None
        """Why the queue stands still."""

    def add(self, recipe: Recipe, location: str, selection: Selection = EVERYTHING) -> StoredRun:
        """If the very same run is waiting or running, that is returned."""
        until, force = selection.until, list(selection.force)
        # Checked now, so that a mistake does not wait for its turn.
        chosen_stages(Session(recipe, planning=True).recipe, until, None, force)
        with self._lock:
            store, journal = new_journal(recipe)
            record = journal.record
            record.until = until
            for run in stored_runs(recipe):
                if run.is_live and (run.record.recipe, run.record.until) == (record.recipe, until):
                    return run
            journal.wait_in(self._name)
            run = StoredRun(recipe, store, journal.file, record)
            try:
                with get_client(sync_client=True) as client:
                    client.create_flow_run(
                        finetune,
                        parameters={"recipe": record.recipe, "until": until, "force": force},
                        context={"file": journal.file, "history": record.name, "location": location},
                        tags=[_tag(self._name)],
                        state=Scheduled(),
                    )
            except BaseException:
                run.ask_to_stop()
                raise
        self.tend()
        return run

    def tend(self) -> None:
        """Start the queue's process if there is work and none is at it."""
        asked, found = time.time(), flow_runs(self._name, StateType.SCHEDULED, *BEGUN)
        with self._lock:
            self._kept = asked, {each.context["file"] for each in found}
            if self._runner:
                if (status := self._runner.poll()) is None:
                    return
                with self._log as log:
                    cause = redacted(tail(log)).strip().rpartition("\n")[2]
                self._runner = None
                self.trouble = f"The queue's process has failed: {cause}" if status and cause else None
            if found and not self._has_runner():
                self._log = tempfile.TemporaryFile()  # noqa: SIM115
                quiet = {"stdout": subprocess.DEVNULL, "stderr": self._log}
                self._runner = start_python(
                    "safelight.api.queue_runner", self._name, env=self._env, cwd=self._folder, **quiet
                )

    def _has_runner(self) -> bool:
        """One that an earlier app has started."""
        try:
            with runner_lock(self._name).acquire(blocking=False):
                return False
        except Timeout:
            return True

    def checked(self, run: StoredRun) -> StoredRun:
        """One that was cancelled or deleted in Prefect must not look queued for ever."""
        asked, files = self._kept
        is_lost = run.file not in files and run.record.heartbeat < asked - _ARRIVAL_SECONDS
        if run.record.queue == self._name and is_lost and run.refreshed().record.queue:
            run.ask_to_stop()
        return run
