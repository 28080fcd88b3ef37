"""Fitting a budget: checkpointing, micro-batches, and batches for the frozen models."""

import itertools
import re
import shutil

import numpy as np
import pytest
import torch
from replay import ReplayCapturer
from standins import out_of_memory, record_with, vary

from safelight.configs import UserError
from safelight.configs.errors import SafelightError
from safelight.store.packs import ItemCache, ItemReader
from safelight.trainer import sizing
from safelight.trainer.device import Runtime
from safelight.trainer.executors import graph
from safelight.trainer.executors.fusion.base import ShadowWeights
from safelight.trainer.families.stable_diffusion import StableDiffusionXL
from safelight.trainer.loading.batching import AdaptiveBatcher
from safelight.trainer.model import TunedModel
from safelight.trainer.sizing import GIB
from safelight.trainer.worker import device_checks


@pytest.fixture
def shares(monkeypatch):
    """The shares of checkpointed blocks that the model has been set to."""
    found, original = [0], TunedModel.set_checkpointing
    monkeypatch.setattr(
        TunedModel, "set_checkpointing", lambda self, share: found.append(share) or original(self, share)
    )
    return found


@pytest.fixture
def card(monkeypatch, shares):
    """A card that holds so many images in a pass, without checkpointing and with it."""
    predict, room = StableDiffusionXL.predict, {}

    def crowded(self, components, noisy, *arguments):
        if len(noisy) > room[shares[-1] == 1 or not torch.is_grad_enabled()]:
            raise out_of_memory()
        return predict(self, components, noisy, *arguments)

    def install(plainly, with_checkpointing):
        room.update({False: plainly, True: with_checkpointing})
        monkeypatch.setattr(StableDiffusionXL, "predict", crowded)
        monkeypatch.setattr(Runtime, "memory", 8 * GIB)
        monkeypatch.setattr(Runtime, "_keep_within_memory", lambda self: None)

    return install


@pytest.mark.slow
@pytest.mark.parametrize(
    ("room", "chosen"),
    [
        ((4, 4), ""),
        ((3, 4), ", micro-batches of 2"),
        ((0, 1), ", gradient checkpointing, micro-batches of 1"),
    ],
)
@pytest.mark.thorough
def test_what_fits_is_chosen_and_told_and_trains_the_same(filled, card, room, chosen):
    filled.set(train={"batch_size": 4})
    filled.run("train")
    expected = filled.metrics("gradient_norm")
    card(*room)
    assert f"Steps run with fused layers{chosen}." in filled.run("train", force=["train"]).notes
    assert filled.metrics("gradient_norm") == pytest.approx(expected, rel=1e-3)


def test_only_as_many_blocks_are_checkpointed_as_it_takes(filled, card, monkeypatch):
    """The card has room for 70% of what a pass saves for its backward pass without checkpointing."""
    predict, saved = StableDiffusionXL.predict, []

    def crowded(self, *arguments):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes) or t, lambda t: t):
            prediction = predict(self, *arguments)
        if sizes:
            saved.append(sum(sizes))
            if saved[-1] > 0.7 * saved[0]:
                raise out_of_memory()
        return prediction

    filled.run("train")
    expected = filled.metrics("gradient_norm")
    card(9, 9)
    monkeypatch.setattr(StableDiffusionXL, "predict", crowded)
    ways = filled.run("train", force=["train"])["train"].details["ways"]
    assert re.fullmatch(r"gradient checkpointing in \d+% of the blocks", ways[-1])
    assert 0.5 * saved[0] < saved[-1] <= 0.7 * saved[0]
    assert filled.metrics("gradient_norm") == pytest.approx(expected, rel=1e-3)


@pytest.fixture
def plain_pass_needs_more(card, shares, monkeypatch):
    """A GPU with room for four images fused, and for so many in the plain pass, as `card` counts them."""
    predict = StableDiffusionXL.predict

    def install(*room):
        def crowded(self, components, noisy, *arguments):
            is_plain = torch.is_grad_enabled() and not components["unet"]._forward_pre_hooks
            if is_plain and len(noisy) > room[shares[-1] == 1]:
                raise out_of_memory()
            return predict(self, components, noisy, *arguments)

        card(4, 4)
        monkeypatch.setattr(StableDiffusionXL, "predict", crowded)

    return install


@pytest.mark.slow
@pytest.mark.parametrize("room", [(0, 4), (0, 1)])
@pytest.mark.thorough
def test_the_memory_plan_is_that_of_the_fused_pass(filled, plain_pass_needs_more, room):
    plain_pass_needs_more(*room)
    assert filled.run("train", train={"batch_size": 4})["train"].details["ways"] == ["fused layers"]


@pytest.mark.slow
@pytest.mark.thorough
def test_a_fusion_that_fails_leaves_the_plan_to_the_plain_pass(filled, plain_pass_needs_more, monkeypatch):
    plain_pass_needs_more(0, 4)
    monkeypatch.setattr(ShadowWeights, "_scaled", lambda self, tensor: 1.1 * tensor)
    ways = filled.run("train", train={"batch_size": 4})["train"].details["ways"]
    assert ways == ["gradient checkpointing", "micro-batches of 1"]


