"""Whether a run learned, which checkpoint it keeps, and what is published."""

import hashlib
import html
import json
import os
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from project import picture, same
from safetensors import safe_open

from safelight.api import runs
from safelight.configs import GateFailed, UserError
from safelight.configs.errors import Stopped
from safelight.demo import subject
from safelight.store import gc
from safelight.store.results import Store
from safelight.tasks.evaluation import gates
from safelight.trainer.encoding.embedder import Embedder

pytestmark = pytest.mark.usefixtures("on_flux")


@pytest.fixture
def gated(filled):
    filled.set(check={"gate": True}, export={"formats": ["kohya"]})
    return filled


def published(project):
    return {path.name: path.read_bytes() for path in (project.root / "out").iterdir()}


@pytest.mark.thorough
def test_every_score_is_what_its_model_gives_for_the_pictures(filled, scorers):
    filled.set(evaluate={"prompts": ["a red star"], "seeds": [0, 1], "class_prompt": "a star", **scorers})
    outcome = filled.run("evaluate", train={"save_every": 1, "learning_rate": 0.02}).outcome
    assert list(outcome.evaluation.scores) == ["base", "step-1", "step-2"]
    folder, scores = Path(outcome.files["grid"]).parent, outcome.evaluation.scores["step-2"]
    samples = [Image.open(folder / f"step-2/0-{seed}.png") for seed in (0, 1)]

    clip = transformers.CLIPModel.from_pretrained(scorers["prompt_model"])
    inputs = transformers.CLIPProcessor.from_pretrained(scorers["prompt_model"])(
        text=["a red star"], images=samples, return_tensors="pt"
    )
    cosines = clip(**inputs).logits_per_image / clip.logit_scale.exp()
    assert scores["prompt_following"] == pytest.approx(cosines.mean().item(), abs=1e-5)

    def embed(image):
        return Embedder(scorers["subject_model"], torch.device("cpu")).images([image])[0]

    drawn = np.stack([embed(image) for image in samples])
    photos = np.stack([embed(picture(n)) for n in range(4)])
    drift = [
        1 - np.dot(*(embed(Image.open(folder / f"{model}/1-{seed}.png")) for model in ("base", "step-2")))
        for seed in (0, 1)
    ]
    expected = {
        "subject_similarity": (drawn @ photos.T).mean(),
        "copying": (drawn @ photos.T).max(1).mean(),
        "diversity": 1 - drawn[0] @ drawn[1],
        "class_drift": np.mean(drift),
    }
    assert {name: scores[name] for name in expected} == pytest.approx(expected, abs=1e-5)
    assert scores["validation_loss"] == pytest.approx(filled.metrics("validation_loss")[-1], rel=1e-3)


@pytest.mark.thorough
def test_a_missing_score_fails_only_its_gate_and_is_made_once_its_model_is_there(gated, scorers):
    gated.set(evaluate={"prompts": ["a star"], "subject_model": "dino", "prompt_model": "owner/unreachable"})
    missing = gated.run().outcome.evaluation.missing
    assert "lacks .safetensors weights" in missing["subject_similarity"]
    assert "owner/unreachable is not on this machine" in missing["prompt_following"]
    assert not gated.run().having("ran")
    gated.set(gates=[{"score": "subject_similarity", "min": -1}])
    with pytest.raises(GateFailed, match="subject_similarity is missing"):
        gated.run()
    shutil.copytree(scorers["subject_model"], gated.root / "dino")
    stages = gated.run()
    assert (stages.having("ran"), stages.counts("evaluate")) == (["evaluate"], (0, 2))


def test_a_model_of_the_wrong_kind_is_named(filled, scorers):
    with pytest.raises(UserError, match=r"evaluate\.prompt_model: .* of the type dinov2, which cannot"):
        filled.run(evaluate={"prompts": ["a"], "prompt_model": scorers["subject_model"]})
    assert not filled.store.exists()


