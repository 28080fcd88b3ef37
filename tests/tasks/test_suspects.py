"""Images that do not fit their captions."""

import random
from pathlib import Path

import pytest

from safelight.demo import subject
from safelight.trainer.model import TunedModel


@pytest.fixture
def rows(monkeypatch):
    """How many each measured batch has."""
    sizes, measure = [], TunedModel.measure
    monkeypatch.setattr(
        TunedModel, "measure", lambda self, b: sizes.append(len(b["latents"])) or measure(self, b)
    )
    return sizes


@pytest.mark.slow
@pytest.mark.thorough
def test_captions_that_help_are_not_measured_again(project, rows):
    subject.write_miscaptioned(project.data, random.Random(0), [])
    project.set(buckets={"resolution": 128}, train={"steps": 1}, evaluate={"adaptive": True})
    project.run("train")
    rows.clear()
    assert project.run("evaluate").outcome.evaluation.suspects == []
    assert 40 * 8 <= sum(rows) < 40 * 8 + 7 * 16  # the budget has room for the seven worst


@pytest.mark.slow
@pytest.mark.thorough
def test_wrong_captions_are_found_within_the_budget_and_shown_under_todays_names(project, rows):
    wrong = subject.write_miscaptioned(project.data, random.Random(0), ["color", "background"])
    project.set(buckets={"resolution": 128}, train={"steps": 1})
    project.run("train")
    rows.clear()
    suspects = project.run("evaluate").outcome.evaluation.suspects
    assert set(wrong) <= {suspect.path for suspect in suspects}
    assert len(suspects) <= 6
    assert suspects == sorted(suspects, key=lambda suspect: -suspect.excess)
    assert sum(rows) <= 0.15 * 3 * 1000
    for suffix in (".png", ".txt"):
        (project.data / suspects[0].path).with_suffix(suffix).rename(project.data / f"<i>{suffix}")
    stages = project.run("evaluate")
    assert (stages["evaluate"].state, stages.outcome.evaluation.suspects[0].path) == ("cached", "<i>.png")
    page = Path(stages.outcome.files["report"]).read_text("utf-8")
    assert page.count("<figure><img") == len(suspects)
    assert "&lt;i&gt;.png" in page
    assert "training_image_loss" in page
    assert "validation_loss" not in page
