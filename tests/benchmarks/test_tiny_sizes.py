"""Every benchmark runs to its last line, at a size that says nothing of its figures."""

import os
import re
import runpy
import sys
from pathlib import Path
from unittest import mock

import baselines
import pytest
import s3fs
import speed
import torch
from project import InProcess, daily
from quantized_blocks import ONE_BLOCK

FOLDER = Path(speed.__file__).parent
SAFELIGHT = Path(sys.executable).with_name("safelight")
LAST_LINES = {
    "aging --nights 1 --images 2": r"bytes of a new store: \d",
    "app grid live --images 2 3 --rounds 1 --seconds 5": r"shown in \d.*×\nlive: [+-]\d",
    "ceiling step --miniature": r"in a CUDA graph +\d",
    "ceiling buckets --miniature": r"gradient error 0e",
    "ceiling encode --miniature": r"bfloat16 compiled +\d",
    "checkpoints --seeds 6 --steps 1 --pictures 1 --adaptive": r"Within 2 pictures of the best: 3 of 3",
    "curation photos subjects --model SIGLIP": r"Reported:\n(.*\n)*  the class word is right: \d of 2",
    "curation vectors --images 50": r"0 new, 50 cached; 1 flagged: \d",
    "faults kills --kills 1 --steps 2": r"kills: the same weights",
    "faults two_at_once gc_beside restarted_prefect full_disk --steps 20": r"full_disk: the same weights",
    "gates --seeds 1 --steps 1 --pairs 4": r"\d of 4 judged wrongly",
    "histories --histories 2": r"No violation in 2 histories",
    "job previews log --steps 6 --rounds 1": r"previews: \d.*\nlog: \d",
    f"job start-up passes --steps 2 --rounds 1 --against {SAFELIGHT}": r"passes: [1-9].* loads against",
    "loader --miniature": r"text: [1-9].* bytes an entry",
    "masks --model SAM --subject-model DINO sheet subjects": r"\d of 4 withheld",
    "masks --model SAM --subject-model DINO background --seeds 0 --steps 1 --pictures 2 --samples 1": (
        r"seed 0, masks: brown in \d of 1"
    ),
    "memory sd15": r"sd15 +256² nf4 .*train \d",
    "object_storage --images 4": r"1% changed: 1 objects of the dataset downloaded, 1 encoded",
    "operators sd15": r"fused, checkpointing +[1-9].* operators",
    "quantization sdxl": r"sdxl .*int8 [01]\.\d",
    "race PEER sd15 job --python PYTHON --miniature --side 64 --pairs 1 --steps 1 --job-steps 3": (
        r"sd15, a step, s: \d(.*\n)*job, the whole job, s: \d"
    ),
    "scale --images 20 --rows 100": r"0 dataset files opened",
    "scanning --images 200 --rows 20": r"one changed caption: .* 0 images decoded",
    "similarity data --model DINO": r"data and data: -?[01]\.\d",
    "speed sd15 --miniature --steps 4": r"sd15: \d.* a step against",
    "speed latents 6-gib --miniature --steps 4": r"an image against.*\n(.*\n)*6-gib: 4 steps in",
    "suspects --seeds 0 --sets colour": r"seed 0, colour: \d+ suspects",
    "work --families flux --seeds 0 --most 40": r"0\.2: >40.*\ninit: >40",
}
LONG = (
    "app",
    "ceiling step",
    "ceiling buckets",
    "checkpoints",
    "faults",
    "gates",
    "job",
    "memory",
    "operators",
    "race",
    "speed latents",
    "work",
    "masks --model SAM --subject-model DINO back",
)
"""These take up to a minute even so, or are further rows of a benchmark. They are left to `make test-all`."""


def test_none_is_left_out():
    scripts = {path.stem for path in FOLDER.glob("*.py") if "__main__" in path.read_text("utf-8")}
    # `gpu.py` has test_gpu_command.py.
    assert scripts == {"gpu", *(line.split()[0] for line in LAST_LINES)}


@pytest.mark.slow
@pytest.mark.parametrize(
    "line", daily(LAST_LINES, *(line for line in LAST_LINES if not line.startswith(LONG)))
)
def test_it_runs(line, filled, request, monkeypatch, capsys):
    name, *arguments = line.split()
    if name in ("curation", "masks", "similarity"):
        curate, automask = request.getfixturevalue("lookers").values()
        models = {"SIGLIP": curate["model"], "SAM": automask["model"], "DINO": automask["subject_model"]}
        arguments = [models.get(argument, argument) for argument in arguments]
        for seed in range(16):
            filled.add_image(f"../subjects/s{seed // 4}/{seed}.jpg", seed)
        (filled.root / "subjects/prompts_and_classes.txt").write_text("s0,dog\ns1,dog\ns2,cat\ns3,cat\n")
    if name == "race":
        places = {"PEER": FOLDER.parent / "tests/support/peer", "PYTHON": sys.executable}
        arguments = [places.get(argument, argument) for argument in arguments]
    if name == "quantization":
        monkeypatch.setitem(
            ONE_BLOCK, "sdxl", ONE_BLOCK["sdxl"] | {"block_out_channels": (64,), "attention_head_dim": 2}
        )
    monkeypatch.delenv("SAFELIGHT_TEST_WEED", raising=False)  # which is slow to start
    # fsspec would keep a client of this test's S3 server, or hand it that of another's.
    s3fs.S3FileSystem.clear_instance_cache()
    request.addfinalizer(s3fs.S3FileSystem.clear_instance_cache)
    if name == "ceiling":
        request.getfixturevalue("plug_in")()
        monkeypatch.setattr(baselines, "DEVICE", "cuda")
        monkeypatch.setattr(torch.nn.Module, "compile", lambda *_, **__: None)
    # All in this process, which spares each part the import of torch.
    monkeypatch.setattr("safelight.tasks.engine.session.WorkerProcess", InProcess)
    monkeypatch.setattr(speed, "apart", lambda work, *given: work(*given))
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    monkeypatch.chdir(filled.root)
    with mock.patch.dict(os.environ):
        if name in ("speed", "curation"):  # they pass their functions on by name
            __import__(name).main()
        else:
            runpy.run_path(str(FOLDER / f"{name}.py"), run_name="__main__")
    assert re.search(LAST_LINES[line], capsys.readouterr().out)
