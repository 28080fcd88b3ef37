"""Tests of CUDA, real or simulated, the most valuable first. `benchmarks/gpu.py` runs them."""

import pytest
import torch
from standins import RECIPES, vary, with_history

from safelight.configs import load_recipe
from safelight.configs.errors import Stopped
from safelight.trainer import step
from safelight.trainer.optimizers import make_optimizers
from safelight.trainer.schedule import DENOISER

pytestmark = pytest.mark.gpu
_LONG = [pytest.mark.slow, pytest.mark.thorough]


def agrees_with_eager_training(project, device, stop_at=None, **settings):
    project.set(train={"device": device, "executor": "graph"})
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
    vary(filled, recipe).set(train={"device": gpu, "executor": "graph"}, evaluate={"prompts": ["a star"]})
    filled.run("train", store="plain")
    expected = filled.metrics("gradient_norm")
    stages = filled.run(train={"sample_every": 1})
    assert "CUDA graphs" in stages["train"].details["ways"]
    assert " without " not in stages.notes
    assert filled.metrics("gradient_norm") == pytest.approx(expected, rel=0.1)


OPTIMIZERS = ["adamw", "adamw8bit", "adafactor", "prodigy"]
DAILY = [("z-image", "adamw8bit"), ("anima", "prodigy")]
PAIRS = [*DAILY, ("pivotal", "adamw"), ("krea2 in int8", "adafactor")]
PAIRS += [(name, OPTIMIZERS[index % 4]) for index, name in enumerate(RECIPES)]
PAIRS += [("full", name) for name in OPTIMIZERS] + [("lokr", "muon"), ("lora", "muon")]


@pytest.mark.parametrize(
    ("recipe", "optimizer"),
    [
        pytest.param(*p, marks=[pytest.mark.simulated_daily] if p in DAILY else [])
        for p in dict.fromkeys(PAIRS)
    ],
)
def test_a_run_goes_from_scan_to_export_through_previews_a_stop_and_a_resume(filled, gpu, recipe, optimizer):
    rate = {"prodigy": 1, "adafactor": 1e-3}.get(optimizer, 1e-3 if recipe != "full" else 1e-5)
    filled.set(**RECIPES[recipe], captions={"trigger": "<a>"})
    filled.set(train={"steps": 4, "optimizer": optimizer, "learning_rate": rate, "sample_every": 2})
    prompt = {"prompt": "a star"}
    if recipe == "lllite":
        filled.add_controls()
        prompt["control"] = "control/00.png"
    if recipe.endswith("editing"):
        filled.add_references()
    filled.run("train", store="cpu")
    expected = filled.metrics()
    filled.set(train={"device": gpu, "executor": "graph"}, evaluate={"prompts": [prompt], "steps": 1})
    with pytest.raises(Stopped):
        filled.run(stop_at=3)
    stages = filled.run()
    assert stages.counts("train") == (1, 3)
    assert (stages["train"].details["device"], stages["train"].details["ways"][0]) == ("cuda", "CUDA graphs")
    assert "continues without" not in stages.notes
    assert stages.exports
    assert filled.metrics() == pytest.approx(expected, rel=0.1)  # half precision, against float32


@pytest.mark.parametrize("name", ["flux", "anima", "krea2", "z-image", "flux3", "qwen-image"])
def test_a_flow_model_is_fully_fine_tuned_with_previews_and_exports_both_files(filled, gpu, name):
    filled.set(model={"source": f"miniature:{name}"}, method={"kind": "full"})
    filled.set(train={"device": gpu, "sample_every": 1, "learning_rate": 1e-4})
    stages = filled.run(evaluate={"prompts": ["a star"]})
    assert stages["train"].details["device"] == "cuda"
    assert stages.exports.keys() == {"pipeline", "checkpoint"}
    assert {each.dtype for each in filled.weights().values()} == {torch.float32}


@pytest.mark.simulated_daily
@pytest.mark.parametrize("optimizer", ["adamw8bit", "prodigy"])
def test_optimizers_that_do_not_wait_agree_with_their_libraries(gpu, optimizer):
    def change(executor):
        train = {"optimizer": optimizer, "learning_rate": 1 if optimizer == "prodigy" else 0.01}
        settings = {"model": {"source": "a/b"}, "datasets": [{"path": "."}]}
        weight = torch.nn.Parameter(torch.zeros(5000, device=gpu))
        own = make_optimizers(
            load_recipe(settings | {"train": train | {"executor": executor}}), DENOISER, {"weight": weight}
        )[DENOISER]
        (whole,) = own.param_groups[0]["params"]
        for _ in range(40):
            whole.grad = whole.detach() - torch.linspace(-1, 1, 5000).to(gpu)
            own.step()
        return whole.detach().cpu()

    expected = change("eager")
    assert (change("auto") - expected).norm() < 1e-3 * expected.norm()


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
def test_cuda_graphs_agree_with_compiled_blocks(filled, gpu, recipe):
    if torch.version.cuda is None and not torch.version.hip:
        pytest.skip("the simulated GPU has no kernels to compile")
    torch._dynamo.reset()  # or earlier tests' variants would use up the limit, and blocks run uncompiled
    assert agrees_with_eager_training(vary(filled, recipe), gpu, compile=True)
