"""`doctor`, and what is said of a GPU that torch cannot use."""

import json
import os
import re
import sys

import pytest
from hub import serving
from standins import TOKENS

from safelight.api.doctor import machine_checks
from safelight.trainer import gpu_checks
from safelight.trainer.gpu_checks import NvidiaGpu, diagnose

RTX_3060 = NvidiaGpu("RTX 3060", "581.29", 8.6)


@pytest.mark.parametrize(
    ("gpu", "cuda", "is_seen", "part", "words"),
    [
        (RTX_3060, None, False, "torch", "without CUDA.*--torch-backend auto"),
        (RTX_3060._replace(driver="550.54"), "13.0", False, "driver", "580 or later.*--torch-backend auto"),
        (RTX_3060._replace(driver="470.82"), "12.6", False, "driver", "Update the driver, then"),
        (NvidiaGpu("GTX 1080", "581.29", 6.1), "13.0", False, "torch", "no kernels.*--torch-backend cu126"),
        (NvidiaGpu("V100", "581.29", 7.0), None, False, "torch", "--torch-backend cu126"),
        (NvidiaGpu("RTX 5090", "581.29", 12.0), "12.6", True, "torch", "no kernels.*--torch-backend auto"),
        (NvidiaGpu("GTX 780", "470.82", 3.5), "12.6", False, "gpu", "too old for torch"),
        (RTX_3060, "13.0", False, "gpu", "--gpus all"),
        (None, "13.0", False, "driver", "finds no GPU"),
    ],
)
def test_each_cause_has_its_fix(monkeypatch, gpu, cuda, is_seen, part, words):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    problem = diagnose([gpu] if gpu else [], cuda, is_seen)
    assert problem.part == part
    assert re.search(words, str(problem))


@pytest.fixture
def unusable_gpu(tmp_path, monkeypatch):
    """An nvidia-smi that reports a GPU, whose driver is too old for any torch."""
    if sys.platform != "linux" or gpu_checks.cuda_works():
        pytest.skip("needs Linux without a usable GPU")
    program = tmp_path / "bin/nvidia-smi"
    program.parent.mkdir()
    program.write_text("#!/bin/sh\necho 'NVIDIA GeForce RTX 3060, 470.82, 8.6'\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{program.parent}{os.pathsep}{os.environ['PATH']}")


@pytest.mark.slow
@pytest.mark.parametrize("device", ["auto", "cpu"])
def test_a_run_is_loud_about_an_unusable_gpu_and_goes_on(filled, unusable_gpu, device):
    events = []
    assert filled.run("train", listener=events.append, train={"device": device})["train"].state == "ran"
    alerts = [event.message for event in events if event.kind == "note" and event.level == "alert"]
    assert ["RTX 3060" in alert and "uv pip install" in alert for alert in alerts] == [True] * (
        device == "auto"
    )


def checks_of(answer):
    assert all(check.keys() == {"name", "ok", "detail"} for check in answer["checks"])
    return {check["name"]: check for check in answer["checks"]}


@pytest.mark.slow
def test_alone_it_names_each_failure_with_its_fix_and_no_secret(project, unusable_gpu):
    token, password = "hf_" + "s3cr3t" * 6, "pa55w0rd-of-mine"
    with serving(project.root / "hf") as hub:
        hub.commit("stabilityai/stable-diffusion-xl-base-1.0", {})
        hub.faults = {"listing": [401]}
        env = hub.env() | {"HF_TOKEN": token, "HOME": str(project.root)}
        env["HF_ENDPOINT"] = env["HF_ENDPOINT"].replace("//", f"//me:{password}@")
        done = project.cli("doctor", "--json", env=env)
    answer = json.loads(done.stdout)
    checks = checks_of(answer)
    assert answer["device"] == "cpu"
    assert checks.keys() >= {"torch", "driver", "gpu", "extras", "hub", "disk for models", "disk for runs"}
    assert "uv pip install" in checks["driver"]["detail"]
    assert "hf auth login" in checks["hub"]["detail"]
    assert [checks[name]["ok"] for name in ("torch", "driver", "hub")] == [True, False, False]
    assert not any(private in done.stdout + done.stderr for private in (token, password, str(project.root)))


def test_a_disk_that_is_too_full_fails(tmp_path):
    assert machine_checks.check_disk("disk", tmp_path / "not/yet", 1, "move").ok
    assert not machine_checks.check_disk("disk", tmp_path, 10**18, "move").ok


@pytest.mark.slow
@pytest.mark.thorough
def test_with_a_recipe_it_times_the_largest_bucket_and_writes_nothing(filled):
    filled.add_image("wide.png", 9, "a wide one", (200, 130))
    filled.write(buckets={"resolution": 160, "upscale": False}, train={"steps": 1000})
    before = sorted(filled.root.rglob("*"))
    answer = filled.json("doctor", "recipe.toml")
    assert sorted(filled.root.rglob("*")) == before
    assert answer["device"] == "cpu"
    assert answer["peak_memory"] > 10**8
    assert answer["expected_seconds"] > 1000 * answer["step_seconds"] > 0
    assert checks_of(answer)["fused layers"]["ok"]
    filled.own_model().rename(filled.root / "turbo")
    done = filled.cli("doctor", "recipe.toml", "--set", "model.source=turbo")
    assert "at 192×128 takes" in done.stdout
    assert done.stderr.count("WARNING") == 1


@pytest.mark.slow
@pytest.mark.thorough
def test_it_times_a_recipe_with_new_tokens(filled):
    filled.write(method={"kind": "textual_inversion", "tokens": TOKENS}, captions={"trigger": "<a>"})
    assert filled.json("doctor", "recipe.toml")["step_seconds"] > 0


@pytest.mark.slow
@pytest.mark.thorough
def test_a_recipe_that_cannot_run_fails_with_the_checks_so_far(filled):
    filled.write(train={"executor": "graph"})
    checks = checks_of(filled.json("doctor", "recipe.toml", status=2))
    assert (checks["torch"]["ok"], checks["recipe"]["ok"]) == (True, False)
    assert "needs a CUDA device" in checks["recipe"]["detail"]
