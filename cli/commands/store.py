"""The `verify` and `gc` commands."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

from ...configs import SafelightError, UserError
from ...configs.locations import absolute
from ...store import gc
from ...store.folder import Folder
from ...store.kinds import kind_name
from ...store.results import Store
from ...store.verify import verify
from ...tasks.lineage import save_lineages
from ...tasks.publish import Publisher
from ..output.terminal import out, say, size_text, table
from .run import opened_recipe


def open_store(location: str, overrides: Sequence[str], *, settle: bool) -> Store:
    """With `settle`, a recipe's publication that failed half-way is undone."""
    url = absolute(location)
    folder, name = Folder.of_file(url)
    recipe = opened_recipe(location, overrides) if folder.stat(name) else None
    store = Store(recipe.store if recipe else url)
    if not store.exists:
        raise UserError(f"There is no store at {store.folder.url}. Give a recipe that has run, or its store.")
    if recipe and settle:
        Publisher(recipe, store, lambda message: say(message, "yellow")).settle()
    return store


def verify_store(store: Store, repair: bool, answer: dict[str, Any]) -> None:
    found = verify(store, repair=repair)
    problems = [{"path": problem.path, "message": problem.message} for problem in found.problems]
    answer.update(
        status="repaired" if problems else "whole",
        results=found.results,
        entries=found.items,
        problems=problems,
    )
    for problem in found.problems:
        say(problem, "yellow")
    if problems and not repair:
        raise SafelightError(
            "The store is damaged. A run repairs what it needs; `safelight verify --repair` removes it all."
        )
    ending = (
        "What was damaged is removed, and the next run makes it again." if problems else "All are intact."
    )
    say(f"Checked {found.results:,} results and {found.items:,} cached entries. {ending}")


def collect(store: Store, keep: int, grace_hours: float, dry_run: bool, answer: dict[str, Any]) -> None:
    if not dry_run:
        save_lineages(store)  # while the runs that they come from are still there
    garbage = gc.garbage(store, keep=keep, grace_seconds=grace_hours * 3600)
    if not dry_run:
        gc.delete(store, garbage)
    merged = answer["merged"] = 0 if dry_run else gc.compact(store, grace_seconds=grace_hours * 3600)
    answer.update(status="planned" if dry_run else "done", bytes=sum(garbage.values()), files=sorted(garbage))
    sizes: Counter[str] = Counter()
    for name, size in garbage.items():
        sizes[kind_name(name)] += size
    if garbage:
        rows = [(kind, size_text(size)) for kind, size in sizes.most_common()]
        out.print(table(("Kind", "Size"), rows, ["Size"]))
    say(
        f"{'Would delete' if dry_run else 'Deleted'} {len(garbage):,} file{'s' * (len(garbage) != 1)}, "
        f"{size_text(answer['bytes'])}. "
        f"{f'Merged {merged:,} packs. ' if merged else ''}"
        f"Spared: live runs, each recipe's last {keep}, and files under {grace_hours:g} h old."
    )
