"""The worker's half of `doctor`: what torch makes of this machine, and a few timed training steps."""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ..data.order import Visit
from .batches import Loader, View
from .cache_check import check_caches
from .devices import cuda_works, gpu_problem, local_gpu, nvidia_gpus
from .encoders import ImageCoder, TextCoder
from .families import family_of
from .job import Workspace
from .learner import Learner
from .runtime import GIB, Runtime, free_memory
from .syllabus import Lesson, Syllabus
from .timeline import Phase

_TIMED = 3
_ENOUGH_SECONDS = 20  # past this, one timing has to do
_MOST_PASSES = 4  # of a step's; the others are taken to cost as much


def describe_machine(workspace: Workspace) -> dict[str, Any]:
    """`torch`, `driver` and `gpu` each get a sentence; `fault` names the one that says what to fix."""
    build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "ROCm" if torch.version.hip else "no CUDA"
    gpus, problem = nvidia_gpus(), gpu_problem()
    device, gpu = "cpu", "none that torch can use; training runs on the CPU"
    if cuda_works():
        found, free = torch.cuda.get_device_properties(local_gpu()), torch.cuda.mem_get_info(local_gpu())[0]
        precision = "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"
        others = f"; {count} GPUs in all" if (count := torch.cuda.device_count()) > 1 else ""
        memory = f"{free / GIB:.1f} of {found.total_memory / GIB:.1f} GiB free"
        device, gpu = "cuda", f"{found.name}, {memory}, {precision}{others}"
    elif torch.backends.mps.is_available():
        device, gpu = "mps", f"Apple's, with {torch.mps.recommended_max_memory() / GIB:.1f} GiB"
    details = {
        "torch": f"{torch.__version__}, {build}",
        "driver": f"NVIDIA {gpus[0].driver}" if gpus else "none from NVIDIA",
        "gpu": gpu,
        **({problem.part: str(problem)} if problem else {}),
    }
    return {"device": device, "details": details, "fault": problem and problem.part}


def _seconds(work: Callable[[], object]) -> float:
    """The median time of work that waits for its device, after one call to warm it up."""
    times: list[float] = []
    work()
    while len(times) < _TIMED and sum(times) < _ENOUGH_SECONDS:
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def _encoding_seconds(workspace: Workspace, view: View) -> dict[str, float]:
    images, pixels = ImageCoder(workspace), workspace.pixels.of(view.example)
    seconds = {"image": _seconds(functools.partial(images.encode, [pixels]))}
    del images
    texts = TextCoder(workspace)
    return {**seconds, "caption": _seconds(functools.partial(texts.encode, [view.text]))}


def time_steps(
    workspace: Workspace, roles: list[str], regularised: bool, steps: int, passes: int
) -> dict[str, Any]:
    """Set up as a phase of `steps` updates of `passes` batches would, and time the largest bucket."""
    runtime, corpus = Runtime.of(workspace.recipe), workspace.corpus
    family = family_of(workspace.model, workspace.recipe, runtime.device)
    loader = Loader(workspace, family)
    row = int(np.argmax(corpus.column("width") * corpus.column("height")))
    views = loader.views([Visit(row, seed) for seed in range(corpus.column("repeats")[row])])
    seconds = _encoding_seconds(workspace, views[0])
    free_memory()
    began = time.perf_counter()
    compared = check_caches(workspace, loader)
    learner = Learner(workspace, family, runtime)
    learner.start(None)
    shapes = functools.partial(
        Syllabus(workspace, loader, runtime, slice(None)).shapes, range(1, len(corpus) + 1)
    )
    learner.enter(Phase(0, steps, frozenset(roles), regularised), shapes, steps * passes)
    seconds["setup"] = time.perf_counter() - began
    batch = {name: runtime.pinned(t) for name, t in loader.batch(views, regularised=regularised).items()}
    lessons = [Lesson(batch, 1 / (len(views) * passes), False)] * min(passes, _MOST_PASSES)

    def step() -> None:
        workspace.end_if_stopped("Stopped.")
        learner.update(1, lessons, 1.0)()
        if runtime.device.type != "cpu":  # the loss is read before the optimizer's step has run
            torch.accelerator.synchronize()

    seconds["step"] = _seconds(step) * passes / len(lessons)
    seconds["forward"] = _seconds(functools.partial(learner.measure, batch)) / len(views)
    geometry = views[0].example.geometry
    return {
        "device": runtime.device.type,
        "batch": [len(views), geometry.width, geometry.height],
        "seconds": seconds,
        "peak_memory": runtime.peak_memory,
        "ways": learner.executor.ways,
        "checks": learner.executor.checks,
        "compared": compared,
    }
