"""The steps that do not wait for the GPU equal their libraries' own."""

import copy

import pytest
import torch

from safelight.configs import load_recipe
from safelight.trainer.optimizer_specs import OPTIMIZERS
from safelight.trainer.optimizers import make_optimizers
from safelight.trainer.schedule import DENOISER

TARGET = torch.linspace(-1, 1, 5000)


def optimizer_of(name, own_step, start=None):
    train = {"optimizer": name, "learning_rate": 1 if name == "prodigy" else 0.01, "weight_decay": 0.1}
    recipe = load_recipe({"model": {"source": "miniature:sd15"}, "datasets": [{"path": "."}], "train": train})
    weight = torch.nn.Parameter(torch.zeros(5000) if start is None else start.clone())
    optimizer = make_optimizers(recipe, DENOISER, {"weight": weight})[DENOISER]
    if own_step:
        OPTIMIZERS[name].without_waiting(optimizer)
    return optimizer


def trained(optimizer, steps):
    (weight,) = optimizer.param_groups[0]["params"]
    for _ in range(steps):
        weight.grad = weight.detach() - TARGET
        optimizer.step()
    return weight.detach()


@pytest.mark.parametrize("name", ["prodigy", "adamw8bit"])
def test_the_weights_are_the_librarys_and_either_resumes_the_other(name):
    expected = trained(optimizer_of(name, False), 120)
    assert expected.norm() > 1
    for first, second in ((True, True), (True, False), (False, True)):
        resumed = optimizer_of(name, second, trained(before := optimizer_of(name, first), 60))
        resumed.load_state_dict(copy.deepcopy(before.state_dict()))
        assert torch.allclose(trained(resumed, 60), expected, atol=1e-3)


def test_prodigy_reads_no_value_back():
    trained(optimizer := optimizer_of("prodigy", True), 1)
    with torch.profiler.profile() as profile:
        trained(optimizer, 3)
    operators = {event.name for event in profile.events()}
    assert "aten::addcmul_" in operators
    assert "aten::item" not in operators


def test_muon_takes_the_hidden_matrices_and_adamw_the_rest():
    settings = {"model": {"source": "a/b"}, "datasets": [{"path": "."}]}
    shapes = {"linear": (16, 64), "bias": (16,), "conv": (4, 4, 3, 3), "token_embedding": (9, 16)}
    weights = {name: torch.nn.Parameter(torch.zeros(shape)) for name, shape in shapes.items()}
    recipe = load_recipe(settings | {"train": {"optimizer": "muon", "learning_rate": 1}})
    muon, adamw = make_optimizers(recipe, DENOISER, weights).values()
    assert [type(each) for each in (muon, adamw)] == [torch.optim.Muon, torch.optim.AdamW]
    assert [len(each.param_groups[0]["params"]) for each in (muon, adamw)] == [1, 3]
    torch.manual_seed(0)
    weights["linear"].grad = torch.randn(16, 64) * torch.logspace(0, -1.5, 16)[:, None]
    muon.step()
    singular = torch.linalg.svdvals(weights["linear"].detach())
    assert singular.max() < 2 * singular.min()  # the gradient's differ thirtyfold
    assert weights["linear"].square().mean().sqrt().item() == pytest.approx(0.2, rel=0.2)  # as AdamW's
