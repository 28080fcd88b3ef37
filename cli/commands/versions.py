"""The `report` and `promote` commands."""

from __future__ import annotations

import tempfile
import webbrowser
from pathlib import Path
from typing import Any

from ...configs import Recipe, UserError
from ...store.journal import Journal
from ...store.promotions import history_name
from ...store.results import Store
from ...tasks.evaluation.scores import overall
from ...tasks.publish import Publisher
from ..output.terminal import out, say, table


def show_report(recipe: Recipe, copy: Path | None, browse: bool, answer: dict[str, Any]) -> None:
    store = Store(recipe.store)
    if not (found := Journal(store, history_name(store, recipe)).last_attachment(".html")):
        raise UserError(f"{recipe.name} has no report yet. Run the recipe as far as evaluate.")
    name, is_last = found
    if not is_last:
        say("The last run has no report, so this is that of an earlier one.", "yellow")
    path = Path(store.folder.location(name))
    if copy or not store.folder.is_local:
        path = (copy or Path(tempfile.mkdtemp(prefix="safelight-"), "report.html")).absolute()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(store.folder.read(name))
    answer.update(status="done", report=str(path), of_last_run=is_last)
    say(path)
    if browse:
        webbrowser.open(path.as_uri())


def promote(recipe: Recipe, version: int | None, back: bool, answer: dict[str, Any]) -> None:
    publisher = Publisher(recipe, Store(recipe.store), lambda message: say(message, "yellow"))
    if back and version is not None:
        raise UserError("--back and --to cannot go together. Keep one.")
    publisher.settle()
    if (current := publisher.history.current) is None:
        raise UserError(f"{recipe.name} has not been published yet. Run the recipe.")
    offered = [each["version"] for each in publisher.restorable()]
    if back:
        earlier = [
            v["version"] for v in publisher.history.versions[: current["version"] - 1] if not v["withdrawn"]
        ]
        if (version := max(set(earlier) & set(offered), default=None)) is None:
            raise UserError(f"{recipe.name} has no earlier version in the store to go back to.")
    if version is not None:
        publisher.promote(version)
    promotions = publisher.history
    assert promotions.current
    versions = [
        {**v, "scores": {n: overall(n, values) for n, values in v["scores"].items()}}
        for v in promotions.versions
        if v["version"] in offered
    ]
    answer.update(status="done", current=promotions.current["version"], versions=versions)
    rows = [
        (
            v["version"],
            v["time"],
            v["step"],
            f"{v['scores']['validation_loss']:.4g}",
            "published" if v["version"] == answer["current"] else "withdrawn" if v["withdrawn"] else "",
        )
        for v in versions
    ]
    out.print(table(("Version", "Time", "Step", "Loss", ""), rows, ("Version", "Step", "Loss")))
    if gone := len(promotions.versions) - len(versions):
        say(f"{gone:,} more can no longer be restored; `safelight lineage` lists all versions.", "dim")