@pytest.mark.slow
def test_weights_that_do_not_move_are_told_of_and_fail_the_gate_every_time(gated):
    gated.run()
    before = published(gated)
    gated.set(train={"learning_rate": 1e-12, "steps": 4}, check={"every": 1})
    for until in (None, None, "evaluate"):
        with pytest.raises(GateFailed, match=r"No learning.*learning_rate"):
            gated.run(until)
        assert Path(gated.outcome.files["report"]).exists()
    assert gated.checkpoint().info["step"] == 4
    assert published(gated) == before
    assert "the learning gate fails" in gated.plan()["export"].reason
    stages = gated.run(export={"despite_gates": True}, force=["train"])
    assert "At step 1: The weights are not moving" in stages.notes
    assert published(gated) != before


@pytest.mark.slow
@pytest.mark.thorough
def test_a_failed_gate_exits_3_and_can_be_overridden(gated, served):
    gated.set(train={"learning_rate": 1e-12})
    gated.run(export={"despite_gates": True})
    shutil.rmtree(gated.root / "out")
    gated.write()
    answer = gated.json("run", "recipe.toml", status=3)
    assert (answer["evaluation"]["verdict"], answer["exports"]) == ("none", {})
    assert gated.json("report", "recipe.toml")["report"] == answer["files"]["report"]
    assert Path(gated.json("run", "recipe.toml", "--export-anyway")["exports"]["kohya"]).exists()


def test_an_inconclusive_run_exports_with_a_warning(gated):
    stages = gated.run(check={"items": 1})
    assert "Warning: No clear gain" in stages.notes
    assert stages.exports


@pytest.mark.slow
@pytest.mark.parametrize(
    ("check", "step", "why"),
    [({"on_no_gain": "stop"}, 4, "no gain"), ({"patience": 2}, 6, "not fallen in 2")],
)
@pytest.mark.thorough
def test_the_check_can_end_a_run(filled, check, step, why):
    filled.set(train={"learning_rate": 1e-30, "steps": 20}, check={"every": 2, **check})
    stages = filled.run("train")
    assert stages.counts("train") == (step, 0)
    assert why in stages.notes
    assert not filled.run("train").having("ran")
    assert filled.run("train", check=dict.fromkeys(check)).counts("train") == (20 - step, step)


@pytest.mark.slow
@pytest.mark.thorough
def test_an_overfitted_run_does_not_recommend_its_last_checkpoint(project):
    subject.write_pictures(project.data)
    project.set(
        buckets={"resolution": 128},
        validation={"share": 0.85, "repeats": 2},
        check={"every": 10, "gate": True},
    )
    project.set(
        method={"kind": "full"},
        train={"steps": 120, "batch_size": 2, "learning_rate": 5e-4, "keep_checkpoints": 2},
    )
    stages = project.run(export={"formats": ["checkpoint"], "despite_gates": True})
    evaluation = stages.outcome.evaluation
    print(evaluation)
    assert "validation loss has turned upward" in stages.notes
    assert evaluation.checkpoint == evaluation.recommended < 96
    assert len(evaluation.scores) == 4  # the base, the milestone, and the last two
    with safe_open(stages.exports["checkpoint"], "pt") as file:
        assert file.metadata()["ss_steps"] == str(evaluation.checkpoint)


@pytest.mark.slow
@pytest.mark.thorough
def test_shuffled_controls_are_told_of_early_and_fail_the_gate(project):
    subject.write_silhouette_pairs(project.data, project.root / "control", 256, shuffled=True)
    project.set(dataset={"control": "control"}, method={"kind": "lllite"}, buckets={"resolution": 128})
    project.set(train={"steps": 100, "batch_size": 4, "learning_rate": 2e-3, "save_every": 100})
    with pytest.raises(GateFailed, match="No control gain"):
        project.run(check={"every": 30, "items": None, "gate": True})
    assert "At step 30: No clear control gain" in "".join(project.outcome.notes)


