"""The choice of checkpoint and its verdict, from scores that are made up to show each rule."""

import numpy as np
import pytest

from safelight.tasks.evaluation.choice import Evidence, Remedy
from safelight.tasks.evaluation.colors import color_features
from safelight.tasks.evaluation.suspects import worst_fits

PHOTOS = {"count": 20, "subject_similarity": 0.8, "copying": 0.86}


def evidence(
    loss=(1, 0.97, 0.96, 0.95, 0.94), images=PHOTOS, held_out=False, wrong=None, every=100, **scores
):
    """Each argument has the base model's value, then those of steps 100 to 400."""
    rng, labels = np.random.default_rng(0), ["base", *(f"step-{step * every}" for step in range(1, 5))]

    if "subject_similarity" in scores:
        scores.setdefault("copying", [0.5] * 5)

    def noisy(value, spread=0.005):
        return (value + spread * rng.standard_normal(8)).tolist()

    losses = {label: {"loss": noisy(value)} for label, value in zip(labels, loss, strict=True)}
    for label, value in zip(labels, wrong or (), strict=False):
        losses[label] |= {"right": noisy(1), "wrong": noisy(value)}
    found = {
        label: {name: dict(enumerate(noisy(values[index], 0.002))) for name, values in scores.items()}
        for index, label in enumerate(labels)
    }
    return Evidence({"losses": losses, "scores": found, "training images": images}, held_out)


def qualities(found):
    return [found.quality(step).name for step in (100, 200, 300, 400)]


def test_the_earliest_on_a_plateau_is_taken():
    found = evidence(subject_similarity=[0.3, 0.45, 0.7, 0.705, 0.7])
    assert found.best()[0] == 200
    assert "not clearly worse than step 300" in found.best()[1]
    assert qualities(found) == ["undertrained", "good", "good", "good"]


@pytest.mark.parametrize(
    ("scores", "told"),
    [
        ({"prompt_following": [0.3, 0.3, 0.3, 0.25, 0.2]}, "no longer follow their prompts"),
        ({"copying": [0.4, 0.6, 0.8, 0.96, 0.98]}, "copy a training image"),
        ({"copying": [0.4] * 5, "diversity": [0.4, 0.3, 0.25, 0.03, 0.02]}, "the same at every seed"),
    ],
)
def test_likeness_does_not_make_up_for_overtraining(scores, told):
    found = evidence(subject_similarity=[0.3, 0.5, 0.68, 0.74, 0.8], **scores)
    assert (found.best()[0], found.quality(200).name, found.quality(400).name) == (200, "good", "overtrained")
    assert told in found.quality(400).reasons[0]
    assert found.quality(400).remedy is Remedy.BEST


def test_a_checkpoint_is_burnt_by_its_loss_or_by_its_samples():
    found = evidence(loss=[1, 0.97, 0.96, 0.97, 9], subject_similarity=[0.3, 0.7, 0.7, 0.1, 0.9])
    assert (found.best()[0], qualities(found)) == (100, ["good", "good", "burnt", "burnt"])
    assert "learning rate is too high" in found.quality(100).reasons[-1]
    assert found.quality(400).remedy is Remedy.BEST


@pytest.mark.parametrize("likeness", [[0.3, 0.3, 0.31, 0.32, 0.32], [0.3, 0.32, 0.35, 0.4, 0.52]])
def test_a_run_that_has_hardly_begun_or_is_still_rising_is_undertrained(likeness):
    found = evidence(subject_similarity=likeness)
    assert set(qualities(found)) == {"undertrained"}
    assert found.quality(400).remedy is Remedy.LONGER


def test_what_stands_in_for_likeness_is_named():
    likeness = {"subject_similarity": [0.3, 0.7, 0.5, 0.5, 0.5]}
    unalike = evidence([1, 0.9, 0.8, 0.9, 0.95], PHOTOS | {"subject_similarity": 0.1}, True, **likeness)
    assert (unalike.best()[0], unalike.quality(400).name) == (200, "overtrained")
    assert "no one subject" in unalike.best()[1]
    controlled = evidence(wrong=[1, 1.1, 1.2, 1.5, 1.3], **likeness)
    assert controlled.best()[0] == 300
    assert "control gain" in controlled.best()[1]
    assert evidence([1, 0.9, 0.8, 0.8, 5]).best() == (300, evidence().best()[1])
    by_colours = evidence(images={"count": 20}, color_similarity=[0.7, 0.8, 0.9, 0.98, 0.9]).best()
    assert by_colours[0] == 300
    assert "in their colours" in by_colours[1]


def test_colours_are_compared_wherever_they_lie():
    red, blue = (np.full((64, 64, 3), colour, np.uint8) for colour in ((255, 0, 0), (0, 0, 255)))
    left, right = np.hstack([red, blue]), np.hstack([blue, red])
    products = [color_features(left) @ color_features(other) for other in (right, red)]
    assert products == pytest.approx([1, 0.5**0.5])


def test_a_suspect_is_harmed_by_its_caption_and_stands_out():
    rng, errors = np.random.default_rng(0), np.full(40, 0.01)
    helped = np.concatenate([[0.3, 0.9, -0.02], -0.4 + 0.05 * rng.standard_normal(37)])
    assert worst_fits(helped, errors) == [1, 0]
    assert not worst_fits(np.linspace(-0.1, 0.1, 40), errors)  # captions that the model cannot read


def test_a_run_that_burnt_before_it_got_far_is_not_good():
    assert qualities(evidence(subject_similarity=[0.3, 0.5, 0.5, 0.5, 0.5]))[0] == "good"
    assert (
        qualities(evidence([1, 0.9, 0.9, 5, 9], subject_similarity=[0.3, 0.5, 0.5, 0, 0]))[0]
        == "undertrained"
    )


def test_a_short_run_is_too_early_to_tell_unless_it_is_burnt_or_has_come_far():
    assert evidence(every=1).quality(4)[::2] == ("undertrained", Remedy.WAIT)
    assert evidence(every=10, subject_similarity=[0.3, 0.4, 0.5, 0.5, 0.5]).quality(20).remedy is Remedy.WAIT
    assert evidence(every=10, subject_similarity=[0.3, 0.5, 0.7, 0.7, 0.7]).quality(20).name == "good"
    assert evidence([1, 2, 3, 5, 9], every=1).quality(1)[::2] == ("burnt", Remedy.LOWER_RATE)


def test_more_steps_are_never_advised_for_an_early_checkpoint():
    rng, early = np.random.default_rng(0), 0
    for _ in range(200):
        likeness, loss = (
            start + np.cumsum([0, *rng.normal(drift, 0.05, 4)]) for start, drift in ((0.3, 0.03), (1, -0.03))
        )
        found = evidence(loss, held_out=rng.random() < 0.5, subject_similarity=likeness)
        step, _ = found.best()
        early += step < 400
        assert step == 400 or found.quality(step).remedy not in (Remedy.LONGER, Remedy.BEST)
    assert early > 50
    plateau = evidence(subject_similarity=[0.3, 0.35, 0.35, 0.35, 0.35])
    assert "Up to step 400 it got no better" in plateau.quality(plateau.best()[0]).reasons[-1]
