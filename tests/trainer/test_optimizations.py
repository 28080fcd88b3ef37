"""Fused layers and compiled blocks give the gradients of the plain PEFT path, or are not used."""

import functools
import math
import re

import pytest
import torch
from project import same
from standins import RECIPES, record_with, vary
from torch._dynamo.testing import CompileCounterWithBackend

from safelight.trainer.executors import compile, rounding, verify
from safelight.trainer.executors.fusion import base, fusion_of
from safelight.trainer.families.stable_diffusion import StableDiffusionXL
from safelight.trainer.schedule import phases

FROZEN = [name for name in RECIPES if name != "full"]


@pytest.fixture(autouse=True)
def _nothing_compiled():
    torch._dynamo.reset()


def gradients(project, **train):
    """Of each weight, over every shape of batch, away from the adapter's zero start."""
    project.run("text", train=train)
    train_step, step_loader = project.train_step()
    generator, shapes = torch.Generator().manual_seed(0), functools.partial(step_loader.shapes, range(1, 4))
    for weight in train_step.method.weights.values():
        weight.data += 0.03 * torch.randn(weight.shape, generator=generator)
    train_step.set_phase(phases(project.last.recipe, 4)[-1], shapes, 1)
    for batch in shapes():
        train_step.executor.backward(batch, torch.tensor(1.0))
    return train_step.executor.optimizations, {
        name: weight.grad for name, weight in train_step.method.weights.items()
    }


def assert_close(found, expected, tolerance):
    floor = tolerance * max(gradient.norm() for gradient in expected.values()) / 1000
    assert floor > 0
    for name, gradient in expected.items():
        assert (found[name] - gradient).norm() <= tolerance * gradient.norm() + floor, name


@pytest.mark.slow
@pytest.mark.parametrize("recipe", FROZEN)
@pytest.mark.thorough
def test_fused_gradients_are_the_plain_ones(filled, recipe, monkeypatch):
    # A fused layer rounds its columns and activations to int8 with other scales, which would hide a fault.
    monkeypatch.setattr("safelight.trainer.weights.quantized._column_scale", lambda w: w.new_ones(w.shape[1]))
    monkeypatch.setattr("safelight.trainer.weights.quantized._suits_integers", lambda *_: False)
    optimizations, expected = gradients(vary(filled, recipe), executor="eager")
    assert not optimizations
    for checkpointing in (False, True):
        optimizations, found = gradients(filled, gradient_checkpointing=checkpointing)
        assert optimizations == ["fused layers", *["gradient checkpointing"] * checkpointing]
        assert_close(found, expected, 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["lora", "lllite", "flux in float8"])
@pytest.mark.thorough
def test_in_half_precision_fusing_rounds_no_worse_than_the_plain_path(filled, recipe):
    def flat(**train):
        return torch.cat([gradient.flatten() for gradient in gradients(filled, **train)[1].values()])

    vary(filled, recipe)
    exact, plain, fused = flat(fuse=False), flat(precision="bfloat16", fuse=False), flat(precision="bfloat16")
    assert not fused.equal(plain)
    assert (fused - exact).norm() < 1.5 * (plain - exact).norm()


@pytest.mark.slow
@pytest.mark.thorough
def test_a_fusion_that_is_wrong_is_left_out(filled, monkeypatch):
    filled.run("train", train={"fuse": False})
    expected = filled.weights()
    monkeypatch.setattr(base.ShadowWeights, "_scaled", lambda self, tensor: 1.1 * tensor)
    stages = filled.run("train", force=["train"])
    assert "without fused layers, which is slower (the " in stages.notes
    assert same(expected, filled.weights())


def test_sd15s_projections_are_products_in_a_fused_pass_and_convolutions_after_it(filled):
    filled.run("text", model={"source": "miniature:sd15"})
    model = filled.train_step()[0].model
    projection = model.denoiser.mid_block.attentions[0]

    def state():
        return projection.use_linear_projection, type(projection.proj_in).__name__ == "Conv2d"

    with torch.no_grad(), fusion_of(model.family, model.components, torch.float32).applied():
        assert state() == (True, False)
    assert state() == (False, True)


def checks(project, **train):
    project.run("text", train=train)
    train_step, step_loader = project.train_step()
    train_step.set_phase(
        phases(project.last.recipe, 2)[0], functools.partial(step_loader.shapes, range(1, 2)), 1
    )
    return train_step.executor.checks


def percentages(check):
    """The difference, its limit, and the noise if that was measured."""
    return [float(number) for number in re.findall(r"([\d.e-]+)%", check.detail)]


def test_each_fast_path_that_was_tried_has_one_check(filled, monkeypatch):
    record_with(monkeypatch)
    monkeypatch.setattr(
        torch, "compile", lambda forward, **_: lambda *given, **named: 2 * forward(*given, **named)
    )
    found = checks(filled, compile=True)
    expected = [("fused layers", True), ("compiled blocks", False), ("CUDA graphs", True)]
    assert [(check.name, check.ok) for check in found] == expected
    assert [error <= limit for error, limit, *_ in map(percentages, found)] == [True, False, True]
    assert checks(filled, executor="eager") == []


