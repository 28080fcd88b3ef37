"""Fused layers and compiled blocks give the gradients of the plain PEFT path, or are not used."""

import functools

import pytest
import torch
from project import same
from standins import RECIPES, record_with, vary
from torch._dynamo.testing import CompileCounterWithBackend

from safelight.trainer.executors import compiling, graph
from safelight.trainer.fusion import base
from safelight.trainer.timeline import phases

FROZEN = [name for name in RECIPES if name != "full"]


@pytest.fixture(autouse=True)
def _nothing_compiled():
    torch._dynamo.reset()


def gradients(project, **train):
    """Of each weight, over every shape of batch, away from the adapter's zero start."""
    project.run("text", train=train)
    learner, syllabus = project.learner()
    generator, shapes = torch.Generator().manual_seed(0), functools.partial(syllabus.shapes, range(1, 4))
    for weight in learner.method.weights.values():
        weight.data += 0.03 * torch.randn(weight.shape, generator=generator)
    learner.enter(phases(project.last.recipe, 4)[-1], shapes, 1)
    for batch in shapes():
        learner.executor.backward(batch, torch.tensor(1.0))
    return learner.executor.ways, {name: weight.grad for name, weight in learner.method.weights.items()}


def assert_close(found, expected, tolerance):
    floor = tolerance * max(gradient.norm() for gradient in expected.values()) / 1000
    assert floor > 0
    for name, gradient in expected.items():
        assert (found[name] - gradient).norm() <= tolerance * gradient.norm() + floor, name


@pytest.mark.parametrize("recipe", FROZEN)
def test_fused_gradients_are_the_plain_ones(filled, recipe):
    ways, expected = gradients(vary(filled, recipe), executor="eager")
    assert not ways
    for checkpointing in (False, True):
        ways, found = gradients(filled, gradient_checkpointing=checkpointing)
        assert ways == ["fused layers", *["gradient checkpointing"] * checkpointing]
        assert_close(found, expected, 1e-3)


@pytest.mark.parametrize("recipe", ["lora", "lllite", "flux in float8"])
def test_in_half_precision_fusing_rounds_no_worse_than_the_plain_path(filled, recipe):
    def flat(**train):
        return torch.cat([gradient.flatten() for gradient in gradients(filled, **train)[1].values()])

    vary(filled, recipe)
    exact, plain, fused = flat(fuse=False), flat(precision="bfloat16", fuse=False), flat(precision="bfloat16")
    assert not fused.equal(plain)
    assert (fused - exact).norm() < 1.5 * (plain - exact).norm()


def test_a_fusion_that_is_wrong_is_left_out(filled, monkeypatch):
    filled.run("train", train={"fuse": False})
    expected = filled.weights()
    monkeypatch.setattr(base.Copies, "_scaled", lambda self, tensor: 1.1 * tensor)
    stages = filled.run("train", force=["train"])
    assert "without fused layers, which is slower (the " in stages.notes
    assert same(expected, filled.weights())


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
    ways, found = gradients(filled, compile=True, gradient_checkpointing=True)
    assert ways == ["fused layers", "compiled blocks", "gradient checkpointing"]
    assert_close(found, expected, 1e-3)


@pytest.mark.slow
def test_forty_buckets_short_batches_long_captions_and_priors_compile_each_block_twice(project, monkeypatch):
    sizes = [(width, height) for width in range(64, 176, 16) for height in range(64, 160, 16)][:40]
    for index, size in enumerate(sizes + sizes[:5] * 2):
        project.add_image(f"{index}.png", index, "red " * (1, 80, 160)[index % 3], size)
    project.add_image("../class/a.png", 99)
    monkeypatch.setattr(compiling, "BACKEND", counter := CompileCounterWithBackend("eager"))
    stages = project.run(
        "train",
        buckets={"resolution": 160, "step": 16, "upscale": False},
        prior={"prompt": "a star", "path": "class"},
        train={"steps": None, "epochs": 1, "batch_size": 2, "compile": True},
    )
    corpus = project.last.corpus
    assert {*zip(corpus.column("width"), corpus.column("height"), strict=True)} == set(sizes)
    assert "compiled blocks" in stages["train"].details["ways"]
    assert counter.frame_count == 2 * 2  # for each width: one image, and more


@pytest.mark.parametrize(("seconds", "compiles"), [(1, False), (100, True)])
def test_blocks_are_compiled_only_if_the_run_repays_it(filled, monkeypatch, seconds, compiles):
    record_with(monkeypatch)
    monkeypatch.setattr(graph.GraphExecutor, "seconds", lambda self, batch: seconds)
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    assert ("compiled blocks" in filled.run("train")["train"].details["ways"]) == compiles


def test_a_compiler_that_fails_is_left_out(filled, monkeypatch):
    def lacking(graph, inputs):
        raise RuntimeError("Cannot find a working triton installation")

    record_with(monkeypatch)
    monkeypatch.setattr(compiling, "BACKEND", lacking)
    stages = filled.run("train", train={"compile": True})
    assert stages["train"].details["ways"] == ["CUDA graphs", "fused layers"]
    assert "without compiled blocks" in stages.notes
