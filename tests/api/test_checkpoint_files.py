"""Exports and snapshots of checkpoints, which publish no version."""

from pathlib import Path

import pytest
import stock
from project import same
from safetensors.torch import load_file
from store_histories import weights_of

from safelight.api import lineage, runs
from safelight.api.comparing import compare
from safelight.api.reports import report
from safelight.configs import UserError, load_recipe

pytestmark = pytest.mark.usefixtures("in_process")


def snapshots(project):
    folder = project.root / "out/snapshots"
    return {p.relative_to(folder).as_posix(): weights_of(p) for p in folder.rglob("*") if p.is_file()}


@pytest.mark.slow
def test_a_stopped_runs_files_are_a_shorter_runs_and_load_in_stock_diffusers(filled):
    filled.set(model={"source": "miniature:sd15"}, train={"steps": 9, "learning_rate": 0.02})
    filled.set(evaluate={"prompts": ["a star"]}, export={"precision": "float32", "checkpoint": "last"})
    run = filled.stop_at(3, export={"snapshots": True})
    file = run.export(step := run.checkpoints[-1], filled.root / "try.safetensors")
    assert [path.name for path in (filled.root / "out").iterdir()] == ["snapshots"]
    published = filled.run(store="short", train={"steps": step}).exports["kohya"]
    snapshot = filled.root / f"out/snapshots/test-{step:06d}.safetensors"
    assert same([load_file(file), load_file(snapshot)], [load_file(published)] * 2)
    base, tuned = stock.samples(filled)
    assert abs(stock.drawn(stock.load_lora(stock.pipeline("sd15"), file)) - tuned).max() <= 1
    assert abs(base - tuned).max() > 10


@pytest.mark.parametrize("step", range(1, 6))
def test_a_stop_at_any_step_keeps_that_step(fake, step):
    fake.set(train={"steps": 6, "save_every": 4})
    expected = weights_of(Path(fake.run(store="unbroken", export={"to": "other"}).exports["kohya"]))
    run = fake.stop_at(step)
    assert (run.status, run.step, run.checkpoints[-1]) == ("stopped", step, step)
    run.export(step, fake.root / "try.safetensors")
    stages = fake.run()
    assert stages.counts("train") == (6 - step, step)
    assert (weights_of(Path(stages.exports["kohya"])), stages.outcome.version) == (expected, 1)


def test_a_stopped_run_is_exported_as_it_was_trained_after_the_recipe_has_changed(fake):
    run = fake.stop_at(1)
    expected = weights_of(Path(run.export(1, fake.root / "a.safetensors")))
    (run,) = runs(fake.write(seed=5, method={"rank": 2}, train={"learning_rate": 0.5}))
    assert weights_of(Path(run.export(1, fake.root / "b.safetensors"))) == expected


@pytest.mark.parametrize(
    ("step", "out", "message"),
    [
        (7, "try.safetensors", "step 7 is not kept. Choose from 1"),
        (1, "try.ckpt", "should end in .safetensors"),
        (1, "mine.safetensors", "exists already"),
        (1, "data/try.safetensors", "into a dataset"),
        (1, ".safelight/try.safetensors", "into the store"),
    ],
)
def test_a_wrong_export_is_named_and_writes_nothing(fake, step, out, message):
    (mine := fake.root / "mine.safetensors").write_text("mine")
    with pytest.raises(UserError, match=message):
        fake.stop_at(1).export(step, fake.root / out)
    assert (mine.read_text(), list(fake.root.rglob("try.*"))) == ("mine", [])


def test_snapshots_come_at_each_save_and_another_trainings_make_room(fake):
    fake.set(train={"steps": 4, "save_every": 2, "keep_checkpoints": 1}, export={"snapshots": True})
    published = weights_of(Path(fake.run(export={"checkpoint": "last"}).exports["kohya"]))
    first = snapshots(fake)
    assert sorted(first) == ["test-000002.safetensors", "test-000004.safetensors"]
    assert first["test-000004.safetensors"] == published
    events = [event for event in runs(fake.write())[0].events() if event.kind == "checkpoint"]
    assert [Path(event.snapshot).name for event in events] == sorted(first)

    (fake.root / "out/snapshots/test-000003.safetensors").write_text("the user's own")
    fake.stop_at(3, seed=1)
    found = snapshots(fake)
    assert {name: found.pop(f"earlier/{name}") for name in first} == first
    assert found.pop(next(name for name in found if ".replaced-" in name)) is None
    assert sorted(found) == ["test-000002.safetensors", "test-000003.safetensors"]
    assert not set(found.values()) & set(first.values())


def test_turning_snapshots_on_reruns_nothing(fake):
    fake.run()
    assert not fake.run(export={"snapshots": True}).having("ran")


def test_files_of_a_forgotten_image_are_neither_exported_nor_trained_on(fake, monkeypatch):
    monkeypatch.setenv("COLUMNS", "400")  # or the table folds the path wherever its length has it
    run, image = fake.stop_at(1, export={"snapshots": True}), str(fake.data / "00.png")
    told = fake.cli("lineage", "recipe.toml", "--image", image).stdout
    assert "snapshots" in told
    lineage.forget_images(load_recipe(fake.write()), [image])
    with pytest.raises(UserError, match=r"forgotten image|no longer has|not kept"):
        run.export(1, fake.root / "try.safetensors")
    assert not list(fake.store.glob("events/*/*/*.jsonl"))


@pytest.mark.slow
def test_the_report_and_the_comparison_are_of_the_stopped_run_and_not_of_an_older_one(filled, on_flux):
    filled.set(evaluate={"prompts": ["<b>star"]})
    filled.run()
    run = filled.stop_at(3, seed=1, train={"steps": 9, "save_every": 1, "sample_every": 2})
    found = report(load_recipe(recipe := filled.root / "recipe.toml"))
    page = Path(found.report).read_text("utf-8")
    assert (found.run, found.of_last_run, page.count("data:image/jpeg")) == (run.id, True, 1)
    assert "stopped" in page.lower()
    made = compare([str(recipe)], filled.root / "compare.html", checkpoints=[2, 3])
    assert [column.step for column in made.runs] == [2, 3]
    page = Path(made.page).read_text("utf-8")
    assert (page.count("data:image/jpeg"), page.count("<b>star")) == (2, 0)
    titles = [column.title for column in compare([str(recipe)], filled.root / "compare.html").runs]
    assert titles == ["version 1", f"stopped run, step {run.step}"]
