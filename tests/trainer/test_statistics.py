"""The rules that turn losses into verdicts, on made-up losses of every scale."""

import numpy as np
import pytest

from safelight.trainer.validation.statistics import Difference, recommended, verdict


def losses(rng, count, change, spread):
    base = rng.uniform(0.02, 0.3, count)
    return {"loss": base.tolist()}, {"loss": (base * np.exp(rng.normal(change, spread, count))).tolist()}


def test_a_difference_by_hand():
    difference = Difference.of([1, 2, 3, 6])
    assert (difference.mean, difference.error) == pytest.approx((3, (14 / 3) ** 0.5 / 2))
    assert difference.margin == pytest.approx(4.5407 * difference.error, rel=1e-5)
    assert Difference.of([1]).low == -np.inf


@pytest.mark.parametrize("scale", [0.3, 1e-2, 1e-4])
def test_verdicts_do_not_depend_on_how_far_a_model_moves_the_loss(scale):
    rng = np.random.default_rng(0)
    for change, state in ((-scale, "learned"), (scale, "none")):
        assert verdict(*losses(rng, 16, change, scale / 2), 1000, False).state == state
    unclear = [verdict(*losses(rng, 16, 0, scale), 1000, False).state for _ in range(200)]
    assert unclear.count("inconclusive") > 190


@pytest.mark.parametrize("scale", [0.3, 1e-3])
def test_control_gain_is_judged_by_how_often_the_right_control_wins(scale):
    rng = np.random.default_rng(0)

    def state(effect, steps=400):
        base, tuned = losses(rng, 48, -0.1, 0.01)
        right, wrong = losses(rng, 48, effect * scale, scale)
        return verdict(base, {**tuned, "right": right["loss"], "wrong": wrong["loss"]}, steps, False).state

    assert [state(0) for _ in range(1000)].count("none") >= 990  # the rule's own 99%
    assert {state(1.5) for _ in range(50)} == {"learned"}
    assert "none" not in {state(0, steps=20) for _ in range(50)}


def test_a_run_that_changes_nothing_fails_however_short():
    assert verdict({"loss": [0.1]}, {"loss": [0.1]}, 1, False).state == "none"


def test_the_recommendation():
    curve = [[0.5, 0.6, 0.7], [0.30, 0.40, 0.50], [0.31, 0.39, 0.501], [0.4, 0.5, 0.6]]
    assert recommended(curve, held_out=True)[0] == 2
    assert recommended(curve, held_out=False)[0] == 3
