"""The stand-in for CUDA graphs replays as CUDA does, so capture bugs show without a GPU."""

import itertools
import random

import pytest
import torch
from full_size import Tally
from graph_pair import Pair, batch_of
from replay import CaptureError, ReplayCapturer

from safelight.trainer.executors.verify import GradientMismatch


def test_the_stand_in_changes_nothing_in_a_capture_and_runs_no_python_in_a_replay():
    inputs, total, calls, kept = torch.ones(3), torch.zeros(3), [], []

    def work():
        calls.append(len(calls))
        kept.append(inputs * len(calls) + torch.tensor([0.0, 1.0, 2.0]))
        total[1:].add_(kept[0][1:])

    replay = ReplayCapturer().capture(work)
    assert not total.any()
    assert kept[0].isnan().all()
    inputs.fill_(5)
    replay()
    replay()
    assert (calls, kept[0].tolist(), total.tolist()) == ([0], [5, 6, 7], [0, 12, 14])


def test_the_stand_in_holds_no_more_memory_than_the_pass():
    weight, total, tally = torch.ones(1000), torch.zeros(()), Tally()

    def work():
        hidden = weight
        for _ in range(50):
            hidden = hidden + weight
        total.copy_(hidden.sum())

    with tally:
        replay = ReplayCapturer().capture(work)
        replay()
    assert total == 51_000
    assert tally.peak < 4 * weight.nbytes  # the weight, and one step's input and output


def test_a_python_number_that_changes_with_each_pass_fails_the_self_check():
    scales = itertools.count(10)
    pair = Pair(loss=lambda model, batch: model(batch) * next(scales))
    with pytest.raises(GradientMismatch, match=r"at shape 2×4 came out 20% different; the limit is 0.1%"):
        pair.graph.capture([batch_of(2)])


def test_a_python_number_that_changes_after_capture_shows_against_eager_training():
    """The self-check is over by then. Only a comparison like this one can tell."""
    state = {"scale": 1.0}
    pair = Pair(loss=lambda model, batch: model(batch) * state["scale"])
    assert pair.agree_on(2, 2)
    state["scale"] = 2.0
    assert not pair.agree_on(2)
    assert pair.graph.check.ok


def test_a_rebound_buffer_shows_against_eager_training_and_fails_the_replay_once_freed():
    state = {"scale": (old := torch.ones(()))}
    pair = Pair(loss=lambda model, batch: model(batch) * state["scale"])
    assert pair.agree_on(2)
    old.fill_(2)
    assert pair.agree_on(2)  # a change in place is seen
    state["scale"] = torch.full((), 3.0)
    assert not pair.agree_on(2)
    del old
    with pytest.raises(CaptureError, match="freed after the capture"):
        pair.agree_on(2)


@pytest.mark.parametrize(
    "read",
    [
        lambda t: t.sum().item(),
        lambda t: bool(t.any()),
        lambda t: t[t > 0],
        torch.Tensor.tolist,
        torch.Tensor.cpu,
    ],
    ids=["item", "bool", "mask", "tolist", "cpu"],
)
def test_a_value_read_back_fails_the_capture(read):
    pair = Pair(loss=lambda model, batch: (read(batch["latents"]), model(batch))[1])
    assert pair.agree_on(2, 2)  # eagerly
    assert not pair.graph.check.ok
    assert "reads a value back to the host" in pair.graph.check.detail


def test_a_random_draw_by_torch_fails_the_capture():
    pair = Pair(loss=lambda model, batch: model(batch) * (1 + 1e-6 * torch.rand(())))
    with pytest.raises(CaptureError, match="draws random numbers"):
        pair.graph.capture([batch_of(2)])


def test_a_random_draw_by_python_fails_the_self_check_and_is_not_taken_for_noise():
    rng = random.Random(0)
    pair = Pair(loss=lambda model, batch: model(batch) * rng.uniform(1, 1.1))
    with pytest.raises(GradientMismatch, match=r"the limit is 0.1%"):
        pair.graph.capture([batch_of(2)])
