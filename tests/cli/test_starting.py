"""A newcomer's ways in: `init` and the ready recipes."""

import tomllib

import jsonschema
import pytest
from project import daily

from safelight.api import inspect
from safelight.api.recipes.files import RECIPES
from safelight.api.recipes.first_recipe import Wishes, first_recipe
from safelight.configs import load_recipe
from safelight.configs.reference import json_schema
from safelight.models.families import FAMILIES
from safelight.models.info import BaseModelInfo
from safelight.models.sources import MINIATURES
from safelight.tasks.workers.process import WorkerProcess
from safelight.trainer.protocol.requests import DeviceInfo


@pytest.mark.slow
@pytest.mark.parametrize(
    "path",
    daily(sorted(RECIPES.glob("*.toml")), "sdxl-subject", "anima-subject", "z-image-turbo-subject"),
    ids=lambda path: path.stem,
)
def test_each_ready_recipe_runs_on_a_miniature(project, path):
    settings = tomllib.loads(path.read_text())
    jsonschema.validate(settings, json_schema())
    project.add_images(4)
    if "control" in settings["datasets"][0]:
        project.add_controls()
    if settings["datasets"][0].pop("references", None):
        project.add_references()
    if "caption" in settings["datasets"][0]:
        for caption in project.data.glob("*.txt"):
            caption.unlink()
    miniature = next((m.name for m in MINIATURES.iterdir() if path.stem.startswith(f"{m.name}-")), "sdxl")
    settings.pop("cluster", None)  # which test_ray.py has
    settings.get("train", {}).pop("epochs", None)
    small, project.settings = project.settings, settings
    project.set(dataset=small.pop("datasets")[0], store=".safelight", export={"to": "out"})
    project.set(
        **{
            **small,
            "model": {"source": f"miniature:{miniature}", "training_adapter": None, "evaluate_on": None},
            "evaluate": {**small["evaluate"], "prompts": ["a"]},
        }
    )
    assert project.run(**({"prior": {"images": 1, "steps": 1}} if "prior" in settings else {})).exports


@pytest.mark.slow
def test_init_writes_a_recipe_that_plans_and_never_overwrites(project):
    for index in range(3):
        project.add_image(f"../my dog/{index}.jpg", index)
    options = ["--name", "rex", "--export-to", "loras", "--set", "train.steps=60", "--set", "method.rank=4"]
    project.cli("init", "my dog", "--model", "miniature:sdxl", "--out", "recipes/dog.toml", *options)
    recipe = load_recipe(project.root / "recipes/dog.toml")
    assert (recipe.name, recipe.export.to) == ("rex", str(project.root / "loras"))
    assert (recipe.train.steps, recipe.method.rank, recipe.export.snapshots) == (60, 4, True)
    assert max(recipe.train.save_every, recipe.train.sample_every) < 60
    assert recipe.datasets[0].path == str(project.root / "my dog")
    assert recipe.datasets[0].caption == "a photo of a sks my dog"
    assert project.json("plan", "recipes/dog.toml")["stages"][0]["computed"] == 3
    assert "exists already" in project.cli("init", "my dog", "--out", "recipes/dog.toml", status=2).stderr


def test_a_folder_is_inspected_without_a_recipe_and_nothing_is_written(filled):
    before = sorted(filled.root.rglob("*"))
    found = inspect(filled.data)
    assert [item.caption for item in found.items] == [f"a red star, number {n}" for n in range(4)]
    assert found.items[0].bucket == (1024, 1024)
    assert inspect(filled.data, model="miniature:sdxl").items[0].bucket < (1024, 1024)
    assert sorted(filled.root.rglob("*")) == before


MAC = {"precision": "float32", "cache_precision": "float32", "quantizations": ()}
T4 = {"precision": "float16", "cache_precision": "float32", "has_bfloat16": False}


@pytest.mark.parametrize(
    ("family", "gib", "card", "chosen"),
    [
        ("sdxl", 3, {}, "too small"),
        ("sdxl", 6, {}, "float8"),
        ("sdxl", 8, {}, ""),
        ("flux", 10, {}, "nf4, 512, text"),
        ("flux", 12, {}, "nf4"),
        ("flux", 24, {}, "float8"),
        ("anima", 8, {}, ""),
        ("krea2", 8, {}, "too small"),
        ("krea2", 12, {}, "nf4, 512"),
        ("krea2", 16, {}, "nf4"),
        ("z-image", 8, {}, "nf4, text"),
        ("sdxl", 10, MAC, "bfloat16"),
        ("z-image", 11, MAC, "bfloat16, too small"),
        ("z-image", 11, MAC | {"quantizations": ("nf4",)}, "bfloat16, nf4"),
        ("z-image", 15.5, MAC, "bfloat16, 512"),
        ("flux", 15, T4, "nf4, text"),
        ("z-image", 12, T4 | {"precision": "float32"}, "nf4, text"),
    ],
)
def test_init_fits_the_recipe_to_the_card(project, monkeypatch, family, gib, card, chosen):
    monkeypatch.setattr(WorkerProcess, "call", lambda *_: DeviceInfo("A card", gib, None, **card))
    monkeypatch.setattr(BaseModelInfo, "resolution", 1024)
    for seed, caption in enumerate(["a star", None]):
        project.add_image(f"{seed}.jpg", seed, caption, (1024, 1024))
    text, found = first_recipe(str(project.data), {"source": f"miniature:{family}"}, str, Wishes())
    recipe = load_recipe(tomllib.loads(text))
    quantizes_text = bool(FAMILIES[family].quantized_encoders(recipe))
    too_small = any("too small" in line for line in found)
    choices = (
        recipe.train.keyed().get("precision"),
        recipe.train.quantize,
        recipe.buckets.resolution != 1024 and recipe.buckets.resolution,
        "text" * quantizes_text,
        "too small" * too_small,
    )
    assert ", ".join(map(str, filter(None, choices))) == chosen
    assert recipe.train.shift == (None if family == "sdxl" else 1)
    assert found[0].startswith("2 images, 1 with captions")


def test_init_turns_on_what_a_used_folder_needs_and_offers_the_rest(project, monkeypatch):
    def started(**options):
        text, found = first_recipe(str(project.data), {"source": "miniature:sd15"}, str, Wishes(**options))
        return text, load_recipe(tomllib.loads(text)), " ".join(found)

    monkeypatch.setattr(WorkerProcess, "call", lambda *_: DeviceInfo("", None, None))
    project.add_image("img/5_toy/a.png", 0, r"[trigger] \(toy\) ||| b")
    for seed, name in enumerate(["img/5_toy/a-masklabel.png", "img/5_toy/b.png", "reg/1_toy/a.png"], 1):
        project.add_image(name, seed)
    text, recipe, told = started()
    (dataset,) = recipe.datasets
    assert (dataset.unescape, dataset.mask, dataset.caption) == (True, dataset.path, None)
    assert (recipe.captions.trigger, recipe.captions.keep_separator, recipe.prior) == ("sks", "|||", None)
    assert "class images" in told
    prior = tomllib.loads(text[text.index("# [prior]") :].replace("# ", ""))["prior"]
    assert prior == {"path": f"{project.data}/reg", "prompt": "toy"}
    project.add_image("img/loose.png", 9)
    text, recipe, told = started()
    assert (bool(recipe.datasets[0].caption), "--autocaption" in told, "# [autocaption]" in text) == (
        True,
    ) * 3
    recipe = started(autocaption=True)[1]
    assert (recipe.datasets[0].caption, recipe.autocaption.model) == (None, "HuggingFaceTB/SmolVLM-Instruct")
