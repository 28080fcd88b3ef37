"""The `verify` and `gc` commands."""

from __future__ import annotations

from collections.abc import Sequence

from ...api.maintenance import collect, opened_store, verify_store
from ...configs import SafelightError
from ...configs.units import size_text
from ..output.answers import Answer
from ..output.display import Display
from ..output.terminal import out, say, table


def verify(location: str, overrides: Sequence[str], repair: bool, answer: Answer) -> None:
    with Display("verify") as display, opened_store(location, overrides, display, settle=repair) as store:
        found = verify_store(store, repair)
    answer.give(found, status="repaired" if found.problems else "whole")
    for problem in found.problems:
        say(f"{problem.path} {problem.message}", "yellow")
    if found.problems and not repair:
        raise SafelightError(
            "The store is damaged. A run repairs what it needs; `safelight verify --repair` removes it all."
        )
    ending = (
        "What was damaged is removed, and the next run makes it again."
        if found.problems
        else "All are intact."
    )
    say(f"Checked {found.results:,} results and {found.entries:,} cached entries. {ending}")


def gc(
    location: str, overrides: Sequence[str], keep: int, grace_hours: float, dry_run: bool, answer: Answer
) -> None:
    with Display("gc") as display, opened_store(location, overrides, display, settle=not dry_run) as store:
        found = collect(store, keep, grace_hours, dry_run)
    answer.give(found, status="planned" if dry_run else "done")
    if found.files:
        rows = [(kind, size_text(size)) for kind, size in found.bytes_by_kind.items()]
        out.print(table(("Kind", "Size"), rows, ["Size"]))
    files = "1 file" if len(found.files) == 1 else f"{len(found.files):,} files"
    merged = f"Merged {found.merged:,} packs. " if found.merged else ""
    say(
        f"{'Would delete' if dry_run else 'Deleted'} {files}, {size_text(found.bytes)}. {merged}"
        f"Spared: live runs, each recipe's last {keep}, and files under {grace_hours:g} h old."
    )
