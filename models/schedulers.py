"""A model's noise schedule, from its scheduler's config, the marks in its file, and the recipe."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ..configs.errors import UserError
from ..configs.recipe import Model
from .families.spec import unsupported
from .files.headers import read_header
from .files.weights import essentials

_SCHEDULE = {
    "num_train_timesteps": 1000,
    "beta_start": 0.00085,
    "beta_end": 0.012,
    "beta_schedule": "scaled_linear",
    "trained_betas": None,
    "timestep_spacing": "leading",
    "steps_offset": 1,
    "prediction_type": "epsilon",
    "rescale_betas_zero_snr": False,
}


def flow_schedule(config: dict[str, Any], settings: Model) -> dict[str, Any]:
    if settings.prediction or settings.zero_terminal_snr:
        raise UserError(
            "model.prediction and model.zero_terminal_snr do not apply to a flow model. Remove them."
        )
    return {**essentials(config), "prediction_type": "flow"}


def noise_schedule(config: dict[str, Any], settings: Model, file: Path | None) -> dict[str, Any]:
    schedule = {name: config.get(name, default) for name, default in _SCHEDULE.items()}
    says_v, says_zero = schedule["prediction_type"] == "v_prediction", schedule["rescale_betas_zero_snr"]
    if file:  # the configs are borrowed, so only the file's own marks can be contradicted
        header = read_header(file)
        says_v = "v_pred" in header.tensors or header.metadata.get("modelspec.prediction_type") == "v"
        says_zero = "ztsnr" in header.tensors
    if says_v and settings.prediction == "epsilon":
        raise UserError(
            'model.prediction: the model is marked as v-prediction, not "epsilon". Remove the setting.'
        )
    if says_zero and settings.zero_terminal_snr is False:
        raise UserError("model.zero_terminal_snr: the model is marked as having it. Remove the setting.")
    prediction = "v_prediction" if says_v else settings.prediction or schedule["prediction_type"]
    zero = settings.zero_terminal_snr
    if zero is None:
        zero = schedule["rescale_betas_zero_snr"]
    schedule.update(prediction_type=prediction, rescale_betas_zero_snr=bool(zero or says_zero))
    if prediction not in ("epsilon", "v_prediction") or "beta_start" not in config:
        raise unsupported("model.source", "its scheduler is neither epsilon nor v-prediction diffusion")
    if schedule["rescale_betas_zero_snr"]:
        if prediction == "epsilon":
            raise UserError(
                "model.zero_terminal_snr needs v-prediction: in pure noise there is no epsilon to learn. "
                'Remove it, or set model.prediction = "v_prediction".'
            )
        schedule["timestep_spacing"] = "trailing"  # sampling has to start at the last timestep
    return schedule
