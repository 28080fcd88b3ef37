"""The queue, the runs, and the live page of one."""

from __future__ import annotations

from collections.abc import Sequence

from fastapi import APIRouter, Response

from ...api.results import checkpoint_files
from ...api.run import StoredRun
from ...api.workspace import RecipeEntry
from ..rendering import go_to, render
from ..site import TheSite

router = APIRouter()
_SHOWN = 100


def listed(entries: Sequence[RecipeEntry]) -> list[tuple[RecipeEntry, StoredRun]]:
    """The newest first. One that two recipe files share is listed once."""
    runs = {run.id: (entry, run) for entry in reversed(entries) for run in entry.runs}
    return [runs[name] for name in sorted(runs, reverse=True)]


@router.get("/runs")
def runs(site: TheSite, recipe: str = "") -> Response:
    entries = [site.workspace.entry(recipe)] if recipe else site.workspace.entries()
    found = listed(entries)
    live = [(entry, run) for entry, run in reversed(found) if run.is_live]
    ended = [(entry, run) for entry, run in found if not run.is_live]
    return render(
        "runs.html",
        file=recipe,
        recipe=entries[0].recipe if recipe else None,
        entries=entries,
        live=sorted(live, key=lambda pair: pair[1].record.status == "queued"),
        ended=ended[:_SHOWN],
        more=len(ended[_SHOWN:]),
        trouble=site.workspace.queue.trouble,
    )


@router.post("/train")
def train(site: TheSite, recipe: str) -> Response:
    return go_to("/run", recipe=recipe, id=site.workspace.enqueue(recipe).id)


@router.get("/run")
def live_page(site: TheSite, recipe: str, id: str) -> Response:
    watcher = site.workspace.watcher(recipe, id)
    view = watcher.look()
    return render(
        "run.html",
        file=recipe,
        recipe=watcher.run.recipe,
        run=watcher.run,
        view=view,
        previews={step: site.link(recipe, location) for step, location in view.previews.items()},
        trouble=site.workspace.queue.trouble,
    )


@router.post("/run/stop")
def stop(site: TheSite, recipe: str, id: str) -> Response:
    site.workspace.watcher(recipe, id).run.ask_to_stop()
    return Response(status_code=204, headers={"HX-Trigger": "look"})


@router.post("/run/go-on")
def go_on(site: TheSite, recipe: str, id: str) -> Response:
    return go_to("/run", recipe=recipe, id=site.workspace.go_on(recipe, id).id)


@router.post("/run/checkpoint")
def checkpoint(site: TheSite, recipe: str, id: str, step: int) -> Response:
    def show(files: list[str]) -> Response:
        return render("parts/download.html", files={each: site.link(recipe, each) for each in files})

    run = site.workspace.run(recipe, id)
    return site.later(
        f"Writing the file of step {step:,}", lambda listener: checkpoint_files(run, step, listener), show
    )