@pytest.mark.thorough
def test_the_recipe_can_pick_another_checkpoint(gated):
    gated.set(train={"save_every": 1})
    last = gated.run().exports["kohya"]
    before = Path(last).read_bytes()
    assert gated.run(export={"checkpoint": 1}).having("ran") == ["export"]
    assert Path(last).read_bytes() != before
    with pytest.raises(UserError, match="Choose from 1, 2"):
        gated.run(export={"checkpoint": 7})


@pytest.mark.slow
@pytest.mark.thorough
def test_previews_and_tensorboard_leave_training_as_it_is(filled):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    filled.set(train={"steps": 5}, evaluate={"prompts": ["a star"]})
    filled.run("train", store="plain")
    expected = filled.weights()
    stages = filled.run("evaluate", train={"sample_every": 2, "tensorboard": "logs"})
    assert same(expected, filled.weights())
    assert sorted(path.name.split(".")[1] for path in filled.store.glob("runs/*/*.png")) == [
        "step-2",
        "step-4",
    ]
    assert stages.counts("evaluate") == (1, 1)  # a preview adds no checkpoint to choose from
    events = EventAccumulator(str(next((filled.root / "logs").iterdir()))).Reload()
    assert [event.value for event in events.Scalars("loss")] == pytest.approx(filled.metrics())


def test_tensorboard_has_the_step_at_which_a_run_was_stopped(filled):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    filled.set(train={"steps": 4, "tensorboard": "logs"})
    with pytest.raises(Stopped):
        filled.run("train", stop_at=2)
    events = EventAccumulator(str(next((filled.root / "logs").iterdir()))).Reload()
    assert [event.step for event in events.Scalars("loss")] == [1, 2]


@pytest.mark.slow
@pytest.mark.thorough
def test_gates_absolute_and_against_the_promoted_model(filled):
    filled.set(
        export={"formats": ["kohya"]},
        check={"items": 4},
        gates=[{"score": "validation_loss", "max": 0, "against": "promoted"}],
    )
    loss = filled.run().outcome.evaluation.scores["step-2"]["validation_loss"]
    before = published(filled)
    assert not filled.run().having("ran")
    with pytest.raises(GateFailed, match=r"validation_loss changed by \+.* from version 1"):
        filled.run(train={"learning_rate": 0.5})
    with pytest.raises(GateFailed, match="must be at most"):
        filled.run(gates=[{"score": "validation_loss", "max": loss * 0.99}])
    assert published(filled) == before


@pytest.mark.slow
@pytest.mark.thorough
def test_going_back_survives_gc_and_the_next_run(filled):
    filled.set(export={"formats": ["kohya"]})
    filled.run()
    first = published(filled)
    filled.set(seed=1)
    filled.run()
    second = published(filled)
    store = Store(str(filled.store))
    gc.delete(store, gc.garbage(store, keep=1, grace_seconds=0))
    assert filled.json("promote", "recipe.toml", "--back")["current"] == 1
    assert published(filled) == first != second
    assert "was withdrawn" in filled.run()["export"].reason
    assert published(filled) == first
    assert len(filled.json("promote", "recipe.toml", "--to", 2)["versions"]) == 2
    assert published(filled) == second
    assert not filled.run().having("ran")


@pytest.mark.thorough
def test_an_export_tells_its_lineage_and_its_cards_code_runs(filled, monkeypatch):
    filled.own_model("sdxl")
    filled.set(
        method={"kind": "pivotal", "tokens": [{"token": "<a>", "init": "star"}]}, captions={"trigger": "<a>"}
    )
    outcome = filled.run().outcome
    raw = Path(outcome.exports["kohya"]).read_bytes()
    with safe_open(outcome.exports["kohya"], "pt") as file:
        metadata = file.metadata()
    after_header = raw[8 + int.from_bytes(raw[:8], "little") :]
    assert metadata["sshs_model_hash"] == hashlib.sha256(after_header).hexdigest()
    assert json.loads(metadata["ss_tag_frequency"])["dataset 0"]["<a>"] == 4
    card = Path(outcome.files["model card"]).read_text()
    assert "Trigger: `<a>`" in card
    assert all(value in card for value in json.loads(metadata["safelight.lineage"]).values())
    (filled.root / "out/model").symlink_to(filled.root / "model")
    monkeypatch.chdir(filled.root / "out")
    exec("\n".join(line[4:] for line in card.splitlines() if line.startswith("    ")), names := {})
    assert names["pipe"].get_active_adapters()
    assert "<a>" in names["pipe"].tokenizer_2.get_vocab()


