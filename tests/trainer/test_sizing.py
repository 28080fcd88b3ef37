"""What a plan says of a training's size, and what it refuses."""

import shutil
from types import SimpleNamespace

import pytest
from safetensors.numpy import load_file

from safelight.cli.output.summary import show_outcome
from safelight.configs import UserError
from safelight.models.families import FAMILIES
from safelight.models.sources import MINIATURES, find_model

WEIGHTS = sum(
    each.size for each in load_file(next(MINIATURES.glob("z-image/transformer/*.safetensors"))).values()
)


@pytest.fixture
def full(filled):
    filled.set(model={"source": "miniature:z-image"}, method={"kind": "full"})
    return filled


def test_the_state_is_divided_by_sharding_alone(full, capsys):
    def sizes(**changes):
        details = full.plan(**changes)["train"].details
        return details["state_bytes"] / WEIGHTS, details["checkpoint_bytes"] / WEIGHTS

    assert sizes() == sizes(cluster={"processes": 4}) == (16, 12)
    assert sizes(method={"ema": 0.9}, cluster={"processes": 4, "sharding": "fsdp"}) == (5, 16)
    show_outcome(full.plan(cluster={"processes": 4, "sharding": "fsdp"}).outcome)
    assert "on each of 4 GPUs" in " ".join(capsys.readouterr().out.split())


@pytest.mark.slow
def test_a_checkpoint_is_as_large_as_planned(full):
    planned = full.plan()["train"].details["checkpoint_bytes"]
    full.run("train")
    files = full.store.glob("results/checkpoint-*/*/*/*")
    assert sum(file.stat().st_size for file in files) == pytest.approx(planned, rel=0.02)


def test_a_model_that_is_still_on_the_hub_is_sized_and_can_be_refused(full, monkeypatch):
    def on_the_hub(settings):
        model = find_model(settings)
        bare = {name: part.model_copy(update={"files": ()}) for name, part in model.components.items()}
        return model.model_copy(update={"components": bare})

    fetched = full.plan()
    monkeypatch.setattr("safelight.tasks.engine.session.find_model", on_the_hub)
    stages = full.plan()
    assert stages["train"].details["state_bytes"] == 16 * FAMILIES["z-image"].denoiser_weights
    for cache in ("latents", "text"):
        assert stages[cache].details["bytes"] == fetched[cache].details["bytes"] > 0
    full.set(train={"memory_gib": 24, "device": "auto"})
    with pytest.raises(
        UserError, match=r"take 91.6 GiB on each GPU, and it allows 24.* at least 4 such GPUs"
    ):
        full.plan()
    for work in (full.plan, full.run):
        with pytest.raises(UserError, match=r"take 45.8 GiB on each GPU.* at least 4 such"):
            work(cluster={"processes": 2, "sharding": "fsdp"})
    assert full.plan(cluster={"processes": 4, "sharding": "fsdp"})["train"].state == "pending"


def test_checkpoints_that_the_disk_has_no_room_for_are_refused(full, monkeypatch):
    full.run("scan")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=11 * WEIGHTS))
    with pytest.raises(UserError, match="store: the checkpoints need at least"):
        full.plan()


@pytest.mark.slow
def test_doctor_does_not_try_a_sharded_recipe_on_one_process(full):
    full.write(cluster={"processes": 2, "sharding": "fsdp"})
    assert "one process cannot try them" in " ".join(full.cli("doctor", "recipe.toml").stdout.split())
