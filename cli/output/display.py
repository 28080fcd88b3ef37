"""The live view of some work's events: a bar, the loss as a curve, and the newest previews and file."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Iterable
from statistics import fmean

from rich import progress as bars
from rich.console import RenderableType

from ...api.values import (
    Checkpoint,
    Event,
    LossCurve,
    Note,
    Preview,
    Progress,
    RateMeter,
    StageChange,
    Step,
    heartbeat,
)
from ...configs.units import size_text, time_text
from .terminal import err, plain, say

_LOG_SECONDS, _SILENT_SECONDS = 15, 25
_CURVE_WIDTH, _RECENT_STEPS = 40, 20


def sparkline(values: list[float]) -> str:
    levels = "▁▂▃▄▅▆▇█" if err.encoding.startswith("utf") else "_.-=*#"
    values = list(filter(math.isfinite, values))
    low, high = min(values, default=0), max(values, default=0)
    return "".join(levels[round((value - low) / ((high - low) or 1) * (len(levels) - 1))] for value in values)


class _Bars(bars.Progress):
    def __init__(self, lines_below: Callable[[], Iterable[RenderableType]]) -> None:
        self._lines_below = lines_below
        super().__init__(
            bars.SpinnerColumn(),
            bars.TextColumn("{task.description:<8}"),
            bars.BarColumn(20),
            bars.TimeElapsedColumn(),
            bars.TextColumn("{task.fields[status]}", markup=False),
            console=err,
            transient=True,
            disable=not err.is_terminal,
            redirect_stdout=False,
            refresh_per_second=4,
        )

    def get_renderables(self) -> Iterable[RenderableType]:
        yield from super().get_renderables()
        yield from self._lines_below()


class Display:
    """A listener. On a terminal it draws in place, and elsewhere prints a line now and then, to stderr."""

    def __init__(self, activity: str = "") -> None:
        """`activity` is shown until the first stage begins."""
        self._curve, self._recent, self._places = LossCurve(), list[float](), dict[str, str]()
        self._bars = _Bars(self._training_lines)
        self._bar: bars.TaskID | None = None
        self._meter = RateMeter()
        self._logged = self._began = 0.0
        self._stage, self._status = "", ""
        self._running = contextlib.ExitStack()
        if activity:
            self._begin(activity)

    def __enter__(self) -> Display:
        self._running.enter_context(self._bars if err.is_terminal else heartbeat(self._break_silence, 1))
        return self

    def __exit__(self, *_: object) -> None:
        self._running.close()

    def __call__(self, event: Event) -> None:
        match event:
            case StageChange(state="running"):
                self._begin(event.stage)
            case StageChange(state="ran"):
                self._recent = []
                say(f"{event.stage}: done in {time_text(event.seconds)}", "dim", err)
            case Progress():
                self._show_progress(event)
            case Step():
                self._curve.add(event)
                self._recent = [*self._recent, event.loss][-_RECENT_STEPS:]
            case Preview():
                self._show_place("previews", event.picture, f"Samples at step {event.step:,}")
            case Checkpoint() if event.snapshot:
                self._show_place("file", event.snapshot, f"The file of step {event.step:,}")
            case Note(level="alert"):
                say(f"\nWARNING: {event.message}\n", "bold red", err)
            case Note():
                say(f"{event.stage}: {event.message}".replace("\n", "\\n"), "yellow", err)

    def _begin(self, stage: str) -> None:
        if self._bar is not None:
            self._bars.remove_task(self._bar)
        self._bar = self._bars.add_task(stage, total=None, status="")
        self._meter, self._stage, self._status = RateMeter(), stage, ""
        self._logged = self._began = time.monotonic()

    def _break_silence(self) -> None:
        """In a log, loading a model or waiting for a server would look like a hang."""
        if self._stage and (now := time.monotonic()) - self._logged > _SILENT_SECONDS:
            self._logged = now
            say(
                f"{self._stage}: at work for {time_text(now - self._began)}  {self._status}".strip(),
                console=err,
            )

    def _show_place(self, label: str, location: str, sentence: str) -> None:
        self._places = {**self._places, label: location}  # a new one, as another thread draws the old
        if not err.is_terminal:
            say(f"train: {sentence}: {location}", console=err)

    def _loss(self) -> str:
        if not (recent := self._recent):
            return ""
        return f"{fmean(recent):.4f}  {sparkline([loss for _, loss in self._curve.points(_CURVE_WIDTH)])}"

    def _training_lines(self) -> Iterable[RenderableType]:
        for label, text in {"loss": self._loss(), **self._places}.items():
            if text:
                yield plain(f"  {label:<9}", "dim") + plain(text, "cyan" if label == "loss" else "")

    def _show_progress(self, event: Progress) -> None:
        done, total = event.done, event.total
        rate = self._meter.rate(event.detail if event.is_download else "", done, time.monotonic())
        if event.is_download:
            parts, detail = [f"{size_text(done)} of {size_text(total)}"], event.detail.partition("/")[0]
            pace = rate and f"{size_text(rate)}/s"
        else:
            parts, detail = [f"{done:,}/{total:,}"], event.detail
            pace = rate and (f"{rate:,.1f}/s" if rate >= 1 else f"{1 / rate:.1f} s each")
        if rate:
            parts += [str(pace), f"{time_text((total - done) / rate)} left"]
        now, status = time.monotonic(), "  ".join([*parts, plain(detail).plain]).strip()
        self._status = status if done < total else ""
        if self._bar is not None:
            self._bars.update(self._bar, completed=done, total=total, status=status)
        if not err.is_terminal and now - self._logged > _LOG_SECONDS:
            self._logged, loss = now, self._loss()
            say(f"{event.stage}: {status}" + (f"  loss {loss}" if loss else ""), console=err)
