"""Turbo models: the training adapter, and evaluating on another denoiser."""

import json
import shutil

import pytest
import stock
import torch
from comfy_files import save
from project import same
from safetensors.torch import load_file

from safelight.configs import UserError
from safelight.models.sources import MINIATURES

WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"
# A layer's name in diffusers, and in an adapter's file.
LAYERS = {
    "anima": {"transformer_blocks.1.attn1.to_k": "lora_unet_blocks_1_self_attn_k_proj"},
    "krea2": {"transformer_blocks.1.attn.to_gate": "diffusion_model.blocks.1.attn.gate"},
    "z-image": {"layers.1.attention.to_v": "diffusion_model.layers.1.attention.to_v"},
}


def with_adapter(project, name, seed=0):
    """Write `adapter.safetensors`, and the folder `merged`, a model with that added to its weights."""
    tensors = {key: tensor.float() for key, tensor in load_file(MINIATURES / name / WEIGHTS).items()}
    ((layer, stem),), generator = LAYERS[name].items(), torch.Generator().manual_seed(seed)
    weight = tensors[f"{layer}.weight"]
    down, up = (
        torch.randn(shape, generator=generator) / 2 for shape in ((2, weight.shape[1]), (len(weight), 2))
    )
    adapter = {f"{stem}.lora_A.weight": down, f"{stem}.lora_B.weight": up, f"{stem}.alpha": torch.tensor(1.0)}
    save(project.root / "adapter.safetensors", adapter)
    weight += 0.5 * up @ down
    save(shutil.copytree(MINIATURES / name, project.root / "merged", dirs_exist_ok=True) / WEIGHTS, tensors)
    project.set(model={"source": f"miniature:{name}", "training_adapter": "adapter.safetensors"})


@pytest.mark.slow
@pytest.mark.parametrize(("name", "float8"), [("anima", False), ("krea2", True), ("z-image", False)])
@pytest.mark.thorough
def test_training_is_that_of_the_merged_model_and_nothing_else_has_the_adapter(filled, name, float8):
    with_adapter(filled, name)
    filled.set(train={"float8": float8}, evaluate={"prompts": ["a star"]}, export={"precision": "float32"})
    exported = filled.run().exports["kohya"]
    weights, norms, (base, tuned) = filled.weights(), filled.metrics("gradient_norm"), stock.samples(filled)
    assert sum(t.numel() for t in load_file(exported).values()) == sum(t.numel() for t in weights.values())
    if not float8:
        assert abs(stock.drawn(stock.load_lora(stock.pipeline(name), exported)) - tuned).max() <= 1
    filled.run("train", model={"source": "merged", "training_adapter": None})
    assert same(weights, filled.weights())
    assert norms == filled.metrics("gradient_norm")
    filled.run("evaluate", model={"training_adapter": None})
    assert not same(weights, filled.weights())
    assert (stock.samples(filled)[0] == base).all()


def test_its_weights_are_in_the_training_key_alone(fake):
    with_adapter(fake, "z-image")
    fake.run("train")
    shutil.copy(fake.root / "adapter.safetensors", fake.root / "copy.safetensors")
    assert not fake.run("train", model={"training_adapter": "copy.safetensors"}).having("ran")
    with_adapter(fake, "z-image", seed=1)
    assert fake.run("train").having("ran") == ["train"]


def test_an_adapter_that_does_not_fit_is_refused_before_any_encoding(filled):
    with_adapter(filled, "krea2")
    with pytest.raises(UserError, match=r"training_adapter: .* no layer for"):
        filled.run(model={"source": "miniature:z-image"})
    with pytest.raises(UserError, match=r"training_adapter: .* holds no LoRA"):
        filled.run(model={"training_adapter": f"merged/{WEIGHTS}"})
    assert not filled.packs("latents")


@pytest.mark.parametrize(("folder", "warns"), [("z-image-turbo", True), ("Z-Image-De-Turbo", False)])
def test_a_distilled_model_without_an_adapter_is_warned_of(filled, folder, warns):
    with_adapter(filled, "z-image")
    (filled.root / "merged").rename(filled.root / folder)
    assert not filled.open(model={"source": folder}).model.distillation_warning
    warning = filled.open(model={"source": folder, "training_adapter": None}).model.distillation_warning
    assert ("Set model.training_adapter" in (warning or "")) == warns


@pytest.mark.slow
@pytest.mark.thorough
def test_training_on_the_base_and_evaluating_on_its_turbo(filled):
    with_adapter(filled, "krea2")
    index = filled.root / "merged/model_index.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"is_distilled": True}))
    filled.set(
        model={"training_adapter": None}, evaluate={"prompts": ["a star"]}, export={"precision": "float32"}
    )
    exported, (_, on_base) = filled.run().exports["kohya"], stock.samples(filled)
    assert filled.run("evaluate", model={"evaluate_on": "merged"}).having("ran") == ["evaluate"]
    turbo, (_, on_turbo) = (
        stock.load_lora(stock.pipeline(filled.root / "merged"), exported),
        stock.samples(filled),
    )
    assert abs(stock.drawn(turbo) - on_turbo).max() <= 1 < abs(on_base - on_turbo).max()
    with pytest.raises(UserError, match="Give a model of the same family"):
        filled.run(model={"evaluate_on": "miniature:anima"})
