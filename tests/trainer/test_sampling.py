"""A job loads its denoiser once, previews come from the model in training, and sampling is checked."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from project import daily, same
from replay import ReplayCapturer
from standins import counting, record_with, vary

from safelight.tasks.workers.process import WorkerFailed
from safelight.trainer.executors.fusion.base import ShadowWeights
from safelight.trainer.families.base import Family
from safelight.trainer.protocol.messages import UsingGraphs
from safelight.trainer.protocol.requests import GenerateSamples

pytestmark = pytest.mark.slow


@pytest.fixture
def sampled(filled):
    filled.set(
        train={"steps": 4, "learning_rate": 0.02, "compile": False},
        evaluate={"prompts": ["a star", "a ring"]},
    )
    return filled


@pytest.fixture
def loads(monkeypatch):
    found, load = [], Family._load
    monkeypatch.setattr(
        Family, "_load", lambda self, name, *rest: found.append(name) or load(self, name, *rest)
    )
    return found


def pictures(stages):
    paths = sorted(Path(stages.outcome.files["samples"]).glob("*.png"))
    return {path.name: np.array(Image.open(path), int) for path in paths}


def alike(found, expected, tolerance=1):
    return found.keys() == expected.keys() and all(
        abs(found[n] - expected[n]).max() <= tolerance for n in found
    )


@pytest.mark.thorough
def test_a_job_loads_each_model_once_and_a_stage_by_itself_gives_the_same(sampled, loads):
    together = pictures(sampled.run("evaluate", train={"sample_every": 1, "save_every": 1}))
    assert sorted(loads) == ["text_encoder", "text_encoder_2", "unet", "vae"]
    scores = sampled.outcome.evaluation.scores
    alone = sampled.run(only="evaluate", force=["evaluate"], train={"save_every": 1})
    assert alone.counts("evaluate") == (10, 0)
    assert alike(pictures(alone), together, 0)
    assert sampled.outcome.evaluation.scores == scores


@pytest.mark.parametrize("recipe", daily(["lora", "pivotal", "lllite", "full", "flux", "z-image"], "lora"))
@pytest.mark.thorough
def test_previews_leave_the_weights_as_they_are_and_serve_the_evaluation(sampled, recipe, monkeypatch):
    record_with(monkeypatch)
    vary(sampled, recipe).set(train={"save_every": 2}, method={"ema": 0.5} if recipe == "pivotal" else {})
    plain = pictures(sampled.run("evaluate", store="plain"))
    expected = sampled.weights()
    stages = sampled.run("evaluate", train={"sample_every": 2})
    assert same(sampled.weights(), expected)
    assert stages.counts("evaluate") == (2, 4)
    assert alike(pictures(stages), plain)
    assert "without" not in stages.notes


@pytest.mark.thorough
def test_further_previews_capture_nothing(sampled, monkeypatch):
    def captures(every):
        record_with(monkeypatch, counting(events := []))
        sampled.run("train", store=f"every-{every}", train={"sample_every": every})
        return events.count("capture")

    assert captures(1) == captures(3) == captures(None) + 1


@pytest.mark.thorough
def test_another_run_finds_the_base_models_samples(sampled):
    assert sampled.run("evaluate").counts("evaluate") == (4, 0)
    assert sampled.run("evaluate", name="other", seed=1, method={"rank": 2}).counts("evaluate") == (2, 2)


class Stuck(ReplayCapturer):
    def capture(self, work):
        super().capture(work)
        return lambda: None


@pytest.mark.parametrize("fault", ["fused layers", "CUDA graphs"])
@pytest.mark.thorough
def test_a_fast_path_that_samples_wrongly_is_left_out(sampled, fault, monkeypatch):
    expected = pictures(sampled.run("evaluate"))
    if fault == "CUDA graphs":
        record_with(monkeypatch, Stuck)
    else:
        monkeypatch.setattr(ShadowWeights, "_scaled", lambda self, tensor: 1.1 * tensor)
    stages = sampled.run("evaluate", force=["evaluate"])
    assert f"Sampling continues without {fault}" in stages.notes
    assert alike(pictures(stages), expected)


def test_a_worker_that_fails_while_sampling_with_graphs_is_followed_by_an_eager_one(fake, monkeypatch):
    worker = fake.worker
    call = worker.call

    def failing(self, request, job, listener):
        if isinstance(request, GenerateSamples) and job.recipe.train.executor != "eager":
            listener(UsingGraphs())
            raise WorkerFailed("CUDA error")
        return call(self, request, job, listener)

    monkeypatch.setattr(worker, "call", failing)
    stages = fake.run(evaluate={"prompts": ["a star"]})
    assert "Sampling with CUDA graphs failed (CUDA error)" in stages.notes
    assert stages.exports
