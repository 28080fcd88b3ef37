"""Downloads from the hub, each in a process of its own, as the hub's client reads its settings once."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from hub import files_of, serving

from safelight.models.sources import MINIATURES

UNET = "unet/diffusion_pytorch_model.fp16.safetensors"
WEIGHTS = ["text_encoder/model.fp16.safetensors", UNET, "vae/diffusion_pytorch_model.safetensors"]
PRELUDE = """
import json, shutil, sys, types
from safelight.configs import SafelightError
from safelight.configs.recipe import Model
from safelight.models.hub import downloads
from safelight.models.scorers import find_scorer
from safelight.models.sources import find_model
from safelight.store.results import Store

downloads._WAITS = (0, 0)
found = {"notes": [], "progress": []}
listener = types.SimpleNamespace(
    note=found["notes"].append, downloading=lambda *report: found["progress"].append(report)
)
"""
NO_SYMLINKS = """
import os
def refuse(*_, **__):
    raise OSError("as on Windows without developer mode")
os.symlink = refuse
"""
FIND = """
try:
    found["unet"] = find_model(Model(source=%r), %s).components["unet"].files
except SafelightError as error:
    found["error"] = str(error)
"""


@pytest.fixture
def files():
    """One model in several variants."""
    files = files_of(MINIATURES / "sd15")
    for name in [name for name in files if name.endswith(".safetensors")]:
        files[name.replace(".safetensors", ".bin")] = b"pickle"
        if not name.startswith("vae"):
            files[name.replace(".safetensors", ".fp16.safetensors")] = files[name]
    return files | {"whole.safetensors": b"x", "unet/diffusion_pytorch_model.non_ema.safetensors": b"x"}


@pytest.fixture
def hub(tmp_path, files):
    with serving(tmp_path / "hf") as hub:
        hub.commit("owner/model", files)
        yield hub


def script(hub, code, offline=False):
    command = [sys.executable, "-P", "-c", f"{PRELUDE}\n{code}\nprint(json.dumps(found))"]
    done = subprocess.run(command, env=hub.env(offline), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def find(hub, name="owner/model", download=True, offline=False, before=""):
    return script(hub, before + FIND % (name, "listener" if download else None), offline)


def unet_of(found):
    assert "error" not in found
    return Path(*found["unet"]).read_bytes()


def test_a_busy_hub_is_asked_again_and_progress_reaches_each_files_size(hub, files):
    hub.faults = {"listing": [503], "unet/config.json": [503], UNET: [503, 429]}
    found = find(hub)
    assert unet_of(found) == files[UNET].read_bytes()
    assert not any(hub.faults.values())
    assert hub.weights_sent() == WEIGHTS
    sizes = {name: files[name].stat().st_size for name in WEIGHTS}
    assert {name: done for name, done, _ in found["progress"]} == sizes
    assert found["notes"] == [f"Downloading {sum(sizes.values()) / 1e6:.1f} MB of owner/model."]


@pytest.mark.slow
@pytest.mark.parametrize("mirror", ["resumes", "no range"])
def test_the_next_command_resumes_a_download(hub, files, mirror):
    hub.faults = {UNET: ["cut", 503, 503]}
    assert "the hub answers 503 for it. Run the same command again" in find(hub)["error"]
    hub.faults = {UNET: [mirror]}
    assert unet_of(find(hub)) == files[UNET].read_bytes()
    half = files[UNET].stat().st_size // 2
    assert [start for name, start in hub.sent if name == UNET] == [0, half * (mirror == "resumes")]


def test_a_bad_line_that_makes_progress_is_not_given_up(hub, files):
    hub.faults = {UNET: ["cut"] * 6}
    assert unet_of(find(hub)) == files[UNET].read_bytes()


def test_a_damaged_download_is_never_kept(hub, files):
    hub.faults = {UNET: ["damaged"] * 3}
    assert "the file arrived damaged" in find(hub)["error"]
    assert unet_of(find(hub)) == files[UNET].read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("before", ["", NO_SYMLINKS], ids=["symlinks", "no symlinks"])
def test_a_commit_that_leaves_the_weights_alone_downloads_none(hub, files, before):
    find(hub, before=before)
    hub.commit("owner/model", files | {"README.md": b"new"})
    assert unet_of(find(hub, download=False, before=before)) == unet_of(find(hub, offline=True))
    assert hub.weights_sent() == WEIGHTS


@pytest.mark.slow
def test_a_plan_after_a_commit_with_new_weights_leaves_the_old_ones_usable_offline(hub, files):
    find(hub)
    old = files[UNET].read_bytes()
    hub.commit("owner/model", files | {UNET: (new := old[:-2] + b"\0\0")})
    assert find(hub, download=False)["unet"] == []
    assert unet_of(find(hub, offline=True)) == old != new
    assert unet_of(find(hub)) == unet_of(find(hub, offline=True)) == new


def test_a_hub_that_is_down_is_not_needed_for_a_downloaded_model(hub, files):
    find(hub)
    hub.faults = {"listing": [503] * 3}
    assert unet_of(find(hub)) == files[UNET].read_bytes()


def test_offline_the_weights_that_were_never_downloaded_are_named(hub):
    find(hub, download=False)
    error = find(hub, offline=True)["error"]
    assert "it lacks the weights of" in error
    assert "HF_HUB_OFFLINE is set" in error


@pytest.mark.parametrize(
    ("name", "message"),
    [("gated", "Accept its licence"), ("forbidden", "token settings"), ("absent", "answers 404")],
)
def test_each_refusal_has_its_own_fix(hub, name, message):
    assert message in find(hub, f"owner/{name}")["error"]


def test_a_download_that_cannot_fit_does_not_start(hub):
    found = find(hub, before="shutil.disk_usage = lambda _: types.SimpleNamespace(free=10**6)")
    assert "1.0 MB is free. Make room, or set HF_HOME" in found["error"]
    assert not hub.weights_sent()


def test_a_half_cached_scoring_model_is_completed_or_left_out(hub, files, tmp_path):
    hub.commit(
        "owner/scorer",
        {
            "config.json": b'{"model_type": "dinov2"}',
            "preprocessor_config.json": b"{}",
            "model.safetensors": files[UNET],
        },
    )
    other_program = """
