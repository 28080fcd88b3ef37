"""The `compare` command."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ...configs import Recipe, UserError
from ...configs.errors import some
from ...flows.planning import plan_stages
from ...flows.selection import chosen_stages
from ...store.journal import Journal
from ...store.promotions import Promotions, Version, history_name
from ...store.results import Result, Store
from ...store.sweeps import last_sweep
from ...tasks.engine.session import Session
from ...tasks.reporting.comparison import Run, comparison_page, differing_settings, stored_run
from ..output.terminal import say
from .run import opened_recipe

_LATEST = 4


def _results(store: Store, stages: dict[str, Any]) -> tuple[Result | None, Result | None]:
    train, evaluation = (
        store.latest(n, stages[n]["key"]) if n in stages else None for n in ("train", "evaluate")
    )
    return train, evaluation


def _of_version(store: Store, history: str, version: Version, title: str) -> Run:
    runs = (
        s for s in Journal(store, history).earlier() if s.get("export", {}).get("key") == version["export"]
    )
    return stored_run(store, title, version["step"], *_results(store, next(runs, {})), version)


def _versions(recipe: Recipe, wish: str | None, prefix: str) -> Iterator[Run]:
    store = Store(recipe.store)
    history = Promotions(store, history_name(store, recipe))
    known = {str(version["version"]): version for version in history.versions}
    numbers = (
        list(known)[-_LATEST:]
        if wish is None
        else list(known)
        if wish == "all"
        else wish.replace(",", " ").split()
    )
    if wish is not None and (not numbers or not known.keys() >= set(numbers)):
        raise UserError(
            f"--versions: {recipe.name} has {len(known)} versions. Give some of their numbers, or all."
        )
    return (
        _of_version(store, history.name, known[n], f"{prefix}version {n}") for n in dict.fromkeys(numbers)
    )


def _sweep(recipe: Recipe) -> Iterator[Run]:
    """Also the runs that a gate kept from being published."""
    store = Store(recipe.store)
    if not (names := last_sweep(store, recipe.history or recipe.name)):
        raise UserError(f"--sweep: {recipe.name} has had no sweep. Run `safelight sweep` first.")
    for name in names:
        title = f"{recipe.name}-{name[-6:]}"
        stages, version = next(Journal(store, name).earlier(), {}), Promotions(store, name).current
        train, evaluation = _results(store, stages)
        if version and (not stages or stages.get("export", {}).get("key") == version["export"]):
            yield _of_version(store, name, version, title)
        elif evaluation:
            yield stored_run(store, title, evaluation.info["recommended"], train, evaluation, {})
        else:
            say(f"{title} was not evaluated, and is left out.", "yellow")


def _of_recipe(recipe: Recipe, location: str) -> Run:
    """The run of the recipe as it is now, or else its published version."""
    session = Session(recipe, planning=True)
    planned, store = plan_stages(session, chosen_stages(session.recipe, "evaluate")), session.store
    if evaluation := planned["evaluate"].evaluation:
        train, result = (store.required(str(planned[name].manifest)) for name in ("train", "evaluate"))
        return stored_run(store, location, evaluation.checkpoint, train, result, {})
    if not (version := Promotions(store, session.history).current):
        raise UserError(f"{location} has not been evaluated. Run it first.")
    say(f"{location} has not been run as it is now, so this shows its published version.", "yellow")
    return _of_version(store, session.history, version, f"{location}, version {version['version']}")


def compare(
    locations: Sequence[str],
    overrides: Sequence[str] | None,
    versions: str | None,
    sweep: bool,
    page: Path,
    answer: dict[str, Any],
) -> None:
    if page.suffix.lower() not in (".html", ".htm") or page.is_dir():
        raise UserError(f"--out: the page is HTML. Give a name such as compare.html, and not {page.name}.")
    runs, names, is_alone = list[Run](), list[str](), len(locations) == 1
    for location in locations:
        recipe, known = opened_recipe(location, overrides), len(runs)
        names.append(recipe.name)
        if sweep:
            runs += sorted(
                _sweep(recipe),
                key=lambda run: [
                    (isinstance(v, int | float) and v, str(v)) for _, v in sorted(run.settings.items())
                ],
            )
        if versions is not None or (is_alone and not sweep):
            runs += _versions(recipe, versions, "" if is_alone else f"{location}, ")
        if len(runs) == known:
            runs.append(_of_recipe(recipe, location))
    page.parent.mkdir(parents=True, exist_ok=True)
    page.write_text(comparison_page(some(list(dict.fromkeys(names)), 4), runs), "utf-8", errors="replace")
    fields = ("title", "step", "quality", "scores")
    answer.update(status="done", page=str(page.absolute()), settings=differing_settings(runs))
    answer["runs"] = [{name: getattr(run, name) for name in fields} for run in runs]
    say(f"Wrote {page}, with {some([run.title for run in runs], 6)}.")
