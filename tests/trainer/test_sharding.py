"""Training with FSDP, on real processes: it gives what one process gives, and each holds only its share."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from project import daily, flip_byte, same
from safetensors.torch import load_file

from safelight.configs import UserError
from safelight.trainer.distributed import RowShare

TWO = {"processes": 2, "sharding": "fsdp"}
RECIPES = {
    "z-image full": ("z-image", {"kind": "full"}),
    "flux lora": ("flux", {"rank": 3}),
    "anima lokr": ("anima", {"kind": "lokr"}),
    "krea2 full": ("krea2", {"kind": "full"}),
    "flux3 full": ("flux3", {"kind": "full"}),
    "qwen-image full": ("qwen-image", {"kind": "full"}),
    "sdxl full": ("sdxl", {"kind": "full"}),
}
# After each update: the bytes of all tensors that the process holds, each storage once.
COUNTING = """
import os
if os.environ.get("HELD_BYTES") and os.environ.get("RANK"):
    import gc, torch
    from torch.optim.optimizer import register_optimizer_step_post_hook

    def count(*_):
        gc.unfreeze()
        tensors = [each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter)]
        tensors += [each.grad for each in tensors if each.is_leaf and each.grad is not None]
        storages = {each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in tensors}
        with open(os.environ["HELD_BYTES"] + os.environ["RANK"], "w") as file:
            file.write(str(sum(storages.values())))

    register_optimizer_step_post_hook(count)
