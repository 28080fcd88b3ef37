"""On a card of any size, a run finishes, or is refused before its first step with settings that fit."""

import re
import tomllib

import pytest
from project import merged
from standins import RECIPES

from safelight.configs.errors import SafelightError
from safelight.trainer.executors import graph

_SET_ASIDE = 0.8  # GiB, for the driver
OTHERS = ["flux", "anima", "krea2", "flux3", "qwen-image", "lora", "sd15 with text", "pivotal", "full"]


class Steps:
    count = 0

    def __call__(self, event):
        if (event.kind, event.stage) == ("progress", "train"):
            self.count = max(self.count, event.done)


def outcome(project, plug_in, mebibytes, **changes):
    """The ways that a finished run has trained in, or the message that it was refused with."""
    plug_in(gib=_SET_ASIDE + mebibytes / 1024)
    steps, project.number = Steps(), getattr(project, "number", 0) + 1
    own = {"store": f"store{project.number}", "export": {"to": f"out{project.number}"}}
    try:
        return project.run(listener=steps, **merged(changes, own))["train"].details["ways"]
    except SafelightError as error:
        assert not steps.count, f"with {mebibytes} MiB it died after step {steps.count}: {error}"
        return str(error)


def advised(message):
    found = re.search(r"It fits with (.*)\. Set that", message)
    return found and tomllib.loads(found[1].replace(" and ", "\n"))


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.parametrize(
    ("recipe", "executor"),
    [
        *((name, "auto") for name in ("z-image", *OTHERS)),
        *((name, "graph") for name in ("z-image", "flux", "lora")),
    ],
)
def test_no_run_dies_for_lack_of_memory_after_its_first_step(project, plug_in, monkeypatch, recipe, executor):
    monkeypatch.setattr(graph, "GRAPH_BYTES", 10**4)  # in proportion to a miniature
    # It leaves 1.2 GiB free, and so asks for a negative size on a card as small as these.
    monkeypatch.setattr("transformers.modeling_utils.caching_allocator_warmup", lambda *_: None)
    project.add_image("square.png", 0, "a star", (128, 128))
    project.add_image("wide.png", 1, "red " * 80, (160, 96))
    project.set(**RECIPES[recipe], captions={"trigger": "<a>"}, buckets={"resolution": 128})
    project.set(train={"device": "cuda", "steps": 3, "sample_every": 2, "executor": executor})
    project.set(evaluate={"prompts": ["a star"], "steps": 1})
    # Bisected, since a run that only just starts is the one most likely to die.
    low, high, finished, refusals = 2.0, 64.0, {}, {}
    while high > 1.06 * low:
        middle = (low * high) ** 0.5
        if isinstance(found := outcome(project, plug_in, middle), str):
            low, refusals[middle] = middle, found
        else:
            high, finished[middle] = middle, found
    assert finished
    assert advised(refusals[low])
    for mebibytes, message in refusals.items():
        if changes := advised(message):
            assert isinstance(outcome(project, plug_in, mebibytes, **changes), list), (mebibytes, message)
        else:
            assert "does not fit at half the resolution either" in message


@pytest.mark.slow
@pytest.mark.thorough
def test_samples_that_are_too_large_are_refused_before_the_first_step(filled, plug_in):
    filled.set(model={"source": "miniature:flux"}, train={"device": "cuda"})
    message = outcome(filled, plug_in, 40, evaluate={"prompts": [{"prompt": "a star", "size": [1024, 1024]}]})
    assert "It fits with no size in evaluate.prompts. Set that" in message
