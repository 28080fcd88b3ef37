"""The graph executor's buffers, self-check, limit on shapes and fallback."""

import functools
import itertools
import re

import pytest
import torch
from graph_pair import Pair, batch_of
from replay import ReplayCapturer
from standins import counting, out_of_memory

from safelight.trainer.executors import graph
from safelight.trainer.executors.verify import GradientMismatch


def test_replays_accumulate_in_any_order_even_when_a_shape_comes_late():
    pair = Pair(counting(events := []))
    pair.graph.capture([batch_of(2), batch_of(3)])
    assert not pair.model.up.any()  # the perturbation is gone
    assert pair.agree_on(3, 2, 3, 5, 2, 5)
    assert (events.count("capture"), pair.notes, pair.graph.is_on) == (3, [], True)


def test_a_late_shape_with_no_room_beside_the_pool_gets_a_new_pool():
    class Crowded(ReplayCapturer):
        has_pool = False

        def warm_up(self, work):
            if self.has_pool:
                raise out_of_memory()
            return work()

        def capture(self, work):
            self.has_pool = True
            return super().capture(work)

    pair = Pair(Crowded)
    assert pair.agree_on(2, 3, 2, 5, 3)
    assert (pair.notes, pair.graph.is_on) == ([], True)


def test_shapes_past_the_limit_run_eagerly_with_one_note():
    pair = Pair(counting(events := []), limit=2)
    pair.graph.capture([batch_of(2), batch_of(3), batch_of(6)])
    assert events.count("capture") == 2
    events.clear()
    assert pair.agree_on(2, 3)
    assert (events, pair.notes) == (["replay"] * 2, [])
    assert pair.agree_on(6, 5, 6, 5)
    assert (events, pair.graph.is_on) == (["replay"] * 2, True)
    assert len(pair.notes) == 1
    assert "only 2 shapes" in pair.notes[0]


def test_a_late_shape_that_fits_neither_in_a_graph_nor_beside_the_pool_ends_the_graphs():
    class Pooled(ReplayCapturer):
        def __init__(self):
            pool.clear()

        def capture(self, work):
            pool.append(work)
            return super().capture(work)

    def loss(model, batch):
        if pool and len(batch["latents"]) == 5:
            raise out_of_memory()
        return model(batch)

    pool = []
    pair = Pair(Pooled, loss, limit=1)
    assert pair.agree_on(2, 5, 2)
    assert pair.graph.check == ("CUDA graphs", False, "memory ran out")


def test_the_limit_on_graphs_follows_the_vram():
    assert [graph.max_graphs(gib * 2**30) for gib in (6, 16, 24, 80)] == [8, 14, 21, 71]


def test_an_input_frozen_into_the_graph_is_caught():
    class Freezing(ReplayCapturer):
        def capture(self, work):
            capturing.append(True)
            return super().capture(work)

    def loss(model, batch):
        return model(
            {"latents": torch.zeros_like(batch["latents"])} if capturing and capturing.pop() else batch
        )

    capturing = []
    pair = Pair(Freezing, loss)
    assert pair.agree_on(2)
    assert "at shape 2×4 came out" in pair.notes[0]
    assert not pair.graph.is_on


def test_a_fault_that_hides_at_the_zero_start_is_caught():
    class LosingDown(ReplayCapturer):
        def capture(self, work):
            return super().capture(lambda: (work(), pair.model.down.grad.zero_()))

    pair = Pair(LosingDown)
    pair.model.down.data.mul_(0.01)
    with pytest.raises(GradientMismatch, match="gradients at shape 2×4"):
        pair.graph.capture([batch_of(2)])


def test_a_graph_that_carries_something_into_its_next_replay_is_caught():
    class Leaking(ReplayCapturer):
        def capture(self, work):
            return super().capture(lambda: (work(), pair.inner.gradients.mul_(gain), gain.add_(0.02)))

    gain, pair = torch.ones(()), Pair(Leaking)
    with pytest.raises(GradientMismatch, match=r"2% different; the limit is 0.1%"):
        pair.graph.capture([batch_of(2)])


def test_a_graph_of_nondeterministic_kernels_passes():
    """Every pass, eager or replayed, is off by 5% in another direction: more than a fixed 3% would allow."""

    class Jittering(ReplayCapturer):
        def warm_up(self, work):
            return self._jittered(work)

        def capture(self, work):
            return functools.partial(self._jittered, super().capture(work))

        def _jittered(self, work):
            result, gradients = work(), pair.inner.gradients
            gradients[next(places)] += 0.05 * gradients.norm()
            return result

    places, pair = itertools.count(), Pair(Jittering)
    pair.graph.capture([batch_of(2)])
    assert pair.graph.check.ok
    assert float(re.search(r"([\d.]+)% different", pair.graph.check.detail)[1]) == pytest.approx(
        7.07, rel=0.1
    )


@pytest.mark.parametrize(
    ("error", "told"),
    [(out_of_memory(), "(memory ran out)"), (RuntimeError("not so\nmore"), "(RuntimeError: not so)")],
)
def test_a_failed_capture_says_why_and_loses_no_gradient(error, told):
    captures = []

    class Failing(ReplayCapturer):
        def capture(self, work):
            if captures:
                raise error
            captures.append(work)
            return super().capture(work)

    pair = Pair(Failing)
    assert pair.agree_on(2, 3, 2)
    assert len(pair.notes) == 1
    assert told in pair.notes[0]
