"""What tuning costs and what it keeps, by the simulated card's clock."""

import itertools

import pytest
import torch
from project import same
from standins import RECIPES

from safelight.configs.errors import Stopped
from safelight.trainer import step
from safelight.trainer.executors import autotune, graph
from safelight.trainer.executors.eager import EagerExecutor
from safelight.trainer.executors.memory_plan import MemoryPlan, first_fitting, hungriest, memory_plans
from safelight.trainer.loading import step_loader
from safelight.trainer.schedule import DENOISER, Phase

GPU_BOUND = {"kernel_seconds": 1e-4}  # as long as a launch, so a graph gains nothing
SIZES = [(128, 128), (160, 96), (96, 160), (192, 64), (64, 192)]


@pytest.fixture
def passes(monkeypatch):
    """Has an entry for each eager pass and each capture."""
    found, run = [], EagerExecutor.run
    monkeypatch.setattr(EagerExecutor, "run", lambda *both: found.append(None) or run(*both))
    return found


def with_shapes(project, sizes, words):
    """Z-Image, with the longer captions on the smaller images, so that several shapes may need the most."""
    for index, (size, count) in enumerate(itertools.product(sizes, words)):
        is_late = (count > words[0] and size == sizes[0]) or (count > words[:2][-1] and size in sizes[:3])
        project.add_image(f"{index}.png", index, "red " * (words[0] if is_late else count), size)
    project.set(model={"source": "miniature:z-image"}, buckets={"resolution": 128}, train={"device": "cuda"})
    project.run("text")
    return project


def tuned(project, card, steps, announce=lambda _: None):
    """The train step of a run of that length, and the card's seconds that tuning it took."""
    train_step, loader = project.train_step()
    phase, before = Phase(0, steps, frozenset([DENOISER]), False), card.seconds
    train_step.set_phase(phase, lambda: loader.shapes(range(1, 40)), steps, announce)
    return train_step, card.seconds - before, loader


def test_every_shape_that_no_other_exceeds_is_tried():
    def batch(rows, latents, tokens):
        return {"latents": torch.zeros(rows, latents), "prompt_embeds": torch.zeros(rows, tokens)}

    sizes = [(1, 4096, 32), (1, 4032, 512), (1, 4032, 32), (2, 64, 32), (1, 64, 512)]
    found = [
        (*b["latents"].shape, b["prompt_embeds"].shape[1]) for b in hungriest([batch(*s) for s in sizes])
    ]
    assert found == [(1, 4032, 512), (1, 4096, 32), (2, 64, 32)]


def test_the_first_plan_that_fits_is_found_in_five_tries():
    plans = memory_plans(4, None)
    assert plans[:4] == [(0, 4), (0, 2), (0, 1), (1 / 8, 1)] and plans[-1] == MemoryPlan(1, 1)
    for index, wanted in enumerate(plans):
        tried = []
        assert first_fitting(plans, lambda p, t=tried, i=index: t.append(p) or plans.index(p) >= i) == wanted
        assert len(tried) <= 5


def test_a_long_run_is_tried_on_the_largest_bucket_with_the_longest_caption(project, monkeypatch):
    monkeypatch.setattr(step_loader, "_STEPS_SEARCHED_FOR_SHAPES", 0)
    project.add_image("large.png", 0, "red", (64, 64))
    project.add_image("small.png", 1, "red " * 70, (96, 32))
    project.run("text", model={"source": "miniature:z-image"})
    (batch,) = project.train_step()[1].shapes(range(1, 9))
    assert (batch["latents"].shape[2:], batch["prompt_embeds"].shape[1]) == ((8, 8), 96)


@pytest.mark.slow
@pytest.mark.parametrize("is_tight", [False, True])
@pytest.mark.thorough
def test_where_graphs_gain_nothing_few_passes_come_before_the_first_step(
    project, plug_in, passes, is_tight, record_property
):
    card = plug_in(**GPU_BOUND)
    with_shapes(project, SIZES, [2, 40, 70])
    if is_tight:
        card = plug_in(gib=0.8 + 0.005, **GPU_BOUND)
    train_step, _, loader = tuned(project, card, 1000)
    shapes = list(loader.shapes(range(1, 40)))
    assert len({b["latents"].shape for b in shapes}) == 5 and len(hungriest(shapes)) == 3
    ways = train_step.executor.optimizations
    assert "CUDA graphs" not in ways and ("checkpointing in" in ways[-1]) == is_tight
    record_property("passes", count := len(passes) + card.counts["replays"])
    assert card.counts["captures"] == 1 and count <= 20


