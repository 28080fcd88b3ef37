"""The `doctor` command. What it prints is meant for bug reports, so it holds no secret and no home folder."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...configs.errors import SafelightError, UserError
from ...configs.locations import is_hub_id, is_url
from ...flows.planning import plan_stages
from ...flows.selection import chosen_stages
from ...models.hub.repository import hub_cache
from ...models.scorers import find_scorer
from ...tasks.engine.context import StageContext
from ...tasks.engine.session import Session
from ...tasks.stages.scan import ScanStage
from ...tasks.tools import machine_checks
from ...tasks.tools.machine_checks import Check
from ...tasks.tools.timing import expected_seconds, try_steps
from ...tasks.workers.process import WorkerFailed
from ...tasks.workers.redaction import redacted
from ...trainer.worker.requests import StepTimes
from ..output.terminal import Display, out, plain, say, size_text, time_text
from .run import opened_recipe

_MODEL_BYTES = 8 * 10**9  # SDXL and the scoring models
_STORE_BYTES = 3 * 10**9  # a LoRA's checkpoints, caches and exports


def _shareable(text: str) -> str:
    home = str(Path.home())
    return redacted(text.replace(home, "~") if len(home) > 1 else text)


class _Report:
    """Prints each check as it comes, and keeps it in the command's answer."""

    def __init__(self, answer: dict[str, Any], quiet: bool) -> None:
        self.answer, self.quiet = answer, quiet
        answer.update(status="failed", device=None, checks=[])

    def add(self, *checks: Check) -> None:
        for name, ok, detail in checks:
            self.answer["checks"].append({"name": name, "ok": ok, "detail": _shareable(detail)})
            if not self.quiet:
                mark = plain("ok    ", "green") if ok else plain("FAIL  ", "bold red")
                out.print(mark + plain(f"{name:<16}", "bold") + plain(_shareable(detail)), soft_wrap=True)


def doctor(
    location: str | None, overrides: Sequence[str] | None, answer: dict[str, Any], quiet: bool
) -> None:
    if overrides and not location:
        raise UserError("--set needs a RECIPE. Name one, or remove it.")
    report = _Report(answer, quiet)
    report.add(machine_checks.check_system())
    try:
        with Display() as display:
            display.working("torch")
            answer["device"], checks = machine_checks.check_torch()
    except (SafelightError, WorkerFailed) as error:
        report.add(Check("torch", False, str(error)))
        raise SafelightError("torch does not work, so nothing can be trained.") from error
    hub = machine_checks.check_hub()
    if not hub.ok and location and not _downloads(location, overrides):
        hub = Check("hub", True, "not reached, but this recipe downloads nothing")
    report.add(*checks, machine_checks.check_extras(), hub)
    # With a recipe, a download checks the room that it needs.
    report.add(
        machine_checks.check_disk(
            "disk for models", hub_cache(), 0 if location else _MODEL_BYTES, "set HF_HOME"
        )
    )
    if location:
        try:
            _try_recipe(location, overrides, report)
        except (SafelightError, WorkerFailed) as error:
            report.add(Check("recipe", False, str(error)))
            kind = UserError if isinstance(error, UserError) else SafelightError
            raise kind(_shareable(str(error))) from error
    else:
        report.add(
            machine_checks.check_disk("disk for runs", Path.cwd(), _STORE_BYTES, "work on another disk")
        )
    answer["status"] = "done"


def _downloads(location: str, overrides: Sequence[str] | None) -> bool:
    try:
        session = Session(opened_recipe(location, overrides), planning=True)
    except SafelightError:
        return True  # perhaps for want of the hub
    recipe, writes = session.recipe, session.recipe.autocaption
    others = [recipe.evaluate.subject_model, recipe.evaluate.prompt_model] * (recipe.evaluate.prompts != ())
    others += [writes.local_model] if writes and not writes.endpoint else []
    lacking = (name for name in others if name and find_scorer(name, "", session.store.digests, None).missing)
    return not session.model.is_fetched or any(map(is_hub_id, lacking))


def _try_recipe(location: str, overrides: Sequence[str] | None, report: _Report) -> None:
    with Display() as display:
        display.working("planning")
        session = Session(opened_recipe(location, overrides), display, planning=True)
        context = StageContext.of(session, "doctor")
        ScanStage(context).prepare()
        with contextlib.closing(session.worker):
            context.check_device()
            session.remembered("weights", context.fetch_weights)
            stages = plan_stages(session, chosen_stages(session.recipe))
            context = StageContext.of(session, "doctor", [stages["bucket"]]).with_weights()
            on_gpu = report.answer["device"] != "cpu" and session.recipe.train.device != "cpu"
            trial = try_steps(context, on_gpu=on_gpu)
    recipe, model = context.recipe, context.model
    summary = f"{model.family.title}, {recipe.method.kind}, {context.summary['items']:,} images"
    warning = model.distillation_warning
    report.add(Check("recipe", True, summary), Check("model", not warning, warning or model.label))
    if not is_url(recipe.store):
        needed = sum(stage.details.get("bytes", 0) for stage in stages.values())
        report.add(
            disk := machine_checks.check_disk("disk for runs", Path(recipe.store), needed, "change `store`")
        )
        if not disk.ok:
            raise SafelightError("The store's disk is too full for this run.")
    for cache, found in trial.compared.items():
        report.add(Check(f"{cache} cache", True, f"differs from a fresh encode by {found['difference']:.2%}"))
    report.add(*(Check(*check) for check in trial.checks))
    _show_pace(trial, expected_seconds(context, stages, trial.seconds), report)


def _show_pace(trial: StepTimes, stages: dict[str, float], report: _Report) -> None:
    memory, peak = (
        ("VRAM", trial.peak_memory["card"])
        if "card" in trial.peak_memory
        else ("RAM", trial.peak_memory["host"])
    )
    step, total = trial.seconds["step"], sum(stages.values())
    report.answer.update(
        device=trial.device,
        step_seconds=step,
        peak_memory=peak,
        expected_seconds=total,
        stage_seconds=stages,
        optimizations=trial.optimizations,
    )
    if report.quiet:
        return
    optimizations = f", with {', '.join(trial.optimizations)}" if trial.optimizations else ""
    say(
        "\nA step of {} at {}×{} takes ".format(*trial.batch)
        + f"{step:.3g} s on {trial.device}{optimizations}."
    )
    say(f"Peak {memory}: {size_text(peak)}.")
    parts = ", ".join(f"{stage} {time_text(seconds)}" for stage, seconds in stages.items() if seconds)
    say(f"The run should take about {time_text(total)}: {parts}." if total else "The run is all cached.")
