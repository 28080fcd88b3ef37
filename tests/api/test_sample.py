"""`sample`, with published files and with checkpoints."""

import re

import numpy as np
import pytest
from PIL import Image

from safelight.api import sample
from safelight.api.png_parameters import parameters
from safelight.configs import UserError
from safelight.trainer.families.flux import Flux
from safelight.trainer.protocol.samples import SampleRequest

pytestmark = pytest.mark.usefixtures("in_process")


def pixels(picture):
    return np.array(Image.open(picture.file))


@pytest.mark.slow
def test_prompts_and_seeds_take_one_load_and_each_png_says_how_it_was_made(filled, on_flux, monkeypatch):
    filled.set(train={"steps": 9, "learning_rate": 0.02})
    step, recipe = filled.stop_at(2).step, filled.root / "recipe.toml"
    loads, load = [], Flux.load
    monkeypatch.setattr(
        Flux, "load", lambda self, names, *a, **k: loads.extend(names) or load(self, names, *a, **k)
    )
    options = {"size": (96, 64), "steps": 3, "guidance": 1.5}
    made = sample(recipe, ["a star", "a red circle"], filled.root / "a.png", seeds=[4, 5], **options)
    assert loads.count("transformer") == 1
    assert f"checkpoint of step {step}" in made.notes[0]
    assert len({pixels(picture).tobytes() for picture in made.pictures}) == 4
    last = made.pictures[-1]
    assert (last.file, pixels(last).shape) == (str(filled.root / "a-prompt2-seed5.png"), (64, 96, 3))
    text = Image.open(last.file).text["parameters"]
    assert text.startswith("a red circle\nSteps: 3, Sampler: Euler, CFG scale: 1.5, Seed: 5, Size: 96x64, ")
    (alone,) = sample(recipe, "a red circle", filled.root / "b.png", seeds=[5], **options).pictures
    assert (alone.file, pixels(alone).tolist()) == (str(filled.root / "b.png"), pixels(last).tolist())


def test_a_value_with_a_comma_stays_one_parameter():
    request = SampleRequest(prompt="a, b", negative="c", width=8, height=8, guidance=1, steps=2, seed=3)
    prompt, negative, last = parameters(request, 'my, "own": model', {}).splitlines()
    assert (prompt, negative) == ("a, b", "Negative prompt: c")
    outside_quotes = re.sub(r'"(\\.|[^"\\])*"', "quoted", last)
    assert dict(part.split(": ") for part in outside_quotes.split(", "))["Model"] == "quoted"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": (100, 64)}, "--size: each side has to be a multiple"),
        ({"steps": 0}, "--steps"),
        ({"guidance": float("nan")}, "--guidance"),
        ({"seeds": [-1]}, "--seed"),
        ({"checkpoints": [7]}, "step 7 is not kept"),
        ({"run": "zz"}, "has no run zz"),
    ],
)
def test_a_wrong_option_is_named_before_a_model_loads(fake, options, message):
    fake.stop_at(1)
    with pytest.raises(UserError, match=message):
        sample(fake.root / "recipe.toml", "a star", fake.root / "a.png", **options)