from huggingface_hub import hf_hub_download
[hf_hub_download("owner/scorer", file) for file in ("config.json", "model.safetensors")]
"""
    scoring = f"""
digests = Store({str(tmp_path / "store")!r}).digests
found["missing"] = find_scorer("owner/scorer", "evaluate.subject_model", digests, listener).missing
"""
    script(hub, other_program)
    assert "lacks preprocessor_config.json" in script(hub, scoring, offline=True)["missing"]
    assert script(hub, scoring)["missing"] is None
    assert hub.weights_sent() == ["model.safetensors"]


@pytest.mark.slow
@pytest.mark.thorough
def test_a_run_checks_first_then_downloads_one_variant_and_then_works_offline(filled, served, hub):
    filled.write(model={"source": "owner/model"})
    planned = filled.json("plan", "recipe.toml", env=hub.env())
    assert planned["stages"][2]["reason"] == "the model has yet to be downloaded"
    refused = filled.cli("run", "recipe.toml", "--set", "train.executor=graph", env=hub.env(), status=2)
    assert "needs a CUDA device" in refused.stderr
    assert not hub.weights_sent()
    done = filled.cli("run", "recipe.toml", "--until", "latents", env=hub.env())
    assert "MB of owner/model" in done.stdout + done.stderr
    assert hub.weights_sent() == WEIGHTS
    assert filled.json("plan", "recipe.toml", env=hub.env(offline=True))["stages"][2]["state"] == "cached"
