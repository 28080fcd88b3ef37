"""A task's log and progress bar in the Prefect UI. Neither may fail the run."""

from __future__ import annotations

import contextlib
import logging
import time
from typing import cast
from uuid import UUID

from prefect import get_run_logger
from prefect.artifacts import create_progress_artifact, update_progress_artifact
from prefect.exceptions import MissingContextError

from ...configs.text import inert
from ..workers.process import worker_log
from ..workers.redaction import redacted
from .outcomes import Observer, Outcome, StageReport

_UPDATE_SECONDS = 3
_LOG_SECONDS = 30


def _log(level: int, message: str, *arguments: object) -> None:
    with contextlib.suppress(MissingContextError):  # outside a run, or on another thread
        get_run_logger().log(level, "%s", inert(redacted(message % arguments)))


class _ToRunLog(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _log(record.levelno, "%s", record.getMessage())


worker_log.addHandler(_ToRunLog())


class UiObserver(Observer):
    """An observer that reports to Prefect, and passes everything on to `inner` too."""

    def __init__(self, inner: Observer) -> None:
        self._inner, self.started = inner, inner.started
        self._bar: UUID | None = None
        self._updated = self._logged = 0.0

    def began(self, outcome: Outcome) -> None:
        self._inner.began(outcome)

    def working(self, stage: str) -> None:
        self._inner.working(stage)
        self._bar, self._updated, self._logged = None, time.monotonic(), 0.0

    def progress(self, stage: str, done: int, total: int, detail: str = "") -> None:
        self._inner.progress(stage, done, total, detail)
        now = time.monotonic()
        if now - self._logged > _LOG_SECONDS or done == total:
            self._logged = now
            _log(logging.INFO, "%s: %d of %d %s", stage, done, total, detail)
        if now - self._updated > _UPDATE_SECONDS:
            self._show(100 * done / total, stage)

    def _show(self, percent: float, stage: str) -> None:
        pause = 300  # while the server is down each call takes seconds, and training would wait for it
        with contextlib.suppress(Exception):
            if self._bar:
                update_progress_artifact(self._bar, percent)
            else:
                self._bar = cast(UUID, create_progress_artifact(percent, description=stage))
            pause = 0
        self._updated = time.monotonic() + pause

    def note(self, stage: str, message: str) -> None:
        self._inner.note(stage, message)
        _log(logging.WARNING, "%s: %s", stage, message)

    def alert(self, stage: str, message: str) -> None:
        self._inner.alert(stage, message)
        _log(logging.WARNING, "%s: %s", stage, message)

    def downloading(self, stage: str, name: str, done: int, total: int) -> None:
        self._inner.downloading(stage, name, done, total)
        if time.monotonic() - self._logged > _LOG_SECONDS or done == total:
            self._logged = time.monotonic()
            _log(logging.INFO, "%s: %d of %d MB of %s", stage, done / 1e6, total / 1e6, name)

    def finished(self, report: StageReport) -> None:
        self._inner.finished(report)
        _log(logging.INFO, "%s %s: %s", report.name, report.state, report.reason)
        if self._bar and report.state == "ran":
            self._show(100, report.name)
        self._bar = None
