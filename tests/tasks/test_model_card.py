"""The model card, and what a release has corrected in published files."""

import re
import shutil
import textwrap
import tomllib
from pathlib import Path

import pytest
import stock
from comfy_files import as_single_file
from project import daily
from safetensors import safe_open
from safetensors.torch import load_file
from standins import TOKENS
from stock import drawn, samples


def card_of(stages):
    return Path(stages.outcome.files["model card"]).read_text("utf-8")


@pytest.mark.slow
@pytest.mark.parametrize("base", daily(["miniature", "folder", "fp16 variant", "file"], "folder", "file"))
@pytest.mark.thorough
def test_the_cards_code_gives_the_evaluated_picture_with_every_setting_it_names(filled, base, monkeypatch):
    filled.set(model={"source": "miniature:sd15"})
    if base == "file":
        as_single_file(filled)
    elif base != "miniature":
        filled.own_model()
    if base == "fp16 variant":
        for file in filled.root.glob("model/[ut]*/*.safetensors"):
            file.rename(file.with_suffix(".fp16.safetensors"))
    vae = stock.pipeline("sd15").vae
    vae.post_quant_conv.bias.data += 1
    vae.save_pretrained(filled.root / "better-vae")
    stages = filled.run(
        model={"vae": "better-vae", "prediction": "v_prediction"},
        method={"kind": "pivotal", "tokens": TOKENS, "rank": 4, "alpha": 1},
        captions={"trigger": "<a>", "clip_skip": 2},
        train={"learning_rate": 0.02},
        evaluate={"prompts": ["a <a>"]},
        export={"precision": "float32"},
    )
    card = card_of(stages)
    for words in ("`embedding:a` in ComfyUI", "Set Last Layer at -2", "at v_prediction", "VAE `better-vae`"):
        assert words in card
    assert str(filled.root) not in card
    monkeypatch.chdir(filled.root / "out")
    exec(textwrap.dedent(re.search(r"from this folder:\n(.*?)\n## ", card, re.DOTALL)[1]), names := {})
    assert abs(drawn(names["pipe"], "a <a>") - samples(filled)[1]).max() <= 1


@pytest.mark.thorough
def test_each_token_is_in_the_trigger_once(filled):
    method = {"kind": "textual_inversion", "tokens": [*TOKENS, {"token": "<b>", "init": "red"}]}
    assert "Trigger: `<a> <b>`\n" in card_of(filled.run(method=method, captions={"trigger": "<a> <b>"}))


@pytest.mark.slow
@pytest.mark.thorough
def test_the_card_of_an_lllite_gives_the_controls_size(filled):
    filled.add_controls()
    assert "exactly the size of the generated image" in card_of(filled.run(method={"kind": "lllite"}))


@pytest.mark.slow
@pytest.mark.thorough
def test_the_diffusers_file_has_its_strength_without_its_metadata(filled):
    exports = filled.run(method={"rank": 4, "alpha": 1}, export={"precision": "float32"}).exports
    saved, trained = load_file(exports["diffusers"]), filled.weights()
    for down in (name for name in trained if "lora_A" in name and trained[name].ndim == 2):
        up = down.replace("lora_A", "lora_B")
        assert (saved[up] @ saved[down]).allclose(trained[up] @ trained[down] / 4, atol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize(("model", "module"), [("sdxl", "networks.lora"), ("flux", "networks.lora_flux")])
@pytest.mark.thorough
def test_the_metadata_names_sd_scripts_module(filled, model, module):
    with safe_open(filled.run(model={"source": f"miniature:{model}"}).exports["kohya"], "pt") as file:
        assert file.metadata()["ss_network_module"] == module


def test_a_correction_is_named_by_plan_and_applied_only_when_forced(project):
    shutil.copytree(Path(__file__).parents[1] / "released/0.1", project.root, dirs_exist_ok=True)
    project.settings = tomllib.loads((project.root / "recipe.toml").read_text())
    old = card_of(project.run())
    planned = project.plan()
    assert not planned.having("pending")
    assert "finds a local base model. `--force export` applies that" in planned.notes
    assert card_of(project.run()) == old != card_of(project.run(force=["export"]))
    assert "--force" not in project.plan().notes


def test_the_card_has_a_picture_a_prompt_and_the_main_settings(fake):
    stages = fake.run(evaluate={"prompts": ["a sks star"]}, method={"rank": 4})
    card, out = card_of(stages), Path(stages.exports["kohya"]).parent
    assert (out / re.search(r"!\[.*\]\((.*)\)", card)[1]).read_bytes().startswith(b"\x89PNG")
    assert "a sks star" in card and re.search(r"(?i)rank\W+4", card)