@pytest.mark.slow
@pytest.mark.parametrize(("steps", "graphs"), [(100, 0), (300, 2), (1000, 4)])
@pytest.mark.thorough
def test_graphs_that_gain_are_kept_as_far_as_a_tenth_of_the_run_pays_for_them(
    project, plug_in, steps, graphs
):
    card, told = plug_in(), []
    with_shapes(project, SIZES[:4], [2])
    train_step, seconds, loader = tuned(project, card, steps, told.append)
    assert max(0, card.counts["captures"] - 1) == graphs  # one is for timing
    assert ("CUDA graphs" in train_step.executor.optimizations) == bool(graphs)
    assert told[0] == "the memory plan" and ("CUDA graphs" in told) == bool(graphs)
    (batch,) = loader.micro_batches(Phase(0, 1, frozenset(), False), 1)
    before = card.seconds
    train_step.executor._eager.backward({**batch.batch, "weight": torch.tensor(1.0)})
    assert seconds <= 0.1 * steps * (card.seconds - before)


@pytest.mark.slow
@pytest.mark.thorough
def test_graphs_are_not_bought_with_checkpointing_that_costs_more_than_they_gain(
    project, plug_in, monkeypatch
):
    card = plug_in(kernel_seconds=0.93e-4)
    with_shapes(project, SIZES[:2], [2])
    spare = iter([0, 0, 0, 0, 0, 0, 0, 0])
    monkeypatch.setattr(graph, "spare_vram", lambda device: next(spare, graph.GRAPH_BYTES))
    assert tuned(project, card, 10_000)[0].executor.optimizations == ["fused layers"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("steps", "speed", "tries", "keeps"), [(200, 2, 0, 0), (10**5, 1, 1, 0), (10**5, 2, 1, 1)]
)
@pytest.mark.thorough
def test_blocks_are_compiled_if_the_run_repays_it_and_kept_if_they_are_quicker(
    project, plug_in, monkeypatch, steps, speed, tries, keeps
):
    card, compiled = plug_in(**GPU_BOUND), []
    with_shapes(project, SIZES[:1], [2])

    def compiler(forward, **_):
        def quicker(*arguments, **named):
            began, outputs = card.seconds, forward(*arguments, **named)
            card.seconds = began + (card.seconds - began) / speed
            return outputs

        compiled.append(forward)
        return quicker

    monkeypatch.setattr(step, "has_triton", lambda: True)
    monkeypatch.setattr(torch, "compile", compiler)
    ways = tuned(project, card, steps)[0].executor.optimizations
    assert (bool(compiled), "compiled blocks" in ways) == (tries, keeps)


@pytest.mark.slow
@pytest.mark.thorough
def test_after_a_preview_that_needed_room_each_shape_is_captured_once_more(project, plug_in):
    card = plug_in()
    project.set(train={"executor": "graph"})
    train_step, _, loader = tuned(with_shapes(project, SIZES[:4], [2]), card, 4)
    assert card.counts["captures"] == 4
    with_graphs = card.reserved
    train_step.executor.release_graphs()
    assert card.reserved < 0.7 * with_graphs
    for number in range(1, 5):
        train_step.update(number, loader.micro_batches(Phase(0, 4, frozenset(), False), number), 1)()
    assert card.counts["captures"] == 8


@pytest.mark.parametrize("recipe", ["flux", pytest.param("pivotal", marks=pytest.mark.slow)])
def test_tuning_shows_progress_and_a_stop_in_it_loses_nothing(filled, monkeypatch, recipe):
    filled.set(**RECIPES[recipe], captions={"trigger": "<a>"}, train={"steps": 4})
    filled.run("train", store="unbroken")
    expected, events = filled.weights(), []
    last_phase, tune = 2 if recipe == "pivotal" else 0, autotune.Autotuner._result
    tunings = []

    def stopping(self, *arguments):
        tunings.append(self)
        if len(set(tunings)) == 1 + bool(last_phase):
            self._options.note.__self__.stop.set()
        return tune(self, *arguments)

    with (
        monkeypatch.context() as patch,
        pytest.raises(Stopped, match="at step 2" if last_phase else "before"),
    ):
        patch.setattr(autotune.Autotuner, "_result", stopping)
        filled.run("train", listener=events.append)
    assert [event.detail for event in events if event.kind == "progress"][-1] == "tuning: fused layers"
    assert filled.run("train").counts("train") == (4 - last_phase, last_phase)
    assert same(expected, filled.weights())
