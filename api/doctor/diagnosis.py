"""Checking the machine, and trying a recipe on it.

The answer is meant for bug reports, so it holds no secret and no home folder.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from ...configs.errors import SafelightError, UserError
from ...configs.loading import Overrides
from ...configs.locations import is_hub_id, is_url
from ...configs.redaction import redacted
from ...flows.planning import plan_stages
from ...flows.selection import chosen_stages
from ...models.hub.repository import hub_cache
from ...models.scorers import find_scorer
from ...store.events import Listener, StageChange, ignore
from ...tasks.engine.context import StageContext
from ...tasks.engine.session import Session
from ...tasks.stages.scan import ScanStage
from ...tasks.workers.process import WorkerFailed
from ..gpu_fit import describe_gpu, fit_on
from ..opening import opened
from ..values import OPTIONAL
from . import machine_checks
from .machine_checks import MachineCheck
from .timing import expected_seconds, try_steps

_MODEL_BYTES = 8 * 10**9  # SDXL and the scoring models
_STORE_BYTES = 3 * 10**9  # a LoRA's checkpoints, caches and exports


def _shareable(text: str) -> str:
    home = str(Path.home())
    return redacted(text.replace(home, "~") if len(home) > 1 else text)


@dataclass
class Diagnosis:
    """It fills as the checks are made, and so tells how far one got that fails."""

    device: str | None = None
    checks: list[MachineCheck] = field(default_factory=list)
    step_seconds: float | None = field(default=None, metadata=OPTIONAL)
    batch: tuple[int, int, int] | None = field(default=None, metadata=OPTIONAL)
    """The timed batch's size, width and height."""
    peak_memory: int | None = field(default=None, metadata=OPTIONAL)
    memory: str | None = field(default=None, metadata=OPTIONAL)
    """Which that is: `VRAM` or `RAM`."""
    expected_seconds: float | None = field(default=None, metadata=OPTIONAL)
    stage_seconds: dict[str, float] | None = field(default=None, metadata=OPTIONAL)
    optimizations: list[str] | None = field(default=None, metadata=OPTIONAL)


class Doctor:
    def __init__(self, listener: Listener = ignore, checked: Callable[[MachineCheck], None] = ignore) -> None:
        """`checked` gets each check as it is made."""
        self._listener, self._checked, self.diagnosis = listener, checked, Diagnosis()

    def _add(self, *checks: MachineCheck) -> None:
        for check in checks:
            self.diagnosis.checks.append(check := replace(check, detail=_shareable(check.detail)))
            self._checked(check)

    def examine(self, location: str | None, overrides: Overrides = ()) -> Diagnosis:
        if overrides and not location:
            raise UserError("--set needs a RECIPE. Name one, or remove it.")
        self._add(machine_checks.check_system())
        self._listener(StageChange("running", stage="torch"))
        try:
            self.diagnosis.device, checks = machine_checks.check_torch()
        except (SafelightError, WorkerFailed) as error:
            self._add(MachineCheck("torch", False, str(error)))
            raise SafelightError("torch does not work, so nothing can be trained.") from error
        hub = machine_checks.check_hub()
        if not hub.ok and location and not needs_hub(location, overrides):
            hub = MachineCheck("hub", True, "not reached, but this recipe downloads nothing")
        self._add(*checks, machine_checks.check_extras(), hub)
        needed = 0 if location else _MODEL_BYTES  # a recipe's download checks the room that it needs
        self._add(machine_checks.check_disk("disk for models", hub_cache(), needed, "set HF_HOME"))
        if not location:
            self._add(
                machine_checks.check_disk("disk for runs", Path.cwd(), _STORE_BYTES, "work on another disk")
            )
            return self.diagnosis
        try:
            self._listener(StageChange("running", stage="planning"))
            with opened(location, overrides) as recipe:
                self._try(Session(recipe, self._listener, planning=True))
        except (SafelightError, WorkerFailed) as error:
            self._add(MachineCheck("recipe", False, str(error)))
            kind = UserError if isinstance(error, UserError) else SafelightError
            raise kind(_shareable(str(error))) from error
        return self.diagnosis

    def _try(self, session: Session) -> None:
        context = StageContext.of(session, "doctor")
        ScanStage(context).prepare()
        with contextlib.closing(session.worker):
            if not session.model.is_toy and (gpu := describe_gpu(session)).gib:
                fit = fit_on(gpu, session)
                self._add(MachineCheck("VRAM", fit.fits is not False, fit.message))
            context.check_device()
            session.remembered("weights", context.fetch_weights)
            stages = plan_stages(session, chosen_stages(session.recipe))
            if session.recipe.cluster.is_sharded:
                self._add(
                    MachineCheck("recipe", True, "its steps are sharded, so one process cannot try them")
                )
                return
            context = StageContext.of(session, "doctor", [stages["bucket"]]).with_weights()
            trial = try_steps(
                context, on_gpu="cpu" not in (self.diagnosis.device, session.recipe.train.device)
            )
        recipe, model = context.recipe, context.model
        summary = f"{model.family.title}, {recipe.method.kind}, {context.summary['items']:,} images"
        warning = model.distillation_warning
        self._add(
            MachineCheck("recipe", True, summary), MachineCheck("model", not warning, warning or model.label)
        )
        if not is_url(recipe.store):
            needed = sum(stage.details.get("bytes", 0) for stage in stages.values())
            self._add(
                disk := machine_checks.check_disk(
                    "disk for runs", Path(recipe.store), needed, "change `store`"
                )
            )
            if not disk.ok:
                raise SafelightError("The store's disk is too full for this run.")
        for cache, found in trial.compared.items():
            self._add(
                MachineCheck(
                    f"{cache} cache", True, f"differs from a fresh encode by {found['difference']:.2%}"
                )
            )
        self._add(*(MachineCheck(*check) for check in trial.checks))
        seconds, on_card = expected_seconds(context, stages, trial.seconds), "card" in trial.peak_memory
        self.diagnosis = replace(
            self.diagnosis,
            device=trial.device,
            step_seconds=trial.seconds["step"],
            batch=trial.batch,
            peak_memory=trial.peak_memory["card" if on_card else "host"],
            memory="VRAM" if on_card else "RAM",
            expected_seconds=sum(seconds.values()),
            stage_seconds=seconds,
            optimizations=trial.optimizations,
        )


def examine_machine() -> Diagnosis:
    """As far as the checks get. The one that ends them is among them."""
    doctor = Doctor()
    with contextlib.suppress(SafelightError):
        doctor.examine(None)
    return doctor.diagnosis


def needs_hub(location: str, overrides: Overrides) -> bool:
    try:
        with opened(location, overrides) as given:
            session = Session(given, planning=True)
    except SafelightError:
        return True  # perhaps for want of the hub
    models, digests = session.recipe.vision_models.items(), session.store.digests
    lacking = (name for setting, name in models if find_scorer(name, setting, digests, None).missing)
    return not session.model.is_fetched or any(map(is_hub_id, lacking))
