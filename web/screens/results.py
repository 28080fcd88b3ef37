"""A run's verdict and samples, trying it, publishing, and comparing runs."""

from __future__ import annotations

import functools
from typing import Annotated

from fastapi import APIRouter, Query, Response

from ...api import comparing, versions
from ...api.planning import score_titles
from ...api.recipes.editing import change_setting
from ...api.results import publishing, results_of
from ...api.sampling import Samples, sample
from ...api.values import Listener
from ...configs import UserError
from ..rendering import go_to, render
from ..site import Form, TheSite, text

router = APIRouter()
_MOST_COMPARED = 8


@router.get("/results")
def results(site: TheSite, recipe: str, id: str = "") -> Response:
    """Of that run, or else of the newest that was evaluated, or else of the newest with a checkpoint."""
    loaded, entry = site.workspace.recipe(recipe), site.workspace.entry(recipe)
    newest = next((run for run in entry.runs if "train" in run.record.stages and run.checkpoints()), None)
    evaluated = (run for run in entry.runs if (stage := run.record.stages.get("evaluate")) and stage.done)
    run = site.workspace.run(recipe, id) if id else next(evaluated, newest)
    found, files = run and results_of(run), versions.published_files(loaded)
    return render(
        "results.html",
        file=recipe,
        recipe=loaded,
        run=run,
        newer=newest if run and newest and newest.id > run.id else None,
        results=found,
        tried=site.workspace.tried_pictures(recipe),
        titles=score_titles(found.evaluation) if found and found.evaluation else {},
        meanings=comparing.MEANINGS,
        link=functools.partial(site.link, recipe),
        files=files,
        versions=versions.promote(loaded) if files else None,
    )


@router.post("/results/change")
def follow_advice(site: TheSite, recipe: str, id: str) -> Response:
    evaluation = results_of(site.workspace.run(recipe, id)).evaluation
    if not (evaluation and evaluation.conclusion and evaluation.conclusion.change):
        raise UserError("That run's verdict asks for no change.")
    change_setting(site.workspace.path(recipe), evaluation.conclusion.change)
    return go_to("/run", recipe=recipe, id=site.workspace.enqueue(recipe).id)


@router.post("/results/try")
def try_prompt(site: TheSite, recipe: str, id: str, form: Form) -> Response:
    try:
        step, seed, strength = (
            int(text(form, "step")),
            int(text(form, "seed")),
            float(text(form, "strength") or 1),
        )
    except ValueError:
        raise UserError("The seed is a whole number, and the strength one such as 0.8.") from None
    prompt, out = text(form, "prompt"), site.workspace.new_picture(recipe)

    def generate(listener: Listener) -> Samples:
        path, chosen = site.workspace.path(recipe), [step]
        return sample(
            path,
            prompt,
            out,
            seeds=[seed],
            checkpoints=chosen,
            strengths=[strength],
            run=id,
            listener=listener,
        )

    def show(made: Samples) -> Response:
        return render("parts/tried.html", picture=made.pictures[0], link=site.link(recipe, made.picture))

    return site.later("Generating", generate, show)


@router.post("/results/publish")
def publish(site: TheSite, recipe: str, id: str, step: int) -> Response:
    run = site.workspace.run(recipe, id)
    return go_to("/run", recipe=recipe, id=site.workspace.enqueue(recipe, publishing(run, step)).id)


@router.post("/results/version")
def go_back(site: TheSite, recipe: str, number: int) -> Response:
    versions.promote(site.workspace.recipe(recipe), number)
    return Response(headers={"HX-Refresh": "true"})


@router.get("/compare")
def compare(run: Annotated[list[str], Query(default_factory=list)]) -> Response:
    if not 2 <= len(run) <= _MOST_COMPARED:
        raise UserError(f"Tick from 2 to {_MOST_COMPARED} runs to compare.")
    return render("compare.html", chosen=run)


@router.get("/compare/table")
def comparison(site: TheSite, run: Annotated[list[str], Query(max_length=_MOST_COMPARED)]) -> Response:
    """Each run is given as `ID:RECIPE`."""
    stored = [site.workspace.run(*reversed(each.partition(":")[::2])) for each in sorted(run)]

    def gather(listener: Listener) -> list[comparing.ComparedRun]:
        titles = (f"{each.name}, {each.started.astimezone():%m-%d %H:%M}" for each in stored)
        return [comparing.compared_run(*pair, listener) for pair in zip(stored, titles, strict=True)]

    def show(runs: list[comparing.ComparedRun]) -> Response:
        return render(
            "parts/comparison.html",
            runs=runs,
            settings=comparing.differing_settings(runs),
            meanings=comparing.MEANINGS,
            prompts=list(dict.fromkeys(prompt for each in runs for prompt in each.samples)),
            curves=list(
                dict.fromkeys(name for each in runs for name, points in each.curves.items() if points)
            ),
        )

    return site.later("Gathering the samples, and generating those of any unfinished run", gather, show)
