"""What the terminal shows. Users' text is only ever printed as plain `Text`, never as markup."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.filesize import decimal
from rich.progress import BarColumn, Progress, SpinnerColumn, TaskID, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from ...configs.text import inert
from ...store.background import heartbeat
from ...tasks.engine.outcomes import Observer, Outcome, StageReport

out = Console(highlight=False, markup=False, emoji=False)
err = Console(highlight=False, markup=False, emoji=False, stderr=True)

_LOG_SECONDS, _SILENT_SECONDS = 15, 25


def plain(text: object, style: str = "") -> Text:
    """With control characters spelt out, so that a file's name cannot drive the terminal."""
    return Text(inert(text), style)


def say(text: object = "", style: str = "", console: Console = out) -> None:
    console.print(plain(text, style), soft_wrap=True)


def table(heads: Sequence[str], rows: Iterable[Sequence[object]], right: Sequence[str] = ()) -> Table:
    built = Table(box=None, header_style="bold", pad_edge=False)
    for head in heads:
        built.add_column(head, justify="right" if head in right else "left", overflow="fold")
    for row in rows:
        built.add_row(
            *(cell if isinstance(cell, Text) else plain(str(cell).replace("\n", "\\n")) for cell in row)
        )
    return built


def size_text(size: float) -> str:
    return decimal(round(size))


def time_text(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes} min {seconds:02d} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60:02d} min"


class Display(Observer):
    """Bars on a terminal; elsewhere a line now and then. Both go to standard error."""

    def __init__(self) -> None:
        self.outcome: Outcome | None = None
        columns = (SpinnerColumn(), TextColumn("{task.description:<8}"), BarColumn(20), TimeElapsedColumn())
        status = TextColumn("{task.fields[status]}", markup=False)
        self._bars = Progress(
            *columns, status, console=err, transient=True, disable=not err.is_terminal, redirect_stdout=False
        )
        self._bar: TaskID | None = None
        self._start: tuple[float, int, str] | None = None
        self._has_risen = False
        self._logged = self._began = 0.0
        self._stage, self._status = "", ""
        self._running = contextlib.ExitStack()

    def __enter__(self) -> Display:
        self._running.enter_context(self._bars if err.is_terminal else heartbeat(self._break_silence, 1))
        return self

    def __exit__(self, *_: object) -> None:
        self._running.close()

    def _break_silence(self) -> None:
        """In a log, loading a model or waiting for a server would look like a hang."""
        if self._stage and (now := time.monotonic()) - self._logged > _SILENT_SECONDS:
            self._logged = now
            say(
                f"{self._stage}: at work for {time_text(now - self._began)}  {self._status}".strip(),
                console=err,
            )

    def began(self, outcome: Outcome) -> None:
        self.outcome = outcome

    def working(self, stage: str) -> None:
        if self._bar is not None:
            self._bars.remove_task(self._bar)
        self._bar = self._bars.add_task(stage, total=None, status="")
        self._start, self._stage, self._status = None, stage, ""
        self._logged = self._began = time.monotonic()

    def progress(self, stage: str, done: int, total: int, detail: str = "") -> None:
        parts = [f"{done:,}/{total:,}"]
        if rate := self._rate("", done):
            pace = f"{rate:,.1f}/s" if rate >= 1 else f"{1 / rate:.1f} s each"
            parts += [pace, f"{time_text((total - done) / rate)} left"]
        self._show(stage, done, total, [*parts, detail])

    def downloading(self, stage: str, name: str, done: int, total: int) -> None:
        parts = [f"{size_text(done)} of {size_text(total)}"]
        if rate := self._rate(name, done):
            parts += [f"{size_text(rate)}/s", f"{time_text((total - done) / rate)} left"]
        self._show(stage, done, total, [*parts, plain(name.partition("/")[0]).plain])

    def _rate(self, counted: str, done: int) -> float | None:
        """Per second, since the count first rose. Until then models load, and graphs are captured."""
        now = time.monotonic()
        if self._start is None or counted != self._start[2] or done < self._start[1]:
            self._start, self._has_risen = (now, done, counted), False
        elif done > self._start[1] and not self._has_risen:
            self._start, self._has_risen = (now, done, counted), True
        began, first, _ = self._start
        return (done - first) / (now - began) if now > began else None

    def _show(self, stage: str, done: int, total: int, parts: Sequence[str]) -> None:
        now, status = time.monotonic(), "  ".join(filter(None, parts))
        self._status = status if done < total else ""
        if self._bar is not None:
            self._bars.update(self._bar, completed=done, total=total, status=status)
        if not err.is_terminal and now - self._logged > _LOG_SECONDS:
            self._logged = now
            say(f"{stage}: {status}", console=err)

    def note(self, stage: str, message: str) -> None:
        say(f"{stage}: {message}".replace("\n", "\\n"), "yellow", err)

    def alert(self, stage: str, message: str) -> None:
        say(f"\nWARNING: {message}\n", "bold red", err)

    def finished(self, report: StageReport) -> None:
        if report.state == "ran":
            say(f"{report.name}: done in {time_text(report.seconds)}", "dim", err)
