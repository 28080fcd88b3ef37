import json
from pathlib import Path

import diffusers
import numpy as np
import pytest
import stock
import torch
from PIL import Image
from project import same
from safetensors.torch import load_file

from safelight.configs import UserError
from safelight.trainer import objectives
from safelight.trainer.export.formats import FORMATS
from safelight.trainer.families import base, family_of
from safelight.trainer.methods import Trainable


@pytest.fixture
def flux(filled):
    filled.set(model={"source": "miniature:flux"}, export={"precision": "float32"})
    return filled


def make_dev(project):
    """With dev's guidance input and its shift by resolution."""
    folder = project.own_model("flux")
    old = diffusers.FluxTransformer2DModel.from_pretrained(folder / "transformer")
    torch.manual_seed(0)
    new = diffusers.FluxTransformer2DModel.from_config(old.config, guidance_embeds=True)
    new.load_state_dict(old.state_dict(), strict=False)
    new.save_pretrained(folder / "transformer")
    path = folder / "scheduler/scheduler_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"use_dynamic_shifting": True}))


def test_the_shift_and_sigma_by_hand():
    assert [objectives.flow_shift(n, (256, 4096), (0.5, 1.15)) for n in (256, 4096)] == pytest.approx(
        np.exp([0.5, 1.15])
    )
    plain = 1 / (1 + np.exp(-1))  # at one standard deviation
    assert objectives.flow_sigma(torch.tensor([0.5, 0.841345]), 3).tolist() == pytest.approx(
        [0.75, 3 * plain / (1 + 2 * plain)], abs=1e-5
    )


@torch.no_grad()
@pytest.mark.parametrize("length", [32, 100])
def test_conditioning_is_stock_diffusers(project, length):
    caption = "a red star! " * 30
    project.add_image("a.png", 0, caption)
    stages = project.run("text", model={"source": "miniature:flux"}, captions={"max_tokens": length})
    assert "lose" in stages.notes
    states, pooled, _ = stock.pipeline("flux").encode_prompt(caption.strip(), max_sequence_length=length)
    (batch,) = project.batches(1)
    assert batch["prompt_embeds"].equal(states)
    assert batch["pooled"].equal(pooled)


@pytest.mark.slow
@pytest.mark.parametrize("version", ["schnell", "dev"])
def test_stock_diffusers_draws_what_evaluate_drew_and_t5_never_meets_the_transformer(
    flux, version, monkeypatch
):
    if version == "dev":
        make_dev(flux)
    loads, load = [], base.Family.load
    monkeypatch.setattr(
        base.Family,
        "load",
        lambda self, names, *a, **k: loads.append(list(names)) or load(self, names, *a, **k),
    )
    flux.set(
        evaluate={"prompts": [{"prompt": "a star", "size": [96, 64]}]},
        prior={"prompt": "a", "images": 1, "steps": 1},
    )
    outcome = flux.run(train={"learning_rate": 0.05, "save_every": 1}, method={"rank": 4, "alpha": 2}).outcome
    assert not any({"transformer", "text_encoder_2"} <= set(names) for names in loads)
    pipe = diffusers.DiffusionPipeline.from_pretrained(flux.last.model.folder, torch_dtype=torch.float32)
    options = {"max_sequence_length": 32, **({} if version == "dev" else stock.FLUX_GUIDANCE)}
    drawn = stock.draw(
        stock.load_lora(pipe, outcome.exports["diffusers"]), ["a star"], 2, width=96, height=64, **options
    )
    folder = Path(outcome.files["grid"]).parent
    before, after = (np.array(Image.open(folder / name / "0-0.png"), int) for name in ("base", "step-2"))
    assert abs(before - after).max() > 20
    assert abs(np.array(drawn[0], int) - after).max() <= 1


def test_a_lora_goes_on_from_its_fused_kohya_file(flux):
    flux.set(method={"rank": 4, "targets": ["to_k", "proj_mlp"]})
    exports, weights = flux.run().exports, flux.weights()
    up = load_file(exports["kohya"])["lora_unet_single_blocks_0_linear1.lora_up.weight"]
    assert up.shape == (7 * 128, 16)
    flux.run(
        "train", method={"init": exports["kohya"]}, train={"learning_rate": 1e-30}, export={"to": "second"}
    )
    assert same(weights, flux.weights())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"method": {"kind": "lllite"}}, "does not work with FLUX"),
        ({"method": {"text_encoders": True}}, "always frozen"),
        ({"train": {"min_snr_gamma": 5}}, "do not apply to FLUX"),
        ({"buckets": {"step": 8}}, "multiples of 16"),
    ],
)
def test_what_flux_cannot_do_is_refused_before_anything_loads(flux, changes, message):
    with pytest.raises(UserError, match=message):
        flux.open(**changes)


def test_a_full_size_kohya_file_converts_back_through_diffusers(flux):
    run = flux.open(method={"rank": 2, "alpha": 1})
    with torch.device("meta"):
        transformer = diffusers.FluxTransformer2DModel(guidance_embeds=True)
    component = run.model.components["transformer"].model_copy(update={"config": dict(transformer.config)})
    model = run.model.model_copy(update={"components": {**run.model.components, "transformer": component}})
    family, generator = family_of(model, run.recipe, torch.device("cpu")), torch.Generator().manual_seed(0)
    shapes = Trainable(family, {"transformer": transformer}).weights
    weights = {name: torch.randn(weight.shape, generator=generator) for name, weight in shapes.items()}
    tensors = FORMATS["kohya"](family, {}).tensors(weights)
    assert len(tensors) == 3 * (19 * 8 + 38 * 2)
    back = diffusers.FluxPipeline.lora_state_dict(dict(tensors))
    assert back.keys() == weights.keys()
    for a, b in ((name, name.replace("lora_A", "lora_B")) for name in weights if "lora_A" in name):
        probe = torch.randn(weights[a].shape[1], generator=generator)
        assert torch.allclose(
            back[b] @ (back[a] @ probe), 0.5 * weights[b] @ (weights[a] @ probe), rtol=1e-3, atol=1e-2
        )


@pytest.mark.parametrize("shift", [1, 3.16])
def test_timestep_range_bounds_the_timesteps_and_keeps_the_distributions_shape(shift):
    uniform = (torch.arange(10_000) + 0.5) / 10_000
    whole, cut = (
        objectives.flow_sigma(uniform, shift),
        objectives.flow_sigma(0.2 + 0.6 * uniform, shift, (200, 800)),
    )
    inside, places = whole[(whole >= 0.2) & (whole <= 0.8)], torch.tensor([0.01, 0.25, 0.5, 0.75, 0.99])
    assert (cut.min(), cut.max()) == pytest.approx((0.2, 0.8), abs=0.01)
    assert cut.quantile(places).allclose(inside.quantile(places), atol=2e-3)


def test_training_shows_the_transformer_only_timesteps_in_the_range(flux, monkeypatch):
    seen, forward = [], diffusers.FluxTransformer2DModel.forward

    def watched(self, *arguments, **options):
        seen.extend(options["timestep"].tolist())
        return forward(self, *arguments, **options)

    monkeypatch.setattr(diffusers.FluxTransformer2DModel, "forward", watched)
    flux.run("train", train={"timestep_range": [100, 300], "batch_size": 4, "fuse": False})
    assert 0.1 <= min(seen) < max(seen) <= 0.3
