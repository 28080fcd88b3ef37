"""Putting versions, a sweep's runs, recipes or a run's checkpoints on one page."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image

from ..configs import Recipe, UserError
from ..configs.errors import some
from ..configs.loading import Overrides
from ..data.images import thumbnail_url
from ..flows.planning import plan_stages
from ..flows.selection import chosen_stages
from ..store.events import Listener, ignore
from ..store.journal import Journal
from ..store.promotions import Promotions, Version, history_name
from ..store.results import Result, Store
from ..store.run_records import Stages
from ..store.sweeps import last_sweep
from ..tasks.engine.inputs import checkpoint_entry
from ..tasks.engine.session import Session
from ..tasks.evaluation.samples import SampleSet, label_of
from ..tasks.reporting.comparison import (
    ComparedRun,
    comparison_page,
    differing_settings,
    saved_run,
    stored_run,
)
from ..tasks.reporting.report import MEANINGS
from ..trainer.protocol.requests import GenerateGrid
from .checkpoints import chosen_checkpoints, context_of, run_with_checkpoints
from .opening import Reporter, opened
from .run import StoredRun, named_run, stored_runs
from .sampling import saved_guide

__all__ = ["MEANINGS", "ComparedRun", "ComparisonPage", "compare", "compared_run", "differing_settings"]
_LATEST = 4


def _results(store: Store, stages: Stages) -> tuple[Result | None, Result | None]:
    train, evaluation = (
        store.latest(n, stages[n].key) if n in stages else None for n in ("train", "evaluate")
    )
    return train, evaluation


def _exports(stages: Stages, version: Version) -> bool:
    return "export" in stages and stages["export"].key == version["export"]


def _of_version(store: Store, history: str, version: Version, title: str) -> ComparedRun:
    runs = (s for s in Journal(store, history).earlier() if _exports(s, version))
    return stored_run(store, title, version["step"], *_results(store, next(runs, {})), version)


def _versions(recipe: Recipe, wish: str | None, prefix: str) -> Iterator[ComparedRun]:
    store = Store(recipe.store)
    history = Promotions(store, history_name(store, recipe))
    known = {str(version["version"]): version for version in history.versions}
    numbers = list(known)[-_LATEST:]
    if wish is not None:
        numbers = list(known) if wish == "all" else wish.replace(",", " ").split()
    if wish is not None and (not numbers or not known.keys() >= set(numbers)):
        raise UserError(
            f"--versions: {recipe.name} has {len(known)} versions. Give some of their numbers, or all."
        )
    return (
        _of_version(store, history.name, known[n], f"{prefix}version {n}") for n in dict.fromkeys(numbers)
    )


def _sweep(recipe: Recipe, reporter: Reporter) -> Iterator[ComparedRun]:
    """Also the runs that a gate kept from being published."""
    store = Store(recipe.store)
    if not (names := last_sweep(store, recipe.history or recipe.name)):
        raise UserError(f"--sweep: {recipe.name} has had no sweep. Run `safelight sweep` first.")
    for name in names:
        last = next(stored_runs(recipe, name), None)
        title = last.record.recipe["name"] if last and last.record.recipe else f"{recipe.name}-{name[-6:]}"
        stages, version = next(Journal(store, name).earlier(), {}), Promotions(store, name).current
        train, evaluation = _results(store, stages)
        if version and (not stages or _exports(stages, version)):
            yield _of_version(store, name, version, title)
        elif evaluation:
            yield stored_run(store, title, evaluation.info["recommended"], train, evaluation, {})
        else:
            reporter.note(f"{title} was not evaluated, and is left out.")


def _thumbnails(
    run: StoredRun, checkpoints: dict[int, Result], reporter: Reporter
) -> dict[int, dict[str, list[str]]]:
    """By step and prompt. Previews and evaluations are reused, and the other checkpoints are sampled now."""
    context = context_of(run, reporter, "compare").for_samples()
    sample_set = SampleSet(context, list(map(checkpoint_entry, checkpoints.values())))
    cached, samples = sample_set.cache.index().keys(), sample_set.samples
    lacking = [
        s for s in checkpoints if any(sample_set.key(label_of(s), each) not in cached for each in samples)
    ]
    sample_set.open()
    found: dict[int, dict[str, list[str]]] = {step: {} for step in checkpoints}
    with tempfile.TemporaryDirectory() as scratch, contextlib.closing(context.session.worker) as worker:
        requests = []
        for row in sample_set.rows:
            files = [saved_guide(guide.pixels(), scratch) for guide in row.guides]
            own = {"control": files[0]} if row.samples[0].control else {"references": tuple(files)}
            requests += [sample.model_copy(update=own) for sample in row.samples]
        if lacking:
            job = context.job().model_copy(update={"borrows_gpu": True})
            manifests = [checkpoints[step].manifest for step in lacking]
            worker.call(GenerateGrid(manifests, [1.0], requests, scratch), job, reporter)
        for step in checkpoints:
            for number, sample in enumerate(samples):
                if step in lacking:
                    pixels = np.array(
                        Image.open(Path(scratch, f"{lacking.index(step) * len(samples) + number}.png"))
                    )
                else:
                    pixels = sample_set.pixels(label_of(step), sample)
                found[step].setdefault(sample.prompt, []).append(thumbnail_url(pixels))
    return found


def _of_checkpoints(
    run: StoredRun, steps: Sequence[int], prefix: str, reporter: Reporter
) -> list[ComparedRun]:
    checkpoints, inputs = chosen_checkpoints(run, steps), run.record.stages["train"].inputs
    thumbnails = _thumbnails(run, checkpoints, reporter)
    return [
        saved_run(run.store, f"{prefix}step {step}", inputs, checkpoint, thumbnails[step])
        for step, checkpoint in checkpoints.items()
    ]


def _of_unfinished(recipe: Recipe, prefix: str, reporter: Reporter) -> list[ComparedRun]:
    """The newest checkpoint of the recipe's last training, if nothing has evaluated that."""
    run = next((run for run in stored_runs(recipe) if "train" in run.record.stages), None)
    if not run or not (steps := list(run.checkpoints())):
        return []
    key = run.record.stages["train"].key
    for stages in Journal(run.store, run.record.name).earlier():
        if (
            "train" in stages
            and stages["train"].key == key
            and "evaluate" in stages
            and stages["evaluate"].done
        ):
            return []
    return _of_checkpoints(run, steps[-1:], f"{prefix}{run.record.status} run, ", reporter)


