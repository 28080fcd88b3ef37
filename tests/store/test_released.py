"""Stores that the releases themselves wrote. They are never written again."""

import shutil
import tomllib
from pathlib import Path

import pytest
from fake_worker import Captioner
from project import answer_of, same
from safetensors.torch import load_file

from safelight.api import runs
from safelight.api.maintenance import collect
from safelight.cli.commands import lineage as lineage_commands
from safelight.configs import load_recipe
from safelight.store.results import Store
from safelight.store.verify import verify

RELEASED = Path(__file__).parents[1] / "released"


@pytest.fixture
def released(project):
    def opened(name):
        shutil.copytree(RELEASED / name, project.root, dirs_exist_ok=True)
        project.settings = tomllib.loads((project.root / "recipe.toml").read_text())
        project.store = project.root / "store"
        assert not verify(Store(str(project.store))).problems
        return project

    with (captioner := Captioner()).serving():
        yield opened
    assert not captioner.asked


@pytest.mark.parametrize("name", ["0.1", "0.2"])
def test_it_stays_cached_and_publishes_nothing(released, name):
    project = released(name)
    project.run()  # `out` is not among the files of 0.1, and is copied from the store
    for _ in range(2):
        stages = project.run()
        assert not stages.having("ran")
        assert (stages.outcome.version, stages.outcome.published) == (1, False)
        collect(Store(str(project.store)), 1, 0)
        assert not verify(Store(str(project.store))).problems
    assert project.run("train", train={"steps": 3}).counts("train") == (1, 2)


def test_results_under_release_0_1s_spelling_stay_cached(released):
    project = released("0.1-spelled")
    old, new = project.run("train"), project.plan(store="fresh")
    assert not old.having("ran")
    assert all(old[name].key != new[name].key for name in ("latents", "text", "train"))


def test_flux_trained_on_a_range_of_quantiles_is_kept_until_forced(released):
    project = released("0.1-quantiles")
    kept = project.run("train")
    assert kept["train"].state == "cached"
    assert "counts timesteps" in kept.notes
    new = project.run("train", force=["train"])["train"].key
    later = project.run("train")
    assert later["train"].key == new != kept["train"].key
    assert "counts timesteps" not in later.notes


def test_a_mask_of_release_0_2_is_traced_and_forgotten(released):
    project = released("0.2")
    recipe, mask = load_recipe(project.write()), str(project.root / "mask/00.png")
    collect(Store(str(project.store)), 1, 0)
    answer = answer_of(lineage_commands.lineage, recipe, (), None, mask)
    assert [image["path"] for image in answer["versions"][0]["images"]] == ["00.png"]
    answer_of(lineage_commands.forget, recipe, (), [mask])
    collect(Store(str(project.store)), 1, 0)
    stages = project.run("text")
    assert [stages.counts(name) for name in ("caption", "latents")] == [(0, 1), (0, 2)]
    assert not verify(Store(str(project.store))).problems


@pytest.mark.parametrize("name", ["0.1", "0.2"])
def test_its_run_is_listed_and_its_checkpoint_exported(released, name, in_process):
    project = released(name)
    (run,) = runs(project.write())
    assert (run.status, run.step, run.steps, run.checkpoints, list(run.events())) == ("done", 2, 2, [2], [])
    file = run.export(2, project.root / "try.safetensors")
    (published,) = project.store.glob("results/export/*/*/test.safetensors")
    assert same(load_file(file), load_file(published))
