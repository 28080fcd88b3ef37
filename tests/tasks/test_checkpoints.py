"""Other checkpoints than the last: exporting, sampling and going on from them."""

import json
from pathlib import Path

import numpy as np
import pytest
import stock
from huggingface_hub import ModelCard
from PIL import Image
from project import InProcess, same

from safelight.api import sampling
from safelight.configs import UserError, load_recipe
from safelight.configs.errors import Stopped
from safelight.store import gc
from safelight.store.results import Store
from safelight.tasks.forget import forget


def published(project):
    return sorted(
        path.relative_to(project.root / "out").as_posix()
        for path in project.root.glob("out/**/*.safetensors")
    )


def test_also_and_checkpoint_train_nothing_and_leave_no_stale_file(fake):
    fake.set(train={"steps": 3, "save_every": 1}, export={"formats": ["kohya"]})
    fake.run()
    stages = fake.run(export={"also": "all", "checkpoint": "best"})
    assert stages.having("ran") == ["export"]
    assert published(fake) == [*(f"test-00000{step}.safetensors" for step in (1, 2, 3)), "test.safetensors"]
    weights = {json.loads(path.read_text())["weights"] for path in fake.root.glob("out/test-*")}
    assert len(weights) == 3
    assert fake.run(export={"also": [2]}).having("ran") == ["export"]
    assert published(fake) == ["test-000002.safetensors", "test.safetensors"]
    with pytest.raises(UserError, match=r"would overwrite .*test-000002"):
        fake.run(method={"init": "out/test-000002.safetensors"})
    with pytest.raises(UserError, match=r"export\.also: no checkpoint of step 9"):
        fake.plan(seed=1, export={"also": [9]})


@pytest.mark.slow
@pytest.mark.thorough
def test_each_file_of_also_and_each_cell_of_a_grid_is_that_checkpoint_in_stock_diffusers(filled, monkeypatch):
    filled.set(model={"source": "miniature:sd15"}, train={"save_every": 1, "learning_rate": 0.02})
    files = filled.run(export={"also": "all"}).outcome.files
    monkeypatch.setattr(sampling, "WorkerProcess", InProcess)
    recipe, out = load_recipe(filled.write()), filled.root / "grid.png"
    sampling.sample(recipe, "a star", out, checkpoints=[1, 2], strengths=[0.5, 1])
    grid, cells = np.array(Image.open(out), int), []
    for row, step in enumerate((1, 2)):
        pipe = stock.load_lora(stock.pipeline("sd15"), files[f"step {step}"])
        for column, strength in enumerate((0.5, 1)):
            pipe.set_adapters(pipe.get_active_adapters(), [strength])
            cells.append(grid[56 + 152 * row :, 36 + 132 * column :][:64, :64])
            assert abs(cells[-1] - stock.drawn(pipe)).max() <= 2
    assert all(abs(cell - cells[-1]).max() > 2 for cell in cells[:-1])
    for options, told in [
        ({"checkpoints": [3]}, "Choose from 1, 2"),
        ({"strengths": [np.nan]}, "--strength"),
    ]:
        with pytest.raises(UserError, match=told):
            sampling.sample(recipe, "a", out, **options)


def test_samples_lie_in_one_folder_that_follows_the_last_run(fake):
    fake.set(train={"steps": 3}, evaluate={"prompts": ["a star"]})
    folder = Path(fake.run(train={"sample_every": 2}).outcome.files["samples"])

    def samples():
        return {path.name: path.read_bytes() for path in folder.glob("*.png")}

    first = samples()
    assert sorted(first) == [f"step00000{step}-prompt0-seed0.png" for step in (0, 2, 3)]
    assert Path(fake.run(seed=1).outcome.files["samples"]) == folder
    assert len(samples()) == 2
    assert samples()["step000003-prompt0-seed0.png"] != first["step000003-prompt0-seed0.png"]
    assert not fake.run("evaluate").having("ran")
    assert samples().items() < first.items()
    store = Store(str(fake.store))
    assert not [name for name in gc.garbage(store, keep=1, grace_seconds=0) if name.startswith("samples")]
    forget(store, [fake.last.items()["image"][0].as_py()])
    assert not samples()


def test_the_model_card_has_front_matter_that_the_hub_reads(fake):
    card = ModelCard.load(
        fake.run(captions={"trigger": (trigger := '<b>: "é" #')}).outcome.files["model card"]
    )
    assert (card.data.instance_prompt, card.data.library_name) == (trigger, "diffusers")
    assert "lora" in card.data.tags


@pytest.mark.slow
@pytest.mark.thorough
def test_training_goes_on_from_a_checkpoint_with_other_settings(filled):
    filled.set(model={"source": "miniature:flux"}, train={"steps": 6, "save_every": 2})
    filled.run("train")
    unbroken, losses = filled.weights(), filled.metrics()
    assert "restarts training at step 0. To go on from a checkpoint instead, add --resume-from 4" in (
        filled.plan(train={"learning_rate": 1e-4}).notes
    )
    # With the same settings it is the same run, so the optimizer's state and the batches go on too.
    assert filled.run("train", train={"resume_from": 2}).counts("train") == (4, 2)
    assert same(filled.weights(), unbroken)
    filled.set(train={"resume_from": 2, "learning_rate": 1e-4, "optimizer": "adafactor"})
    with pytest.raises(Stopped):
        filled.run("train", stop_at=3)
    assert filled.run("train").counts("train") == (3, 3)
    assert filled.metrics()[:2] == losses[:2]
    assert filled.metrics("learning_rate") == [1e-3] * 2 + [1e-4] * 4
    store = Store(str(filled.store))
    gc.delete(store, gc.garbage(store, keep=1, grace_seconds=0))
    assert not filled.run("train").having("ran")
    assert filled.run("train", train={"learning_rate": 2e-4}).counts("train") == (4, 2)


def test_going_on_is_refused_where_the_weights_or_the_lineage_would_be_wrong(fake):
    fake.run(train={"steps": 4, "save_every": 2})
    fake.set(train={"steps": 4, "resume_from": 2})
    for changes, told in [
        ({"train": {"resume_from": 3}}, "Choose from 2, 4"),
        ({"train": {"resume_from": 4}}, "Raise train.steps"),
        ({"method": {"rank": 4}}, "rank 16 → 4"),
        ({"dataset": {"exclude": ["00*"]}}, "has seen other images"),
    ]:
        with pytest.raises(UserError, match=told):
            fake.plan(**changes)
    (fake.data / "00.txt").write_text("a corrected caption")
    assert fake.plan().counts("train") == (2, 2)


@pytest.mark.parametrize("keep", [1, 2])
def test_the_latest_are_kept_though_a_best_one_before_them_was_pruned(fake, keep):
    fake.add_images(8)
    fake.set(validation={"share": 0.5}, train={"steps": 4, "save_every": 1, "keep_checkpoints": keep})
    for seed in range(8):  # which orders the losses
        assert fake.run("train", seed=seed)["train"].details["held_out"]
        steps = [checkpoint["step"] for checkpoint in fake.last.result("train").info["checkpoints"]]
        assert steps[-keep:] == [3, 4][-keep:]


def test_a_longer_run_keeps_no_checkpoint_of_a_schedule_that_it_has_dropped(fake):
    fake.run("train", train={"steps": 3, "save_every": 1})
    assert fake.run("train", train={"steps": 4}).counts("train") == (1, 3)
    assert [checkpoint["step"] for checkpoint in fake.last.result("train").info["checkpoints"]] == [4]
