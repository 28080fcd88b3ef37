"""Fully fine-tuning the flow families: their files have the original names, and load in stock diffusers."""

from pathlib import Path

import comfy_files
import numpy as np
import pytest
import stock
import torch
from architectures import build
from full_size import full_size_family
from PIL import Image
from project import daily, same
from safetensors.torch import load_file

from safelight.configs import UserError
from safelight.configs.errors import SafelightError
from safelight.models.sources import MINIATURES
from safelight.trainer.families.flow import FlowFamily

FLOWS = ["flux", "anima", "krea2", "z-image", "flux3", "qwen-image"]
FULL = {"kind": "full"}


def originals(name, tensors):
    """For all but FLUX, diffusers' own converter checks these names."""
    return (
        comfy_files.original_flux_names(tensors)
        if name == "flux"
        else comfy_files.original_denoiser(name, tensors)
    )


def denoiser_in(file):
    return {
        key.removeprefix("net."): each for key, each in load_file(file).items() if "llm_adapter" not in key
    }


@pytest.mark.slow
@pytest.mark.parametrize("name", daily(FLOWS, "z-image"))
def test_both_files_hold_the_trained_denoiser_and_the_folder_draws_the_evaluated_picture(filled, name):
    filled.set(model={"source": f"miniature:{name}"}, method=FULL, evaluate={"prompts": ["a star"]})
    exports = filled.run().exports
    trained = {key.removeprefix("transformer."): each.half() for key, each in filled.weights().items()}
    assert same(denoiser_in(exports["checkpoint"]), originals(name, trained))
    pipe, (base, tuned) = stock.pipeline(exports["pipeline"]), stock.samples(filled)
    assert same({key: each.half() for key, each in pipe.transformer.named_parameters()}, trained)
    options = stock.FLUX_GUIDANCE if name == "flux" else {}
    (image,) = stock.draw(pipe, ["a star"], steps=2, width=64, height=64, **options)
    on_white = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    drawn = np.array(on_white, int)[..., :3]
    assert abs(drawn - tuned).max() <= 2 < 10 < abs(base - tuned).max()


@pytest.mark.slow
@pytest.mark.parametrize("name", daily(FLOWS, "anima"))
def test_at_full_size_the_single_file_has_the_original_names_and_shapes(name):
    family = full_size_family(name, torch.device("cpu"), method=FULL)
    denoiser = build(name, "transformer", "meta")
    found = family.single_file_tensors({"transformer": denoiser})
    expected = originals(name, dict(denoiser.named_parameters()))
    conditioner = [key for key in found if key.startswith("net.llm_adapter.")]
    assert bool(conditioner) == (name == "anima")
    shapes = {key.removeprefix("net."): each.shape for key, each in found.items() if key not in conditioner}
    assert shapes == {key: each.shape for key, each in expected.items()}
    assert family.spec.denoiser_weights == pytest.approx(denoiser.num_parameters(), rel=0.01)


@pytest.mark.slow
def test_the_single_file_is_a_base_model_and_needs_no_folder(filled):
    filled.set(model={"source": "miniature:flux"}, method=FULL, export={"formats": ["checkpoint"]})
    first = filled.run().exports["checkpoint"]
    card = Path(first).with_suffix(".md").read_text("utf-8")
    assert "models/diffusion_models" in card
    assert "FluxTransformer2DModel.from_single_file('test.safetensors'" in card
    folder = MINIATURES / "flux"
    encoders = [
        str(next((folder / part).glob("*.safetensors"))) for part in ("text_encoder", "text_encoder_2")
    ]
    model = {"source": first, "configs": str(folder), "text_encoders": encoders, "vae": str(folder / "vae")}
    filled.set(name="second", model=model, train={"learning_rate": 1e-30}, export={"formats": None})
    exports = filled.run().exports
    assert exports.keys() == {"checkpoint"}
    assert same(load_file(exports["checkpoint"]), load_file(first))
    with pytest.raises(UserError, match="needs a base model that is one diffusers folder"):
        filled.run(export={"formats": ["pipeline"]})


@pytest.mark.slow
def test_a_single_file_with_two_layers_swapped_is_not_published(filled, monkeypatch):
    def swapped(family, components, tensors=FlowFamily.single_file_tensors):
        found, (a, b) = tensors(family, components), (f"layers.0.feed_forward.w{n}.weight" for n in (1, 3))
        return found | {a: found[b], b: found[a]}

    monkeypatch.setattr(FlowFamily, "single_file_tensors", swapped)
    with pytest.raises(SafelightError, match=r"checkpoint export.*differs from the trained model"):
        filled.run(model={"source": "miniature:z-image"}, method=FULL, export={"formats": ["checkpoint"]})


@pytest.mark.slow
def test_updates_far_below_a_step_of_bfloat16_add_up(filled):
    train = {"steps": 4, "learning_rate": 1e-6, "precision": "bfloat16", "weight_decay": 0}
    filled.run("train", model={"source": "miniature:z-image"}, method=FULL, train=train)
    name = "layers.0.attention.to_q.weight"
    base = load_file(MINIATURES / "z-image/transformer/diffusion_pytorch_model.safetensors")[name].float()
    trained = filled.weights()[f"transformer.{name}"]
    assert (trained.bfloat16() == base.bfloat16()).float().mean() > 0.8
    assert (trained != base).float().mean() > 0.98
