"""Each trainer's way of drawing a flow model's noise levels, as `train.timestep_distribution` and `shift`."""

from __future__ import annotations

from .report import ImportReport

_DISTRIBUTION, _SHIFT = "train.timestep_distribution", "train.shift"


def _put(report: ImportReport, is_uniform: bool, shift: float | None) -> None:
    """A shift of None is the one that the model samples with."""
    if is_uniform:
        report.put(_DISTRIBUTION, "uniform")
    if shift is not None:
        report.put(_SHIFT, shift)


def from_sd_scripts(report: ImportReport, family: str) -> None:
    """Its scripts for Anima and for FLUX have different defaults."""
    usual, usual_shift = ("sigmoid", 1) if family == "anima" else ("sigma", 3)
    way = report.take("timestep_sampling", _DISTRIBUTION, usual)
    if way not in ("sigma", "uniform", "sigmoid", "shift", "flux_shift"):
        report.refuse("timestep_sampling", f"there is no {way}; {usual} is used")
        way = usual
    shift: float | None = 1.0
    if way in ("sigma", "shift"):
        shift = report.take_number(float, "discrete_flow_shift", _SHIFT, usual_shift)
    else:
        report.skip("discrete_flow_shift", f"timestep_sampling = {way} does not read it")
    if way == "flux_shift":  # by the image's size, as FLUX samples. This is its value at 1024².
        shift = None if family == "flux" else 3.16
    is_uniform = way in ("sigma", "uniform")
    if way == "sigma" and report.options.get("weighting_scheme") == "logit_normal":
        is_uniform = not report.take("weighting_scheme", _DISTRIBUTION)
    _put(report, is_uniform, shift)


def from_ai_toolkit(report: ImportReport) -> None:
    way = report.take("train.timestep_type", _DISTRIBUTION, "sigmoid")
    if way == "weighted":
        report.refuse(
            "train.timestep_type", "the noise levels are uniform, as there, but their losses count alike"
        )
    elif way not in ("sigmoid", "linear", "shift", "flux_shift"):
        report.refuse("train.timestep_type", f"there is no {way}; sigmoid is used")
    is_shifted = way in ("shift", "flux_shift")
    _put(report, is_shifted or way in ("linear", "weighted"), None if is_shifted else 1.0)


def from_onetrainer(report: ImportReport) -> None:
    way = report.take("timestep_distribution", _DISTRIBUTION, "UNIFORM")
    if way not in ("UNIFORM", "LOGIT_NORMAL"):
        report.refuse("timestep_distribution", f"there is no {way}; LOGIT_NORMAL is used")
    shift = None
    if report.is_on("dynamic_timestep_shifting", _SHIFT):
        report.skip("timestep_shift", "dynamic_timestep_shifting overrides it")
    else:
        shift = report.take_number(float, "timestep_shift", _SHIFT, 1)
    _put(report, way == "UNIFORM", shift)
