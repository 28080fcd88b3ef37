"""Holding the class to the base model's predictions."""

import pytest
import standins
from project import same

from safelight.data.captions import without_trigger


@pytest.mark.parametrize(
    ("caption", "expected"),
    [
        ("a SKS dog, asks", "a dog, asks"),
        ("sks, on a beach", "dog, on a beach"),
        ("", "dog"),
        ("sks dogs", "dog dogs"),
    ],
)
def test_the_class_takes_the_triggers_place(caption, expected):
    assert without_trigger(caption, "sks", "dog") == expected


@pytest.mark.slow
@pytest.mark.parametrize("method", [{}, {"text_encoders": True}], ids=str)
@pytest.mark.thorough
def test_its_loss_is_the_distance_from_the_base_model_and_pulls_back(filled, method):
    filled.set(model={"source": "miniature:sd15"}, method=method, captions={"trigger": "sks"})
    filled.set(train={"steps": 6, "learning_rate": 3e-3})
    drifts = []
    for weight in (1e-9, 1000):
        filled.run("train", output_preservation={"class_word": "star", "weight": weight})
        first, *_, last = filled.metrics("class_loss")
        assert first < 1e-10 < last
        drifts.append(last)
    assert drifts[1] < drifts[0] / 2


@pytest.mark.slow
def test_a_replayed_graph_gets_each_steps_own_target(filled, monkeypatch):
    filled.set(model={"source": "miniature:flux"}, captions={"trigger": "sks"}, train={"steps": 3})
    filled.set(output_preservation={"class_word": "star"})
    filled.run("train", store="plain")
    expected = filled.weights()
    standins.record_with(monkeypatch)
    assert "CUDA graphs" in filled.run("train")["train"].details["ways"]
    assert same(expected, filled.weights())