def _of_recipe(recipe: Recipe, location: str, reporter: Reporter) -> ComparedRun:
    """The run of the recipe as it is now, or else its unfinished run, or else its published version."""
    session = Session(recipe, planning=True)
    planned, store = plan_stages(session, chosen_stages(session.recipe, "evaluate")), session.store
    if evaluation := planned["evaluate"].evaluation:
        train, result = (store.required(str(planned[name].manifest)) for name in ("train", "evaluate"))
        return stored_run(store, location, evaluation.checkpoint, train, result, {})
    if unfinished := _of_unfinished(recipe, f"{location}, ", reporter):
        return unfinished[0]
    if not (version := Promotions(store, session.history).current):
        raise UserError(f"{location} has not been evaluated, and has no checkpoint. Run it first.")
    reporter.note(f"{location} has not been run as it is now, so this shows its published version.")
    return _of_version(store, session.history, version, f"{location}, version {version['version']}")


def compared_run(run: StoredRun, title: str, listener: Listener = ignore) -> ComparedRun:
    """At the checkpoint that it chose, or else at its newest."""
    train, evaluation = _results(run.store, run.record.stages)
    if train and evaluation:
        outcome = run.saved_outcome()
        step = (
            outcome.evaluation.checkpoint
            if outcome and outcome.evaluation
            else evaluation.info["recommended"]
        )
        return stored_run(run.store, title, step, train, evaluation, {})
    if not (steps := list(run.checkpoints())):
        raise UserError(f"{title} has no checkpoint to compare. Leave it out.")
    return replace(_of_checkpoints(run, steps[-1:], "", Reporter(listener, "compare"))[0], title=title)


def _by_settings(run: ComparedRun) -> list[tuple[float, str]]:
    return [(v if isinstance(v, int | float) else 0, str(v)) for _, v in sorted(run.settings.items())]


@dataclass(frozen=True)
class Column:
    title: str
    step: int
    quality: str
    scores: dict[str, float]


@dataclass(frozen=True)
class ComparisonPage:
    page: str
    settings: dict[str, list[str]]
    """Those that differ, with each column's value."""
    runs: list[Column]


def compare(
    locations: Sequence[str],
    page: Path,
    *,
    overrides: Overrides = (),
    versions: str | None = None,
    sweep: bool = False,
    checkpoints: Sequence[int] | Literal["all"] | None = None,
    run_ids: Sequence[str] = (),
    listener: Listener = ignore,
) -> ComparisonPage:
    if page.suffix.lower() not in (".html", ".htm") or page.is_dir():
        raise UserError(f"--out: the page is HTML. Give a name such as compare.html, and not {page.name}.")
    if run_ids and len(locations) > 1:
        raise UserError("--run is for the runs of one recipe. Name only that.")
    runs, names, reporter = list[ComparedRun](), list[str](), Reporter(listener, "compare")
    for location in locations:
        prefix, own = "" if len(locations) == 1 else f"{location}, ", list[ComparedRun]()
        with opened(location, overrides) as recipe:
            names.append(recipe.name)
            if sweep:
                own += sorted(_sweep(recipe, reporter), key=_by_settings)
            if versions is not None:
                own += _versions(recipe, versions, prefix)
            own += (compared_run(named_run(recipe, each), f"run {each}", listener) for each in run_ids)
            if checkpoints:
                run = run_with_checkpoints(recipe, None, reporter)
                steps = list(run.checkpoints()) if checkpoints == "all" else checkpoints
                own += _of_checkpoints(run, steps, prefix, reporter)
            if len(locations) == 1 and not (own or sweep):
                own += [*_versions(recipe, None, ""), *_of_unfinished(recipe, "", reporter)]
            runs += own or [_of_recipe(recipe, location, reporter)]
    page.parent.mkdir(parents=True, exist_ok=True)
    page.write_text(comparison_page(some(list(dict.fromkeys(names)), 4), runs), "utf-8", errors="replace")
    columns = [Column(run.title, run.step, run.quality, run.scores) for run in runs]
    return ComparisonPage(str(page.absolute()), differing_settings(runs), columns)