MARKUP = "<script>document.title='hacked'</script><img src=x onerror=alert(1)> {{7*7}} [red] =1+1"


@pytest.fixture
def report(project):
    project.add_image("a.png", 0, MARKUP)
    project.add_image("<b>bold.png", 0, MARKUP)
    return Path(project.run("evaluate", evaluate={"prompts": None}).outcome.files["report"])


@pytest.mark.slow
def test_the_report_escapes_users_text(report):
    page = report.read_text()
    assert "<script" not in page
    assert "&lt;script&gt;" in page
    assert "&lt;b&gt;bold.png" in page


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium") and not os.environ.get("CI"), reason="needs Chromium")
def test_the_report_in_a_browser(report):
    from playwright.sync_api import sync_playwright

    errors, requests = [], []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.on("console", lambda message: errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(report.as_uri())
        assert MARKUP in page.inner_text("body")
        assert page.title() == "test: Safelight report"
        widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
        assert widths[2:] == [64, 64, 64]  # a training image, the base model's sample and the tuned one
        assert all(widths[:2])  # the charts
    assert errors == []
    assert [url for url in requests if not url.startswith("data:")] == [report.as_uri()]


@pytest.mark.slow
@pytest.mark.thorough
def test_the_verdict_is_one_everywhere_and_its_command_runs(filled, served):
    filled.write(evaluate={"prompts": ["a star"]}, train={"save_every": 1})
    shown = " ".join(
        filled.cli("run", "recipe.toml", "--set", "train.steps=2", "--set", "seed=1").stdout.split()
    )
    outcome = runs(filled.root / "recipe.toml")[0].result()
    conclusion, page = outcome.evaluation.conclusion, html.unescape(Path(outcome.files["report"]).read_text())
    assert (conclusion.headline, outcome.evaluation.quality) == ("Too early to tell.", "undertrained")
    assert conclusion.command == "safelight run recipe.toml --set seed=1 --set train.steps=300"
    for line in (conclusion.headline, *conclusion.evidence, conclusion.next_step, conclusion.command):
        assert line in shown
        assert line in page
    planned = filled.json("plan", *shlex.split(conclusion.command)[2:])["stages"]
    assert [(s["computed"], s["reused"]) for s in planned if s["name"] == "train"] == [(298, 2)]


@pytest.mark.thorough
def test_a_prompt_score_of_siglip_is_not_compared_with_one_of_clip(filled, scorers, lookers):
    filled.set(evaluate={"prompts": ["a star"], "prompt_model": scorers["prompt_model"]})
    filled.run()
    filled.set(gates=[{"score": "prompt_following", "min": 0, "against": "promoted"}], seed=1)
    (gate,) = filled.run(evaluate={"prompt_model": lookers["curate"]["model"]}).outcome.evaluation.gates
    assert (gate.state, "scored in another way" in gate.message) == ("inconclusive", True)


def test_the_command_to_try_has_a_prompt_of_the_recipe_after_the_export_too(fake, monkeypatch):
    prompts = []
    conclude = gates.conclude
    monkeypatch.setattr(gates, "conclude", lambda *given: prompts.append(given[-1]) or conclude(*given))
    fake.run(evaluate={"prompts": ["a star"]})
    assert prompts == ["a star", "a star"]
