"""What stands in for a GPU where there is none, and the recipes that every quicker path is tried on."""

import torch
from project import InProcess
from replay import ReplayCapturer

from safelight.trainer import step
from safelight.trainer.executors import graph
from safelight.trainer.loading import step_loader
from safelight.trainer.protocol.messages import UsingGraphs
from safelight.trainer.protocol.requests import TrainRequest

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
    "lokr": {"model": {"source": "miniature:sd15"}, "method": {"kind": "lokr"}},
    "full": {"method": {"kind": "full"}},
    "lllite": {"method": {"kind": "lllite"}},
    "flux": {"model": {"source": "miniature:flux"}},
    "anima": {"model": {"source": "miniature:anima"}},
    "krea2": {"model": {"source": "miniature:krea2"}},
    "z-image": {"model": {"source": "miniature:z-image"}},
    "flux3": {"model": {"source": "miniature:flux3"}},
    "qwen-image": {"model": {"source": "miniature:qwen-image"}},
    "flux3 editing": {"model": {"source": "miniature:flux3"}, "train": {"quantize": "nf4"}},
    "qwen-image editing": {"model": {"source": "miniature:qwen-image"}, "train": {"quantize": "int8"}},
    "flux in float8": {"model": {"source": "miniature:flux"}, "train": {"float8": True}},
    "krea2 in int8": {"model": {"source": "miniature:krea2"}, "train": {"quantize": "int8"}},
    "flux in nf4": {"model": {"source": "miniature:flux"}, "train": {"quantize": "nf4"}},
}


def vary(project, recipe):
    """Two buckets, a short batch and a long caption."""
    project.add_image("wide.png", 9, "red " * 80, (120, 40))
    project.set(captions={"trigger": "<a>"}, train={"steps": 4, "batch_size": 3})
    project.set(**RECIPES[recipe])
    if recipe == "lllite":
        project.add_controls()
    if recipe.endswith("editing"):
        project.add_references()
    return project


def with_history(project, recipe, monkeypatch):
    """Two cycles of accumulated steps, with shapes that the search at a phase's start does not reach."""
    monkeypatch.setattr(step_loader, "_STEPS_SEARCHED_FOR_SHAPES", 0)
    vary(project, recipe).set(train={"steps": 2, "cycles": 2, "accumulation": 2, "compile": False})
    if project.settings.get("method", {}).get("text_encoders"):
        project.set(train={"train_text_encoder_cycles": 1})
    return project


def counting(events):
    """A recorder that lists its captures and replays."""

    class Counting(ReplayCapturer):
        def capture(self, work):
            events.append("capture")
            replay = super().capture(work)
            return lambda: (events.append("replay"), replay())

    return Counting


def record_with(monkeypatch, capturer=ReplayCapturer):
    """Graphs on the CPU, as with `executor = "graph"`."""
    options = step.Options
    monkeypatch.setattr(step, "Options", lambda **given: options(**given | {"always_capture": True}))
    monkeypatch.setattr(
        graph, "capturer_for", lambda train, _: None if train.executor == "eager" else capturer
    )


def fail_unless_eager(monkeypatch, failure):
    """Training raises `failure(job)` once it has used graphs. Returns the list of each attempt's executor."""
    call, executors = InProcess.call, []

    def failing(self, request, job, listener):
        if isinstance(request, TrainRequest):
            executors.append(job.recipe.train.executor)
            if job.recipe.train.executor != "eager":
                listener(UsingGraphs())
                raise failure(job)
        return call(self, request, job, listener)

    monkeypatch.setattr(InProcess, "call", failing)
    return executors


def out_of_memory():
    return torch.OutOfMemoryError("CUDA out of memory")
