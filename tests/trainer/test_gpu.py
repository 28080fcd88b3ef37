"""The tests that need CUDA, the most valuable first. `benchmarks/gpu.py` runs them, without Prefect."""

import pytest
import torch
from standins import RECIPES, vary, with_history

from safelight.configs.errors import Stopped
from safelight.trainer import step
from safelight.trainer.executors import compile

pytestmark = pytest.mark.gpu
_LONG = [pytest.mark.slow, pytest.mark.thorough]


def agrees_with_eager_training(project, device, stop_at=None, **settings):
    project.set(train={"device": device})
    project.run("train", store="eager", train={"executor": "eager"})
    expected = project.metrics("gradient_norm")
    if stop_at:
        with pytest.raises(Stopped):
            project.run("train", stop_at=stop_at, train=settings)
    stages = project.run(train=settings)
    assert "CUDA graphs" in stages["train"].details["ways"], stages.notes
    assert "continues without" not in stages.notes
    return project.metrics("gradient_norm") == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize("recipe", RECIPES)
def test_cuda_graphs_agree_with_eager_training(filled, gpu, recipe):
    assert agrees_with_eager_training(vary(filled, recipe), gpu)


@pytest.mark.parametrize("recipe", ["lora", "flux in nf4", "krea2 in int8"])
def test_previews_and_evaluation_replay_graphs_and_change_no_step(filled, gpu, recipe):
    vary(filled, recipe).set(train={"device": gpu, "compile": False}, evaluate={"prompts": ["a star"]})
    filled.run("train", store="plain")
    expected = filled.metrics("gradient_norm")
    stages = filled.run(train={"sample_every": 1})
    assert "CUDA graphs" in stages["train"].details["ways"]
    assert " without " not in stages.notes
    assert filled.metrics("gradient_norm") == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize("optimizer", ["adamw8bit", "prodigy"])
def test_optimizers_that_do_not_wait_agree_with_their_libraries(filled, gpu, optimizer):
    vary(filled, "lora").set(train={"optimizer": optimizer})
    assert agrees_with_eager_training(filled, gpu, stop_at=2)


@pytest.mark.parametrize("limit", [8, 1])
def test_cuda_graphs_agree_through_cycles_late_shapes_and_a_resume(filled, gpu, limit, monkeypatch):
    monkeypatch.setattr(step, "max_graphs", lambda vram: limit)
    assert agrees_with_eager_training(with_history(filled, "pivotal", monkeypatch), gpu, stop_at=3)


@pytest.mark.parametrize("recipe", RECIPES)
def test_cuda_graphs_agree_with_checkpointing(filled, gpu, recipe):
    assert agrees_with_eager_training(vary(filled, recipe), gpu, gradient_checkpointing=True)


@pytest.mark.parametrize(
    "recipe", [name if name == "lora" else pytest.param(name, marks=_LONG) for name in RECIPES]
)
def test_cuda_graphs_agree_with_compiled_blocks(filled, gpu, recipe, monkeypatch):
    if gpu == "cpu":  # the stand-in records operators, and cannot see Inductor's kernels
        monkeypatch.setattr(compile, "BACKEND", "eager")
    torch._dynamo.reset()  # or earlier tests' variants would use up the limit, and blocks run uncompiled
    assert agrees_with_eager_training(vary(filled, recipe), gpu, compile=True)