def test_a_right_fusion_of_a_model_that_rounds_badly_passes(filled, monkeypatch):
    predict = StableDiffusionXL.predict

    def sensitive(self, *arguments):  # the ripple magnifies the prediction's rounding
        predicted = predict(self, *arguments).float()
        return predicted + (128 * predicted).sin() / 128

    (usual,) = checks(filled, precision="float16")
    monkeypatch.setattr(StableDiffusionXL, "predict", sensitive)
    (check,) = checks(filled, precision="float16")
    assert check.ok
    assert percentages(check)[0] > 3 * percentages(usual)[1]  # far past the limit that suits the usual model


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "fault"), [("bfloat16", 1.12), ("float16", 1.02), ("float32", 1.005)])
@pytest.mark.thorough
def test_a_fusion_that_is_wrong_by_little_more_than_rounding_fails(filled, monkeypatch, precision, fault):
    (right,) = checks(filled, precision=precision)
    add_gradients = base.ShadowWeights.add_gradients

    def too_much(self):
        for part in self.parts:
            part.grad = part.grad * fault
        add_gradients(self)

    monkeypatch.setattr(base.ShadowWeights, "add_gradients", too_much)
    (wrong,) = checks(filled, precision=precision)
    assert (right.ok, wrong.ok) == (True, False)
    assert percentages(wrong)[0] == pytest.approx(100 * (fault - 1), rel=0.2)


def test_the_limit_is_three_times_the_noise_between_a_floor_and_a_ceiling():
    noises = (0, 0.02, 0.5, math.inf)
    assert [rounding.limit_for(noise, 2**-7) for noise in noises] == pytest.approx([2**-6, 0.06, 0.25, 2**-6])
    assert rounding.limit_for(0, 2**-23) == 0.001


def test_a_nudge_is_one_rounding_step_and_is_taken_back():
    values = torch.tensor([1.0, 1 + 2**-7, -4.0])
    weight, batch = (
        torch.nn.Parameter(values.clone()),
        {"latents": values.clone(), "quantile": values, "ids": values},
    )
    with rounding.nudged(batch, [weight], 2**-7) as moved:
        assert moved["latents"].tolist() == weight.tolist() == [1 + 2**-7, 1.0, -4 - 2**-5]
        assert moved["quantile"].equal(values)
    assert weight.equal(values)
    assert batch["latents"].equal(values)


@pytest.mark.slow
@pytest.mark.thorough
def test_checkpoints_go_between_fused_and_plain_runs_and_export_alike(filled):
    filled.run("train", train={"fuse": False})
    assert not filled.run("train").having("ran")
    stages = filled.run(train={"steps": 4})
    assert stages.counts("train") == (2, 2)
    mixed = filled.weights()
    filled.run("train", force=["train"], train={"steps": 4})
    assert_close(mixed, filled.weights(), 1e-2)


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.parametrize("recipe", ["lora", "lllite", "flux in float8"])
def test_compiled_gradients_are_the_plain_ones(filled, recipe):
    _, expected = gradients(vary(filled, recipe), fuse=False)
    optimizations, found = gradients(filled, compile=True, gradient_checkpointing=True)
    assert optimizations == ["fused layers", "compiled blocks", "gradient checkpointing"]
    assert_close(found, expected, 1e-3)


@pytest.mark.slow
@pytest.mark.thorough
def test_forty_buckets_short_batches_long_captions_and_priors_compile_each_block_twice(project, monkeypatch):
    sizes = [(width, height) for width in range(64, 176, 16) for height in range(64, 160, 16)][:40]
    for index, size in enumerate(sizes + sizes[:5] * 2):
        project.add_image(f"{index}.png", index, "red " * (1, 80, 160)[index % 3], size)
    project.add_image("../class/a.png", 99)
    monkeypatch.setattr(compile, "BACKEND", counter := CompileCounterWithBackend("eager"))
    stages = project.run(
        "train",
        buckets={"resolution": 160, "step": 16, "upscale": False},
        prior={"prompt": "a star", "path": "class"},
        train={"steps": None, "epochs": 1, "batch_size": 2, "compile": True},
    )
    dataset = project.last.dataset()
    assert {*zip(dataset.column("width"), dataset.column("height"), strict=True)} == set(sizes)
    assert "compiled blocks" in stages["train"].details["ways"]
    assert counter.frame_count == 2 * 2  # for each width: one image, and more


@pytest.mark.slow
def test_a_compiler_that_fails_is_left_out(filled, monkeypatch):
    def lacking(graph, inputs):
        raise RuntimeError("Cannot find a working triton installation")

    record_with(monkeypatch)
    monkeypatch.setattr(compile, "BACKEND", lacking)
    stages = filled.run("train", train={"compile": True})
    assert stages["train"].details["ways"] == ["CUDA graphs", "fused layers"]
    assert "without compiled blocks" in stages.notes


def test_fusing_is_checked_on_a_corner_of_every_image_in_the_batch():
    sizes = {"latents": (64, 40), "mask": (64, 40), "control": (512, 320), "prompt_embeds": (77, 64)}
    cut = verify.corner({name: torch.zeros(2, 1, *size) for name, size in sizes.items()})
    expected = {"latents": (16, 8), "mask": (16, 8), "control": (128, 64), "prompt_embeds": (77, 64)}
    assert {name: tensor.shape[2:] for name, tensor in cut.items()} == expected
