"""The graph executor's buffers, check and fallback, with stand-ins for capture where there is no GPU."""

import pytest
import torch
from project import InProcess, same
from standins import RECIPES, Rerun, out_of_memory, record_with, vary
from torch.utils._python_dispatch import TorchDispatchMode

from safelight.tasks.child import ChildFailed
from safelight.trainer.executors.checking import Disagreement
from safelight.trainer.executors.eager import EagerExecutor
from safelight.trainer.executors.graph import GraphExecutor
from safelight.trainer.learner import Learner


class Adapter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.down = torch.nn.Parameter(torch.linspace(-1, 1, 8).reshape(4, 2))
        self.up = torch.nn.Parameter(torch.zeros(2, 4))

    def forward(self, batch):
        return (batch["latents"] @ self.down @ self.up - 1).square().mean(1)


def batch_of(rows, seed=0):
    latents = torch.randn(rows, 4, generator=torch.Generator().manual_seed(seed))
    return {"latents": latents, "weight": torch.tensor(0.5)}


class Pair:
    """A graph executor and an eager one, each on an adapter of its own."""

    def __init__(self, recorder, loss=lambda model, batch: model(batch)):
        self.model, theirs, self.notes = Adapter(), Adapter(), []
        self.inner = EagerExecutor(lambda batch: loss(self.model, batch), list(self.model.parameters()))
        self.graph = GraphExecutor(self.inner, recorder, self.notes.append)
        self.eager = EagerExecutor(theirs, list(theirs.parameters()))

    def agree_on(self, *rows):
        batches = [batch_of(count, seed) for seed, count in enumerate(rows)]
        ours, theirs = ([executor.backward(b) for b in batches] for executor in (self.graph, self.eager))
        return ours == theirs and self.inner.gradients.equal(self.eager.gradients)


def test_replays_accumulate_in_any_order_even_when_a_shape_comes_late():
    captures = []

    class Counting(Rerun):
        def capture(self, work):
            captures.append(work)
            return work

    pair = Pair(Counting)
    pair.graph.capture([batch_of(2), batch_of(3)])
    assert not pair.model.up.any()  # the perturbation is gone
    assert pair.agree_on(3, 2, 3, 5, 2, 5)
    assert (len(captures), pair.notes, pair.graph.is_on) == (3, [], True)


def test_a_late_shape_with_no_room_beside_the_pool_gets_a_new_pool():
    class Crowded(Rerun):
        has_pool = False

        def warm_up(self, work):
            if self.has_pool:
                raise out_of_memory()
            return work()

        def capture(self, work):
            self.has_pool = True
            return work

    pair = Pair(Crowded)
    assert pair.agree_on(2, 3, 2, 5, 3)
    assert (pair.notes, pair.graph.is_on) == ([], True)


def test_an_input_frozen_into_the_graph_is_caught():
    state = {}

    class Freezing(Rerun):
        def capture(self, work):
            state["replaying"] = True
            return work

    def loss(model, batch):
        frozen = state.pop("replaying", False)
        return model({"latents": torch.zeros_like(batch["latents"])} if frozen else batch)

    pair = Pair(Freezing, loss)
    assert pair.agree_on(2)
    assert "at shape 2×4 came out" in pair.notes[0]
    assert not pair.graph.is_on


def test_a_fault_that_hides_at_the_zero_start_is_caught():
    class LosingDown(Rerun):
        def capture(self, work):
            return lambda: (work(), pair.model.down.grad.zero_())

    pair = Pair(LosingDown)
    pair.model.down.data.mul_(0.01)
    with pytest.raises(Disagreement, match="the gradients at shape 2×4"):
        pair.graph.capture([batch_of(2)])


@pytest.mark.parametrize(
    ("error", "told"),
    [(out_of_memory(), "(memory ran out)"), (RuntimeError("not so\nmore"), "(RuntimeError: not so)")],
)
def test_a_failed_capture_says_why_and_loses_no_gradient(error, told):
    captures = []

    class Failing(Rerun):
        def capture(self, work):
            if captures:
                raise error
            captures.append(work)
            return work

    pair = Pair(Failing)
    assert pair.agree_on(2, 3, 2)
    assert len(pair.notes) == 1
    assert told in pair.notes[0]


