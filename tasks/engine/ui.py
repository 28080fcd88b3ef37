"""A run's events as a log, progress bars and a live artifact in the Prefect UI. None may fail the run."""

from __future__ import annotations

import contextlib
import logging
import re
import time
from collections.abc import Iterator
from typing import cast
from uuid import UUID

import numpy as np
from prefect import get_client, get_run_logger
from prefect.artifacts import create_markdown_artifact, create_progress_artifact, update_progress_artifact
from prefect.client.schemas.actions import ArtifactUpdate
from prefect.exceptions import MissingContextError

from ...configs.redaction import redacted
from ...configs.text import inert
from ...data.images import decode_image, thumbnail_url
from ...store.events import Checkpoint, Event, Note, Preview, Progress, StageChange, Step
from ...store.folder import Folder
from ..reporting import charts
from ..reporting.curve import LossCurve
from ..reporting.model_card import code
from ..workers.process import worker_log

_BAR_SECONDS = 3
_ARTIFACT_SECONDS = 15
_LOG_SECONDS = 30
_OUTAGE_SECONDS = 300  # while the server is down each call takes seconds


def artifact_key(recipe_name: str, subject: str) -> str:
    return f"{re.sub(r'[^a-z0-9]+', '-', recipe_name.lower()).strip('-') or 'safelight'}-{subject}"


def _log(level: int, message: str) -> None:
    with contextlib.suppress(MissingContextError):  # outside a run, or on another thread
        get_run_logger().log(level, "%s", inert(redacted(message)))


class _ToRunLog(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _log(record.levelno, record.getMessage())


worker_log.addHandler(_ToRunLog())


class _Throttle:
    def __init__(self, seconds: float) -> None:
        self._seconds, self._next = seconds, time.monotonic() + seconds
        self.has_failed = False

    @property
    def is_due(self) -> bool:
        return time.monotonic() > self._next

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        self.has_failed = True
        with contextlib.suppress(Exception):
            yield
            self.has_failed = False
        self._next = time.monotonic() + (_OUTAGE_SECONDS if self.has_failed else self._seconds)


class _TrainingArtifact:
    """One artifact with the curve and the newest previews, which is replaced as they change."""

    def __init__(self, recipe_name: str) -> None:
        self._key, self._curve = artifact_key(recipe_name, "training"), LossCurve()
        self._throttle = _Throttle(_ARTIFACT_SECONDS)
        self._id: UUID | None = None
        self._step: Step | None = None
        self._preview: Preview | None = None
        self._snapshot: str | None = None

    def hear(self, event: Event) -> None:
        match event:
            case Step():
                self._step = event
                self._curve.add(event)
            case Preview():
                self._preview = event
            case Checkpoint():
                self._snapshot = event.snapshot
        is_urgent = isinstance(event, Preview | StageChange) and not self._throttle.has_failed
        if self._step and (is_urgent or self._throttle.is_due):
            with self._throttle.attempt():
                self._show(self._markdown(self._step))

    def _markdown(self, last: Step) -> str:
        curve = charts.chart_url("Training loss", self._curve.points(40), last.step, kind="png")
        parts = [f"## Step {last.step:,} of {last.steps:,}", f"![Training loss]({curve})"]
        if self._snapshot:
            parts.append(f"The newest file: {code(self._snapshot)}")
        if self._preview:
            folder, name = Folder.of_file(self._preview.picture)
            grid = thumbnail_url(np.asarray(decode_image(folder.read(name), "#ffffff")), 1100)
            parts += [f"### Previews of step {self._preview.step:,}", f"![Previews]({grid})"]
        return "\n\n".join(parts)

    def _show(self, markdown: str) -> None:
        if self._id:
            with get_client(sync_client=True) as client:
                client.update_artifact(self._id, ArtifactUpdate(data=markdown))
        else:
            self._id = cast(UUID, create_markdown_artifact(markdown, self._key, "The loss and the previews"))


class PrefectListener:
    def __init__(self, recipe_name: str) -> None:
        self._training = _TrainingArtifact(recipe_name)
        self._bar: UUID | None = None
        self._bar_throttle, self._logged = _Throttle(_BAR_SECONDS), 0.0

    def __call__(self, event: Event) -> None:
        match event:
            case StageChange(state="running"):
                self._bar, self._bar_throttle, self._logged = None, _Throttle(_BAR_SECONDS), 0.0
            case StageChange():
                _log(logging.INFO, f"{event.stage} {event.state}: {event.reason}")
                if self._bar and event.state == "ran":
                    self._show_bar(100, event.stage)
            case Progress():
                self._progress(event)
            case Step():
                line = f"{event.stage}: {event.step} of {event.steps} loss {event.loss:.4f}"
                self._log_at_times(line, is_last=event.step == event.steps)
            case Note():
                _log(logging.WARNING, f"{event.stage}: {event.message}")
            case Preview():
                _log(logging.INFO, f"Samples at step {event.step:,}: {event.picture}")
            case Checkpoint():
                _log(logging.INFO, f"Saved step {event.step:,}. {event.snapshot or ''}".strip())
        if event.stage == "train":
            self._training.hear(event)

    def _log_at_times(self, line: str, *, is_last: bool) -> None:
        if is_last or time.monotonic() - self._logged > _LOG_SECONDS:
            self._logged = time.monotonic()
            _log(logging.INFO, line)

    def _progress(self, event: Progress) -> None:
        if event.stage != "train" or event.detail:  # a step is logged with its loss
            counts = f"{event.done} of {event.total}"
            if event.is_download:
                counts = f"{event.done // 10**6} of {event.total // 10**6} MB of"
            self._log_at_times(f"{event.stage}: {counts} {event.detail}", is_last=event.done == event.total)
        if self._bar_throttle.is_due and not event.is_download:
            self._show_bar(100 * event.done / event.total, event.stage)

    def _show_bar(self, percent: float, stage: str) -> None:
        with self._bar_throttle.attempt():
            if self._bar:
                update_progress_artifact(self._bar, percent)
            else:
                self._bar = cast(UUID, create_progress_artifact(percent, description=stage))
