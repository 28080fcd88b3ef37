"""The scan stage."""

from __future__ import annotations

from typing import Any

from ..configs.errors import UserError
from ..data.captions import mentions
from ..data.corpus import triggered_captions
from ..data.scan import judge
from ..store.results import Draft
from ..store.tables import table_bytes
from .run import Run
from .stage import Stage, Work

_NOTED = 8


def problem_line(problem: dict[str, Any]) -> str:
    return f"{problem['path']} {problem['message']}{' (skipped)' if problem['skipped'] else ''}"


def problem_notes(problems: list[dict[str, Any]], total: int) -> list[str]:
    """For the first few of `total` problems."""
    notes = [problem_line(problem) for problem in problems[:_NOTED]]
    if total > _NOTED:
        notes.append(f"and {total - _NOTED:,} more; `safelight inspect` lists them all")
    return notes


def check_data(run: Run) -> None:
    """What is judged afresh on every run, since the settings that it depends on are in no key."""
    judge(run.summary, run.sources, run.recipe)
    for token in run.recipe.method.tokens:
        captions = triggered_captions(run.items, run.recipe)
        if not any(mentions(caption, token.token) for caption in captions):
            raise UserError(
                f"method.tokens: no caption has {token.token} in it, so it would learn nothing. "
                f'Put it in the captions, or set captions.trigger = "{token.token}".'
            )


class ScanStage(Stage):
    name = "scan"
    after = ("priors",)

    def inputs(self) -> dict[str, Any]:
        check_data(self.run)
        return {name: self.run.summary[name] for name in ("rules", "files", "images", "captions")}

    def outlook(self) -> Work:
        scan = self.run.scan
        layouts = ", ".join(dict.fromkeys(dataset["layout"] for dataset in scan.summary["datasets"]))
        return Work(
            scan.opened, len(scan.items) - scan.opened, f"{len(scan.items):,} items, layout: {layouts}"
        )

    def build(self, draft: Draft) -> Work:
        scan = self.run.scan
        (draft.folder / "items.arrow").write_bytes(table_bytes(scan.items))
        (draft.folder / "problems.arrow").write_bytes(table_bytes(scan.problems))
        worst = scan.problems.sort_by([("skipped", "descending")]).slice(0, _NOTED)
        draft.info["notes"] = problem_notes(worst.to_pylist(), len(scan.problems))
        return self.outlook()