@pytest.mark.parametrize("recipe", ["lora", "pivotal", "full", "lllite", "flux"])
def test_every_method_trains_the_same_through_the_buffers(filled, recipe, monkeypatch):
    vary(filled, recipe).run("train")
    expected = filled.weights()
    record_with(monkeypatch)
    ways = filled.run("train", force=["train"])["train"].details["ways"]
    assert ways == ["CUDA graphs", *["fused layers"] * (recipe != "full")]
    assert same(expected, filled.weights())


def test_a_run_whose_graphs_fail_keeps_its_other_shortcuts(filled, monkeypatch):
    class Broken(Rerun):
        def capture(self, work):
            raise RuntimeError("operation not permitted when stream is capturing")

    record_with(monkeypatch, Broken)
    stages = filled.run("train")
    assert stages["train"].details["ways"] == ["fused layers"]
    assert "without CUDA graphs, which is slower (RuntimeError: operation not permitted" in stages.notes


@pytest.mark.parametrize("recipe", ["lora", "pivotal", "full", "lllite", "flux in float8"])
def test_no_update_reads_a_value_back_or_draws_one(filled, recipe, monkeypatch):
    """Either would break a capture or be frozen into it; outside one, reading makes the host wait."""
    seen, update = set(), Learner.update

    class Listing(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.add(function)
            return function(*args, **(kwargs or {}))

    def listed(self, *arguments):
        with Listing():
            return update(self, *arguments)

    monkeypatch.setattr(Learner, "update", listed)
    settings = {"steps": 2, "gradient_checkpointing": True}
    vary(filled, recipe).run("train", train=settings, method={"ema": 0.9})
    tags = torch.Tag
    forbidden = {tags.data_dependent_output, tags.dynamic_output_shape, tags.nondeterministic_seeded}
    # Indexing is tagged for boolean masks, and attention for its dropout; neither is used.
    suspects = {str(op) for op in seen if forbidden & set(op.tags) and "attention" not in str(op)}
    assert len(seen) > 20
    assert suspects <= {"aten.index.Tensor"}


def test_an_update_is_read_only_once_the_next_is_queued(filled, monkeypatch):
    events, update = [], Learner.update

    def noted(self, step, *arguments):
        answer = update(self, step, *arguments)
        events.append(f"start {step}")
        return lambda: events.append(f"read {step}") or answer()

    monkeypatch.setattr(Learner, "update", noted)
    filled.run("train", train={"steps": 3})
    assert events == ["start 1", "start 2", "read 1", "start 3", "read 2", "read 3"]
    assert filled.metrics("step") == [1, 2, 3]


def test_a_process_that_dies_with_graphs_is_followed_by_an_eager_one(filled, monkeypatch):
    call, executors = InProcess.call, []

    def dying(self, function, job, arguments, listener):
        if function == "loop.train":
            executors.append(job.recipe.train.executor)
            if job.recipe.train.executor != "eager":
                listener({"graphs": True})
                raise ChildFailed("CUDA error: an illegal memory access")
        return call(self, function, job, arguments, listener)

    monkeypatch.setattr(InProcess, "call", dying)
    assert "illegal memory access). It goes on eagerly in a new process" in filled.run("train").notes
    assert executors == ["auto", "eager"]
    assert not filled.run("train").having("ran")


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [{}, {"gradient_checkpointing": True}, {"compile": True}], ids=str)
@pytest.mark.parametrize("recipe", RECIPES)
def test_cuda_graphs_capture_and_agree_with_plain_training(filled, recipe, settings):
    vary(filled, recipe).run("train", train={"device": "cuda", "executor": "eager"})
    expected = filled.metrics("gradient_norm")
    stages = filled.run(force=["train"], train={"device": "cuda", **settings})
    assert "CUDA graphs" in stages["train"].details["ways"], stages.notes
    assert "without" not in stages.notes
    assert filled.metrics("gradient_norm") == pytest.approx(expected, rel=0.1)
