"""What stands in for a GPU where there is none, and the recipes that every quicker path is tried on."""

import torch
from replay import ReplayRecorder

from safelight.trainer import learner

TOKENS = [{"token": "<a>", "init": "star", "vectors": 2}]
RECIPES = {
    "lora": {"method": {"conv": True, "rank": 4, "alpha": 2}},
    "some layers": {"method": {"targets": ["to_q", "attn2.to_v", "to_out.0"]}},
    "sd15 with text": {"model": {"source": "miniature:sd15"}, "method": {"text_encoders": True}},
    "pivotal": {
        "method": {
            "kind": "pivotal",
            "tokens": TOKENS,
            "text_encoders": True,
            "vector_shuffle": True,
            "continue_embeddings": True,
        }
    },
    "textual inversion": {"method": {"kind": "textual_inversion", "tokens": TOKENS}},
    "full": {"method": {"kind": "full"}},
    "lllite": {"method": {"kind": "lllite"}},
    "flux": {"model": {"source": "miniature:flux"}},
    "flux in float8": {"model": {"source": "miniature:flux"}, "train": {"float8": True}},
}


def vary(project, recipe):
    """Two buckets, a short batch and a long caption."""
    project.add_image("wide.png", 9, "red " * 80, (120, 40))
    project.set(captions={"trigger": "<a>"}, train={"steps": 4, "batch_size": 3})
    project.set(**RECIPES[recipe])
    if recipe == "lllite":
        project.add_controls()
    return project


class Rerun:
    """Like a graph, it sees nothing but the buffers that it was captured over."""

    def warm_up(self, work):
        return work()

    def capture(self, work):
        return work


def record_with(monkeypatch, recorder=ReplayRecorder):
    monkeypatch.setattr(
        learner, "_recorder", lambda train, _: None if train.executor == "eager" else recorder
    )


def out_of_memory():
    return torch.OutOfMemoryError("CUDA out of memory")
