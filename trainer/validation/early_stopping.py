"""The learning check during training: it measures, says what it sees, and can end the run."""

from __future__ import annotations

import math
import statistics
from typing import Any

from ..checkpoints import Metrics
from ..context import WorkerContext
from ..step import diverged
from ..timeline import timed
from .loss import ValidationLoss
from .statistics import NOT_MOVING, Difference, verdict

_GRACE = 0.2  # of the steps, before a lack of gain is told
_HIGH_NOISE = 0.95
_MOST_EPSILON_LOSS = 0.5


class EarlyStopping:
    """Construct it before loading a checkpoint, as it tries the base model. The metrics hold its state."""

    @timed("checks")
    def __init__(self, context: WorkerContext, validation_loss: ValidationLoss, total: int) -> None:
        self._context, self._loss, self._total = context, validation_loss, total
        self._settings = context.recipe.check
        self.losses: dict[int, dict[str, list[float]]] = {}
        """What it has measured, by step. The base model's, at 0, waits until a check needs it."""
        self._told: set[str] = set()
        self._check_prediction_type()

    def _check_prediction_type(self) -> None:
        """In nearly pure noise, ε is nearly the input, so its loss is near 0. A v-prediction's is near 1."""
        context = self._context
        is_assumed = (
            context.model.scheduler["prediction_type"] == "epsilon" and not context.recipe.model.prediction
        )
        if is_assumed and (loss := self._loss.loss_at(_HIGH_NOISE)) > _MOST_EPSILON_LOSS:
            context.alert(
                f"The base model does not predict noise: its loss at high noise is {loss:.2f}, not near 0. "
                'If it is a v-prediction model, stop and set model.prediction = "v_prediction".'
            )

    def _checks(self, metrics: Metrics) -> Metrics:
        """Those that measured the same things; a resumed run may have other settings for that."""
        return [row for row in metrics if row.get("probe") == self._loss.identity]

    def _tell(self, topic: str, step: int, message: str) -> None:
        if topic not in self._told and step < self._total:  # the end is for `evaluate` to judge
            self._told.add(topic)
            self._context.note(f"At step {step:,}: {message}")

    @timed("checks")
    def check(self, metrics: Metrics) -> bool:
        """Add a check to the last row. Returns whether it has the lowest held-out loss so far."""
        if not self.losses:
            self.losses[0] = self._loss.measure_base()
        row, earlier, losses = metrics[-1], self._checks(metrics), self._loss.measure()
        if not all(map(math.isfinite, losses["loss"])):
            raise diverged(row["step"])
        self.losses[row["step"]] = losses
        found = verdict(self.losses[0], losses, row["step"], self._loss.held_out)
        row.update(self._figures(losses), verdict=found.state, probe=self._loss.identity)
        previous = earlier[-1]["item_losses"] if earlier else self.losses[0]["loss"]
        best = max(earlier, key=lambda check: check["gain"], default=None)
        if Difference.of_ratios(previous, losses["loss"]).is_nothing:
            self._tell("moving", row["step"], NOT_MOVING)
        elif found.state != "learned" and row["step"] >= _GRACE * self._total:
            self._tell("gain", row["step"], found.message)
        elif found.state == "learned" and "gain" in self._told:
            self._tell("recovered", row["step"], found.message)
        if self._loss.held_out and best:
            rise = Difference.of_ratios(losses["loss"], best["item_losses"])
            if rise.low > 0:
                message = (
                    f"The validation loss has turned upward, by {rise.percent()} "
                    f"since step {best['step']:,}. The model is starting to memorise its images."
                )
                self._tell("overfit", row["step"], message)
        return self._loss.held_out and (best is None or row["gain"] > best["gain"])

    def _figures(self, losses: dict[str, list[float]]) -> dict[str, Any]:
        gain = Difference.of_ratios(self.losses[0]["loss"], losses["loss"])
        figures = {
            "validation_loss": statistics.geometric_mean([loss + 1e-30 for loss in losses["loss"]]),
            "item_losses": losses["loss"],
            "gain": gain.mean,
            "gain_error": gain.error,
        }
        if "wrong" in losses:
            figures["control_gain"] = math.expm1(Difference.of_ratios(losses["wrong"], losses["right"]).mean)
        return figures

    def reason_to_end(self, metrics: Metrics) -> str | None:
        if not metrics or not metrics[-1].get("item_losses") or not (checks := self._checks(metrics)):
            return None
        step, gained = checks[-1]["step"], any(check["verdict"] == "learned" for check in checks)
        if self._settings.on_no_gain == "stop" and not gained and step >= _GRACE * self._total:
            return 'there is no gain, and check.on_no_gain is "stop"'
        since_best = len(checks) - 1 - max(range(len(checks)), key=lambda index: checks[index]["gain"])
        if self._settings.patience and since_best >= self._settings.patience:
            return f"the loss has not fallen in {since_best} checks (check.patience)"
        return None