@pytest.mark.slow
@pytest.mark.thorough
def test_graphs_get_a_plan_that_leaves_room_for_the_drivers_share_of_them(filled, card, monkeypatch):
    filled.add_image("wide.png", 9, "a star", (120, 40))
    card(4, 4)
    record_with(monkeypatch)
    spare = iter([graph.GRAPH_BYTES - 1, graph.GRAPH_BYTES])  # for the second of two graphs
    monkeypatch.setattr(graph, "spare_vram", lambda device: next(spare))
    optimizations = filled.run("train", train={"steps": 5, "compile": False})["train"].details["ways"]
    assert optimizations == ["CUDA graphs", "fused layers", "gradient checkpointing in 12% of the blocks"]


@pytest.mark.slow
@pytest.mark.thorough
def test_graphs_that_lack_room_get_a_smaller_fit_before_they_are_given_up(filled, card, monkeypatch):
    failures = [out_of_memory()]

    class Tight(ReplayCapturer):
        def capture(self, work):
            if failures:
                raise failures.pop()
            return super().capture(work)

    card(4, 4)
    record_with(monkeypatch, Tight)
    optimizations = filled.run("train", train={"batch_size": 4})["train"].details["ways"]
    assert optimizations == ["CUDA graphs", "fused layers", "micro-batches of 2"]
    failures += [out_of_memory()] * 99
    stages = filled.run("train", force=["train"], train={"batch_size": 4})
    assert stages["train"].details["ways"] == ["fused layers"]
    assert "without CUDA graphs, which is slower (memory ran out)" in stages.notes


@pytest.mark.slow
@pytest.mark.thorough
def test_compiled_blocks_are_checked_again_at_a_smaller_fit(filled, card, monkeypatch):
    class Tight(ReplayCapturer):
        def capture(self, work):
            if next(attempts) == 0:
                raise out_of_memory()
            return super().capture(work)

    def wrong_for_two(forward, **_):
        return lambda hidden, **named: forward(hidden, **named) * (2 if len(hidden) == 2 else 1)

    attempts = itertools.count()
    card(4, 4)
    record_with(monkeypatch, Tight)
    monkeypatch.setattr(torch, "compile", wrong_for_two)
    stages = filled.run("train", train={"batch_size": 4, "compile": True})
    assert stages["train"].details["ways"] == ["CUDA graphs", "fused layers", "micro-batches of 2"]
    assert "at shape 2×4×8×8 came out" in stages.notes


def test_a_lack_of_ram_gives_advice(filled, monkeypatch):
    def lacking(*_):
        raise MemoryError

    monkeypatch.setattr(StableDiffusionXL, "predict", lacking)
    advice = "train ran out of memory. You can remove train.gradient_checkpointing = false, set train.quant"
    with pytest.raises(SafelightError, match=advice):
        filled.run(train={"gradient_checkpointing": False})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"method": {"kind": "full"}}, r"needs about 3[89]\.\d GiB, and the GPU has 8.0 GiB.*adafactor"),
        ({"train": {"memory_gib": 8}}, r"needs about 10\.\d GiB, and train.memory_gib allows 8.0 GiB"),
    ],
)
def test_what_cannot_fit_is_refused_with_the_estimate(filled, card, monkeypatch, changes, message):
    for module in (device_checks, sizing):
        monkeypatch.setattr(module, "parameter_count", lambda component: 2_570_000_000)  # SDXL's UNet
    card(1, 1)
    with pytest.raises(UserError, match=message):
        filled.run(**changes)
    assert not filled.packs("latents")


def test_portions_halve_until_they_fit_and_stay_so():
    sizes, portions = [], AdaptiveBatcher()

    def work(items):
        sizes.append(len(items))
        if len(items) > 2:
            raise out_of_memory()
        return [-item for item in items]

    assert portions.map(work, range(9)) == [-n for n in range(9)]
    assert portions.map(work, range(3)) == [0, -1, -2]
    assert sizes == [9, 4, 2, 2, 2, 2, 1, 2, 1]


def cached(project, kind):
    (namespace,) = project.store.glob(f"packs/{kind}/*")
    cache_index = ItemCache(project.last.store, kind, namespace.name).index()
    reader = ItemReader(project.last.store, cache_index.select(cache_index.keys()))
    return {(key, name): array for key in cache_index.keys() for name, array in reader.read(key).items()}  # noqa: SIM118


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["lora", "lllite", "flux"])
@pytest.mark.thorough
def test_batches_encode_and_draw_what_single_items_do(filled, recipe, monkeypatch):
    prompts = [{"prompt": "a star"}, {"prompt": "a ring", "negative": "red"}, {"prompt": "red " * 80}]
    if recipe == "lllite":
        prompts = [{**prompt, "control": f"control/0{n}.png"} for n, prompt in enumerate(prompts)]
    vary(filled, recipe).set(evaluate={"prompts": prompts, "seeds": [0, 1]})
    filled.run("evaluate", train={"steps": 1, "learning_rate": 0.02})
    alone = {kind: cached(filled, kind) for kind in ("latents", "text", "samples")}
    sizes, work = [], AdaptiveBatcher.map
    monkeypatch.setattr(Runtime, "max_batch_size", lambda self, share: 3)
    monkeypatch.setattr(
        AdaptiveBatcher, "map", lambda self, f, items: sizes.append(len(items)) or work(self, f, items)
    )
    for kind, stage in (("latents", "latents"), ("text", "text"), ("samples", "evaluate")):
        sizes.clear()
        shutil.rmtree(filled.store / "packs" / kind)
        filled.run(stage, train={"steps": 1, "learning_rate": 0.02})
        together = cached(filled, kind)
        assert max(sizes) == 3
        assert together.keys() == alone[kind].keys()
        for key, array in together.items():
            assert np.allclose(array.astype(float), alone[kind][key], atol=1 if kind == "samples" else 1e-3)
