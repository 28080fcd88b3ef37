"""`evaluate.adaptive`: which checkpoints get which prompts."""

import json
from pathlib import Path

import numpy as np
import pytest

from safelight.cli.output.summary import show_outcome
from safelight.store.sample_files import samples_folder
from safelight.tasks.evaluation import scores

PROMPTS = ["a", "b", "c", "d"]


@pytest.fixture
def judged(fake, monkeypatch):
    """Runs five checkpoints. By step, each is as like the training images as is given for each prompt."""
    fake.set(
        train={"steps": 5, "save_every": 1},
        evaluate={"prompts": PROMPTS, "class_prompt": "e", "seeds": [0, 1], "adaptive": True},
        export={"checkpoint": "best"},
    )
    monkeypatch.setattr("fake_worker._loss", lambda weights: 1.0)

    def run(likeness, **changes):
        def color_scores(self):
            def of(label, sample):
                step = 0 if label == "base" else int(label[5:])
                return np.broadcast_to([0.1, *likeness][step], 4)[PROMPTS.index(sample.prompt)].item()

            return {
                label: {
                    "color_similarity": {scores._id(s): of(label, s) for s in self._subject_samples(label)}
                }
                for label in self._set.manifests
            }

        monkeypatch.setattr(scores.Scoring, "color_scores", color_scores)
        stages = fake.run(**changes)
        return stages, stages.outcome.evaluation

    return run


def test_each_prompt_goes_to_the_better_half_and_the_best_gets_all(judged, fake, capsys):
    stages, evaluation = judged([0.3, 0.6, 0.9, 0.7, 0.2])
    assert (evaluation.checkpoint, list(evaluation.samples.values())) == (3, [10, 2, 4, 10, 6, 2])
    assert stages.counts("evaluate") == (34, 0)
    assert len(list((fake.store / samples_folder("test")).glob("*.png"))) == 34
    gallery = json.loads(fake.last.store.read(fake.last.result("evaluate"), "gallery.json"))
    assert [len(row["thumbnails"]["step-2"]) for row in gallery] == [2, 2, 0, 0, 0]
    assert "<th>samples" in Path(stages.outcome.files["report"]).read_text("utf-8")
    show_outcome(stages.outcome)
    assert "samples\n" in capsys.readouterr().out
    assert not fake.run().having("ran")


def test_a_checkpoint_that_leads_on_the_first_prompt_alone_is_not_chosen(judged):
    assert judged([0.3, 0.4, [0.95, 0.2, 0.2, 0.2], 0.8, 0.6])[1].checkpoint == 4


def test_an_earlier_one_that_looks_as_good_has_to_show_it_on_every_prompt(judged):
    evaluation = judged([[0.799, 0.2, 0.2, 0.2], 0.799, 0.8, 0.8, 0.8])[1]
    assert (evaluation.checkpoint, evaluation.samples["step-1"], evaluation.samples["step-2"]) == (2, 4, 10)


def test_a_checkpoint_that_is_asked_for_gets_its_missing_samples(judged):
    judged(likeness := [0.3, 0.6, 0.9, 0.7, 0.2])
    stages, evaluation = judged(likeness, export={"checkpoint": 5})
    assert (stages["train"].state, stages.counts("evaluate")) == ("cached", (26, 34))
    assert evaluation.samples["step-5"] == 10
