"""The noise levels that flow models train at."""

import tomllib
from pathlib import Path

import pytest
import torch

from safelight.configs import UserError, load_recipe
from safelight.configs.importers import ai_toolkit, onetrainer, sd_scripts
from safelight.trainer.families.z_image import ZImage
from safelight.trainer.objectives import flow_sigma

QUANTILES = (torch.arange(1000) + 0.5) / 1000
RECIPES = Path(__file__).parents[2] / "configs/recipes"


def share_under_half(shift, distribution="logit_normal"):
    return float((flow_sigma(QUANTILES, shift, distribution=distribution) < 0.5).float().mean())


def test_the_shares_of_low_noise_are_those_worked_out_by_hand():
    # Φ(-ln s) for a logit-normal, and 1 / (1 + s) for a uniform.
    assert [share_under_half(s) for s in (1, 2, 3, 6)] == pytest.approx([0.5, 0.244, 0.136, 0.037], abs=1e-3)
    assert [share_under_half(s, "uniform") for s in (1, 3)] == pytest.approx([0.5, 0.25], abs=1e-3)


def test_a_uniform_distribution_is_cut_off_at_the_range():
    found = flow_sigma(torch.tensor([0.25, 0.5, 0.75]), 3, (250, 750), "uniform")
    assert found.tolist() == pytest.approx([0.25, 0.5625, 0.75])  # the middle of 0.1 and 0.5, shifted


def test_the_shift_is_trainings_alone(filled, monkeypatch):
    times, predict = [], ZImage.predict
    monkeypatch.setattr(ZImage, "predict", lambda *all: times.append(1 - all[3]) or predict(*all))
    filled.set(model={"source": "miniature:z-image"})
    filled.run("text", train={"shift": 2, "timestep_distribution": "uniform"})
    (batch,), model = filled.batches(1), filled.train_step()[0].model
    model.measure(batch | {"quantile": torch.tensor([0.2])})
    assert float(times[0]) == pytest.approx(1 / 3)
    assert model.family.shift(batch["latents"]) == filled.last.model.scheduler["shift"] != 2


def test_a_model_that_is_no_flow_refuses_a_shift(filled):
    with pytest.raises(UserError, match=r"train\.shift is for flow models"):
        filled.open(train={"shift": 2})


@pytest.mark.parametrize("name", ["anima", "flux", "krea2", "qwen-image", "z-image-turbo"])
def test_ready_recipes_train_a_quarter_of_their_steps_at_low_noise(name):
    train = load_recipe(tomllib.loads((RECIPES / f"{name}-subject.toml").read_text("utf-8"))).train
    assert share_under_half(train.shift, train.timestep_distribution) >= 0.25


def of_sd_scripts(family, **options):
    return sd_scripts.translate(f"{family}_train_network.py", options, [], Path, from_gui=True)


def of_ai_toolkit(**train):
    process = {"type": "sd_trainer", "model": {"arch": "zimage"}, "network": {"linear": 4}, "train": train}
    return ai_toolkit.translate({"config": {"process": [process]}}, {}, Path)


def of_onetrainer(**options):
    return onetrainer.translate({"model_type": "KREA_2", "training_method": "LORA", **options}, {}, Path)


@pytest.mark.parametrize(
    ("report", "distribution", "shift", "unsupported"),
    [
        (of_sd_scripts("anima"), None, 1, []),
        (of_sd_scripts("anima", timestep_sampling="sigmoid", discrete_flow_shift=3), None, 1, []),
        (of_sd_scripts("flux"), "uniform", 3, []),
        (of_sd_scripts("flux", weighting_scheme="logit_normal", discrete_flow_shift=2), None, 2, []),
        (of_sd_scripts("flux", timestep_sampling="shift", discrete_flow_shift="3.1582"), None, 3.1582, []),
        (of_sd_scripts("flux", timestep_sampling="flux_shift"), None, None, []),
        (of_sd_scripts("flux", timestep_sampling="sigmoid", sigmoid_scale=2), None, 1, ["sigmoid_scale"]),
        (of_ai_toolkit(), None, 1, []),
        (of_ai_toolkit(timestep_type="linear"), "uniform", 1, []),
        (of_ai_toolkit(timestep_type="shift"), "uniform", None, []),
        (of_ai_toolkit(timestep_type="weighted"), "uniform", 1, ["train.timestep_type"]),
        (of_onetrainer(), "uniform", 1, []),
        (of_onetrainer(timestep_distribution="LOGIT_NORMAL", timestep_shift=2.5), None, 2.5, []),
        (of_onetrainer(timestep_distribution="COS_MAP"), None, 1, ["timestep_distribution"]),
        (of_onetrainer(dynamic_timestep_shifting=True, timestep_shift=2), "uniform", None, []),
    ],
)
def test_an_import_keeps_its_noise_levels(report, distribution, shift, unsupported):
    assert (report.get("train.timestep_distribution"), report.get("train.shift")) == (distribution, shift)
    assert [name for name in report.unsupported if "text_encoder" not in name] == unsupported
