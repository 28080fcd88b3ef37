"""The commands that show or use what a run has made: `export`, `sample`, `report` and `compare`."""

from __future__ import annotations

import math
import re
import webbrowser
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal, TypeVar

from ...api import comparing, reports, sampling
from ...api.checkpoints import export_checkpoint, run_with_checkpoints
from ...api.opening import Reporter, opened
from ...configs.errors import UserError, some
from ...configs.shell import Invocation
from ..output.answers import Answer
from ..output.display import Display
from ..output.terminal import say

Number = TypeVar("Number", int, float)
_MOST_NUMBERS = 16


def _numbers(text: str, kind: Callable[[str], Number], option: str, example: str) -> list[Number]:
    try:
        numbers = list(dict.fromkeys(map(kind, text.replace(",", " ").split())))
    except ValueError:
        numbers = []
    if not (0 < len(numbers) <= _MOST_NUMBERS and all(abs(number) < math.inf for number in numbers)):
        raise UserError(
            f"{option}: give up to {_MOST_NUMBERS} numbers with commas between, such as {example}."
        )
    return numbers


def _steps(text: str | None) -> list[int] | Literal["all"] | None:
    if text is None:
        return None
    return "all" if text == "all" else _numbers(text, int, "--checkpoint", "200,400, or all")


def _size(text: str) -> tuple[int, int]:
    if not (found := re.fullmatch(r"(\d{1,5})(?:\s*[x×*,]\s*(\d{1,5}))?", text.strip().lower())):
        raise UserError("--size: give the width and the height, as in 832x1216.")
    return int(found[1]), int(found[2] or found[1])


def export(
    location: str, overrides: Sequence[str], step: int | None, run_id: str | None, out: str, answer: Answer
) -> None:
    with opened(location, overrides) as recipe, Display("export") as display:
        run = run_with_checkpoints(recipe, run_id, Reporter(display, "export"))
        exported = export_checkpoint(run, step, out, display)
    answer.give(exported)
    say(f"Wrote step {exported.checkpoint:,} to {', '.join([exported.file, *exported.others])}")
    if not exported.checked:
        say("As the run is still going, the file was not reloaded and compared.", "dim")


def sample(
    location: str,
    overrides: Sequence[str],
    answer: Answer,
    *,
    prompts: Sequence[str],
    out: Path,
    seeds: Sequence[str],
    negative: str | None,
    size: str | None,
    steps: int | None,
    guidance: float | None,
    control: str | None,
    references: Sequence[str],
    checkpoints: str | None,
    strengths: str | None,
    run_id: str | None,
) -> None:
    with Display("sample") as display:
        made = sampling.sample(
            location,
            prompts,
            out,
            seeds=_numbers(",".join(seeds), int, "--seed", "1,2,3") if seeds else [0],
            negative=negative,
            size=None if size is None else _size(size),
            steps=steps,
            guidance=guidance,
            control=control,
            references=references,
            checkpoints=_steps(checkpoints),
            strengths=None if strengths is None else _numbers(strengths, float, "--strength", "0.6,1"),
            run=run_id,
            set=overrides,
            listener=display,
        )
    answer.give(made)
    names = [Path(picture.file).name for picture in made.pictures]
    say(f"Wrote {out}" + (f", and beside it {some(names, 4)}" if len(names) > 1 else ""))


def report(
    location: str,
    overrides: Sequence[str],
    copy: Path | None,
    run_id: str | None,
    browse: bool,
    answer: Answer,
) -> None:
    with opened(location, overrides) as recipe:
        found = reports.report(recipe, copy, run_id, Invocation.of(location, overrides))
    answer.give(found)
    if not found.of_last_run:
        say("The last run has no report, so this is that of an earlier one.", "yellow")
    say(found.report)
    if browse:
        webbrowser.open(Path(found.report).as_uri())


def compare(
    locations: Sequence[str],
    overrides: Sequence[str],
    versions: str | None,
    sweep: bool,
    checkpoints: str | None,
    run_ids: Sequence[str],
    page: Path,
    answer: Answer,
) -> None:
    with Display("compare") as display:
        made = comparing.compare(
            locations,
            page,
            overrides=overrides,
            versions=versions,
            sweep=sweep,
            checkpoints=_steps(checkpoints),
            run_ids=run_ids,
            listener=display,
        )
    answer.give(made)
    say(f"Wrote {page}, with {some([column.title for column in made.runs], 6, '; ')}.")