"""


@pytest.fixture
def uneven(filled):
    """Its short batches leave ranks with nothing. The norm is clipped at every step."""
    filled.add_image("long.png", 8, "red " * 80)
    filled.add_image("wide.png", 9, "x", (120, 40))
    train = {"steps": 4, "batch_size": 4, "accumulation": 2, "max_grad_norm": 1e-3, "save_every": 2}
    filled.set(model={"source": "miniature:z-image"}, method={"kind": "full", "ema": 0.9}, train=train)
    return filled


def share_of_change(project, found, **changes):
    """How far the weights are from those of one unsharded process, as a share of what training changes."""
    project.run("train", store="alone", **changes)
    expected, norms, losses = project.weights(), project.metrics("gradient_norm"), project.metrics()
    start = project.train_step()[0].method.weights
    assert found.keys() == expected.keys()
    assert min(norms) > 1e-3

    def distance(other):
        return sum((other[name].detach() - each).square().sum() for name, each in expected.items()) ** 0.5

    print(share := float(distance(found) / distance(start)))
    return share, norms, losses


@pytest.mark.slow
@pytest.mark.parametrize("recipe", daily(list(RECIPES), "z-image full"))
def test_sharded_training_agrees_with_one_process(uneven, recipe):
    name, method = RECIPES[recipe]
    uneven.set(model={"source": f"miniature:{name}"}, method={"kind": "lora"} | method)
    if name in ("flux3", "qwen-image"):  # whose passes with and without references use other blocks
        uneven.add_references()
        uneven.add_image("../plain/a.png", 30, "a thing")
        uneven.set(datasets=[*uneven.settings["datasets"], {"path": "plain"}])
    stages = uneven.run(cluster=TWO, train={"batch_size": 2, "gradient_checkpointing": name != "flux"})
    assert "sharded over 2 processes" in stages.notes
    assert stages.exports
    assert "state-00001-of-00002.safetensors" in uneven.checkpoint().files
    found = uneven.metrics("gradient_norm") + uneven.metrics()
    share, norms, losses = share_of_change(uneven, uneven.weights())
    assert share < 0.01
    assert found == pytest.approx(norms + losses, rel=1e-3)


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "kind", "precision"),
    [("flux", "full", "bfloat16"), ("flux", "full", "float16"), ("krea2", "lora", "bfloat16")],
)
def test_sharded_training_in_half_precision(uneven, name, kind, precision):
    uneven.set(model={"source": f"miniature:{name}"}, method={"kind": kind}, train={"precision": precision})
    assert uneven.run(cluster=TWO, train={"batch_size": 2}).exports
    found = uneven.metrics("gradient_norm")
    assert found == pytest.approx(share_of_change(uneven, uneven.weights())[1], rel=0.05)


@pytest.mark.slow
@pytest.mark.thorough
def test_a_checkpoint_of_two_ranks_resumes_on_four_and_on_one(uneven, s3):
    """On S3. Any image that was skipped or repeated would show in the losses."""
    for ranks in (4, 1):
        store = f"s3://tests/resharding-{ranks}"
        uneven.run("train", store=store, cluster=TWO, train={"batch_size": 2, "steps": 2})
        cluster = TWO | {"processes": ranks}
        stages = uneven.run("train", store=store, cluster=cluster, train={"batch_size": 4 // ranks})
        assert stages.counts("train") == (2, 2)
        losses = uneven.metrics()
        share, _, expected = share_of_change(uneven, uneven.weights())
        assert share < 0.01
        assert losses == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
@pytest.mark.thorough
def test_a_stop_a_damaged_shard_and_previews_leave_the_weights_as_they_were(uneven):
    uneven.set(cluster=TWO, train={"batch_size": 2})
    uneven.run("train", store="unbroken")
    expected = uneven.weights()
    *_, intact, last = 0, *uneven.stop_at(1).checkpoints
    flip_byte(
        next(uneven.store.glob(f"results/checkpoint-*/{last:010d}-*/*/state-00001-of-00002.safetensors"))
    )
    stages = uneven.run("train")
    assert "A shard of" in stages.notes
    assert stages.counts("train") == (4 - intact, intact)
    assert same(uneven.weights(), expected)
    previewed = {
        "train": {"sample_every": 2},
        "evaluate": {"prompts": ["a star"]},
        "export": {"snapshots": True},
    }
    events = []
    uneven.run("train", store="previewed", listener=events.append, **previewed)
    assert [event.step for event in events if event.kind == "preview" and event.step] == [2]
    assert all(Path(event.snapshot).exists() for event in events if event.kind == "checkpoint")
    assert same(uneven.weights(), expected)


@pytest.mark.slow
@pytest.mark.thorough
def test_a_sharded_lora_starts_from_a_file_and_keeps_the_class(uneven):
    uneven.set(model={"source": "miniature:flux"}, method={"kind": "lora", "rank": 5})
    first = uneven.run(name="first", train={"max_grad_norm": 1}).exports["diffusers"]
    uneven.set(
        method={"init": first}, captions={"trigger": "sks"}, output_preservation={"class_word": "star"}
    )
    uneven.run("train", cluster=TWO, train={"batch_size": 2})
    found, losses = uneven.weights(), uneven.metrics()
    assert losses == pytest.approx(share_of_change(uneven, found)[2], rel=1e-4)


@pytest.mark.slow
@pytest.mark.thorough
def test_each_of_two_ranks_holds_half_of_the_state_and_torch_reads_their_shards(uneven, monkeypatch):
    (uneven.root / "sitecustomize.py").write_text(COUNTING)
    monkeypatch.setenv("PYTHONPATH", str(uneven.root))
    uneven.set(method={"ema": None}, train={"batch_size": 1, "steps": 2})
    for sharding in ("none", "fsdp"):
        monkeypatch.setenv("HELD_BYTES", str(uneven.root / sharding))
        uneven.run("train", store=f"{sharding}-store", cluster=TWO | {"sharding": sharding})
    held = [json.loads((uneven.root / name).read_text()) for name in ("none0", "fsdp0", "fsdp1")]
    weights = uneven.weights()
    print(held, count := sum(each.numel() for each in weights.values()))
    assert held[0] >= 16 * count
    assert max(held[1:]) <= 0.55 * held[0]

    folder = shutil.copytree(uneven.last.store.location(uneven.checkpoint()), uneven.root / "copy")
    loaded = {name: torch.empty_like(each) for name, each in weights.items()}
    dcp.load(loaded, storage_reader=dcp.HuggingFaceStorageReader(str(folder)), no_dist=True)
    assert same(loaded, weights)


@pytest.mark.slow
@pytest.mark.thorough
def test_the_commands_and_a_later_night_take_a_sharded_checkpoint_as_any_other(uneven):
    uneven.set(
        cluster=TWO, train={"batch_size": 2, "start_from": "promoted"}, export={"formats": ["checkpoint"]}
    )
    published, first = uneven.run().exports["checkpoint"], uneven.weights()
    uneven.cli("gc", "recipe.toml", "--grace", "0")
    uneven.cli("verify", "recipe.toml")
    uneven.cli("export", "recipe.toml", "--checkpoint", 4, "--out", "again.safetensors")
    assert same(load_file(uneven.root / "again.safetensors"), load_file(published))
    assert not uneven.run().having("ran")

    uneven.add_image("new.png", 40, "a new one")
    assert uneven.run(train={"learning_rate": 1e-30}).counts("latents") == (1, 6)
    assert all(torch.allclose(each, first[name]) for name, each in uneven.weights().items())
    withdrawn = uneven.json("forget", "recipe.toml", "data/new.png")["versions"]
    assert [each["version"] for each in withdrawn] == [2]
    flip_byte(Path(uneven.last.store.location(uneven.checkpoint(), "weights-00001-of-00002.safetensors")))
    assert "weights-00001-of-00002" in uneven.cli("verify", "recipe.toml", status=1).stdout


def test_the_shares_are_those_of_torch():
    for rows in range(1, 12):
        for ranks in range(1, 6):
            chunks = [chunk.tolist() for chunk in torch.arange(rows).chunk(ranks)]
            own = [list(range(rows))[RowShare(rank, ranks).of(rows)] for rank in range(ranks)]
            assert own == chunks + [[]] * (ranks - len(chunks))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train": {"optimizer": "muon"}}, "the state of muon"),
        ({"train": {"quantize": "nf4"}}, "quantized weights"),
        ({"method": {"text_encoders": True}}, "the denoiser alone"),
        ({"cluster": {"launcher": "ray", "address": "a:1"}}, "Ray places the processes"),
        ({"cluster": {"nodes": 2, "address": "a:1"}, "train": {"sample_every": 2}}, "pauses training"),
    ],
)
def test_what_cannot_be_sharded_is_refused(filled, changes, message):
    filled.set(cluster=TWO)
    with pytest.raises(UserError, match=message):
        filled.plan(**changes)
