"""Whole training runs through replayed graphs, with the stand-in for capture."""

import pytest
import torch
from project import same
from replay import ReplayCapturer
from standins import RECIPES, counting, fail_unless_eager, record_with, vary, with_history
from torch.utils._python_dispatch import TorchDispatchMode

from safelight.configs.errors import Stopped
from safelight.tasks.workers.process import WorkerFailed
from safelight.trainer import step
from safelight.trainer.executors.graph import GraphExecutor
from safelight.trainer.step import TrainStep

_IN_EVERY_SUITE = ("flux in float8",)


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        *(pytest.param(name, {}, marks=pytest.mark.slow) for name in _IN_EVERY_SUITE),
        *(
            pytest.param(name, settings, marks=[pytest.mark.slow, pytest.mark.thorough])
            for name in RECIPES
            for settings in ({}, {"precision": "bfloat16", "gradient_checkpointing": True})
            if settings or name not in _IN_EVERY_SUITE
        ),
    ],
    ids=str,
)
def test_replayed_training_equals_eager_through_cycles_accumulation_late_shapes_and_a_resume(
    filled, recipe, settings, monkeypatch
):
    with_history(filled, recipe, monkeypatch).set(train=settings)
    filled.run("train", store="eager")
    expected, late, add_late = filled.weights(), [], GraphExecutor._add_late
    record_with(monkeypatch, counting(events := []))
    monkeypatch.setattr(GraphExecutor, "_add_late", lambda *both: (late.append(None), add_late(*both)))
    with pytest.raises(Stopped):
        filled.run("train", stop_at=3)
    stages = filled.run("train")
    assert stages.counts("train") == (1, 3)
    assert stages["train"].details["ways"][0] == "CUDA graphs"
    assert "without" not in stages.notes
    assert late
    assert events.count("replay") == 4 * 2 + 2 * events.count("capture")  # every pass, and the self-checks
    assert same(expected, filled.weights())


@pytest.mark.slow
@pytest.mark.thorough
def test_the_most_frequent_shapes_get_the_graphs(filled, monkeypatch):
    filled.add_image("wide.png", 9, "a star", (120, 40))
    filled.add_image("tall.png", 8, "a star", (40, 120))
    filled.run("train", train={"steps": 6})
    expected = filled.weights()
    record_with(monkeypatch, counting(events := []))
    monkeypatch.setattr(step, "max_graphs", lambda vram: 1)
    stages = filled.run("train", force=["train"], train={"steps": 6})
    assert events == ["capture", *["replay"] * (2 + 4)]  # two to check it, and four of the six steps
    assert stages.notes.count("The rarer shapes run without") == 1
    assert same(expected, filled.weights())


def test_a_run_whose_graphs_fail_keeps_its_other_shortcuts(filled, monkeypatch):
    class Broken(ReplayCapturer):
        def capture(self, work):
            raise RuntimeError("operation not permitted when stream is capturing")

    record_with(monkeypatch, Broken)
    stages = filled.run("train")
    assert stages["train"].details["ways"] == ["fused layers"]
    assert "without CUDA graphs, which is slower (RuntimeError: operation not permitted" in stages.notes


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["lora", "pivotal", "full", "lllite", "flux in float8"])
@pytest.mark.thorough
def test_no_update_reads_a_value_back_or_draws_one(filled, recipe, monkeypatch):
    """Either would break a capture or be frozen into it; outside one, reading makes the host wait."""
    seen, update = set(), TrainStep.update

    class Listing(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.add(function)
            return function(*args, **(kwargs or {}))

    def listed(self, *arguments):
        with Listing():
            return update(self, *arguments)

    monkeypatch.setattr(TrainStep, "update", listed)
    settings = {"steps": 2, "gradient_checkpointing": True}
    vary(filled, recipe).run("train", train=settings, method={"ema": 0.9})
    tags = torch.Tag
    forbidden = {tags.data_dependent_output, tags.dynamic_output_shape, tags.nondeterministic_seeded}
    # Indexing is tagged for boolean masks, and attention for its dropout; neither is used.
    suspects = {str(op) for op in seen if forbidden & set(op.tags) and "attention" not in str(op)}
    assert len(seen) > 20
    assert suspects <= {"aten.index.Tensor"}


def test_an_update_is_read_only_once_the_next_is_queued(filled, monkeypatch):
    events, update = [], TrainStep.update

    def noted(self, step, *arguments):
        answer = update(self, step, *arguments)
        events.append(f"start {step}")
        return lambda: events.append(f"read {step}") or answer()

    monkeypatch.setattr(TrainStep, "update", noted)
    filled.run("train", train={"steps": 3})
    assert events == ["start 1", "start 2", "read 1", "start 3", "read 2", "read 3"]
    assert filled.metrics("step") == [1, 2, 3]


def test_a_process_that_dies_with_graphs_is_followed_by_an_eager_one(filled, monkeypatch):
    executors = fail_unless_eager(monkeypatch, lambda _: WorkerFailed("CUDA error: an illegal memory access"))
    assert "illegal memory access). It resumes eagerly in a new process" in filled.run("train").notes
    assert executors == ["auto", "eager"]
    assert not filled.run("train").having("ran")
