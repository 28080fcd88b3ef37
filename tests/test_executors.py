"""The graph executor's buffers, check and fallback, with stand-ins for capture where there is no GPU."""

import pytest
import torch
from project import InProcess, same
from torch.utils._python_dispatch import TorchDispatchMode

from safelight.tasks.child import ChildFailed
from safelight.trainer import learner
from safelight.trainer.executors.eager import EagerExecutor
from safelight.trainer.executors.graph import GraphExecutor

TOKENS = [{"token": "<a>", "init": "star", "vectors": 2}]
METHODS = {
    "lora": {"conv": True},
    "pivotal": {"kind": "pivotal", "tokens": TOKENS, "text_encoders": True, "vector_shuffle": True},
    "textual_inversion": {"kind": "textual_inversion", "tokens": TOKENS},
    "full": {"kind": "full"},
    "lllite": {"kind": "lllite"},
    "flux": {},
}


class Rerun:
    """Like a graph, it sees nothing but the buffers that it was captured over."""

    captures = 0

    def warm_up(self, work):
        work()

    def capture(self, work):
        self.captures += 1
        return work


class Adapter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.down = torch.nn.Parameter(torch.linspace(-1, 1, 8).reshape(4, 2))
        self.up = torch.nn.Parameter(torch.zeros(2, 4))

    def forward(self, batch):
        return (batch["latents"] @ self.down @ self.up - 1).square().mean(1)


def batch_of(rows, seed=0):
    return {
        "latents": torch.randn(rows, 4, generator=torch.Generator().manual_seed(seed)),
        "weight": torch.tensor(0.5),
    }


def gradients(executor, batches):
    losses = [executor.backward(batch) for batch in batches]
    return torch.cat([torch.stack(losses), executor.gradients])


def graph_and_eager(recorder, loss=None):
    notes, ours, theirs = [], Adapter(), Adapter()
    graph = GraphExecutor(
        (lambda batch: loss(ours, batch)) if loss else ours, list(ours.parameters()), recorder, notes.append
    )
    return graph, EagerExecutor(theirs, list(theirs.parameters())), notes


def test_replays_accumulate_in_any_order_even_when_a_shape_comes_late():
    graph, eager, notes = graph_and_eager(recorder := Rerun())
    graph.prepare(lambda: [batch_of(2), batch_of(3)])
    assert not graph.parameters[1].any()  # the perturbation is gone
    batches = [batch_of(rows, seed) for seed, rows in enumerate([3, 2, 3, 5, 2, 5])]
    assert gradients(graph, batches).equal(gradients(eager, batches))
    assert (recorder.captures, notes, graph.name) == (3, [], "graph")


def test_an_input_frozen_into_the_graph_is_caught():
    state = {}

    class Freezing(Rerun):
        def capture(self, work):
            state["replaying"] = True
            return work

    def loss(model, batch):
        return model(
            {"latents": torch.zeros_like(batch["latents"])} if state.pop("replaying", False) else batch
        )

    graph, eager, notes = graph_and_eager(Freezing(), loss)
    assert gradients(graph, [batch_of(2)]).equal(gradients(eager, [batch_of(2)]))
    assert "differed from the eager run's" in notes[0]
    assert graph.name == "eager"


def test_a_fault_that_hides_at_the_zero_start_is_caught():
    class LosingDown(Rerun):
        def capture(self, work):
            return lambda: (work(), graph.parameters[0].grad.zero_())

    graph, _, notes = graph_and_eager(LosingDown())
    graph.parameters[0].data.mul_(0.01)
    graph.prepare(lambda: [batch_of(2)])
    assert "a replay's gradients at shape 2×4 differed" in notes[0]


@pytest.mark.parametrize(
    ("error", "told"),
    [
        (torch.OutOfMemoryError("CUDA out of memory"), "do not fit in memory"),
        (RuntimeError("not permitted\nmore"), "capture failed (not permitted)"),
    ],
)
def test_a_failed_capture_says_why_and_loses_no_gradient(error, told):
    class Failing(Rerun):
        def capture(self, work):
            if self.captures:
                raise error
            return super().capture(work)

    graph, eager, notes = graph_and_eager(Failing())
    batches = [batch_of(2), batch_of(3), batch_of(2, 1)]
    assert gradients(graph, batches).equal(gradients(eager, batches))
    assert len(notes) == 1
    assert told in notes[0]


@pytest.fixture
def varied(filled, method):
    filled.add_image("wide.png", 9, "red " * 80, (120, 40))
    filled.set(method=METHODS[method], captions={"trigger": "<a>"}, train={"steps": 4, "batch_size": 3})
    if method == "lllite":
        filled.add_controls()
    if method == "flux":
        filled.set(model={"source": "miniature:flux"})
    return filled


@pytest.mark.parametrize("method", METHODS)
def test_every_method_trains_the_same_through_the_buffers(varied, monkeypatch):
    varied.run("train")
    expected = varied.weights()
    monkeypatch.setattr(
        learner.Learner,
        "_executor",
        lambda self, weights: GraphExecutor(self._loss, weights, Rerun(), self._workspace.note),
    )
    assert varied.run("train", force=["train"])["train"].details["executor"] == "graph"
    assert same(expected, varied.weights())


@pytest.mark.parametrize("method", METHODS)
def test_no_step_reads_a_value_back_or_draws_one(varied, monkeypatch):
    """Either would break a capture, or be frozen into it."""
    seen, run = set(), EagerExecutor.run

    class Listing(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.add(function)
            return function(*args, **(kwargs or {}))

    def listed(self, batch):
        with Listing():
            return run(self, batch)

    monkeypatch.setattr(EagerExecutor, "run", listed)
    varied.run("train", train={"steps": 2, "gradient_checkpointing": True})
    forbidden = {
        torch.Tag.data_dependent_output,
        torch.Tag.dynamic_output_shape,
        torch.Tag.nondeterministic_seeded,
    }
    # Indexing is tagged for boolean masks, and attention for its dropout; neither is used.
    suspects = {str(op) for op in seen if forbidden & set(op.tags) and "attention" not in str(op)}
    assert len(seen) > 20
    assert suspects <= {"aten.index.Tensor"}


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
@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("method", METHODS)
def test_cuda_graphs_capture_and_agree_with_eager_training(varied, checkpointing):
    varied.set(train={"device": "cuda", "gradient_checkpointing": checkpointing})
    varied.run("train", train={"executor": "eager"})
    expected = varied.metrics("gradient_norm")
    stages = varied.run(force=["train"])
    assert stages["train"].details["executor"] == "graph", stages.notes
    assert varied.metrics("gradient_norm") == pytest.approx(expected, rel=0.1)
