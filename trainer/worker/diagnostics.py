"""The worker's half of `doctor`: what torch makes of this machine, and a few timed training steps."""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable

import numpy as np
import torch

from ...configs.installing import reinstall_torch
from ...data.sampler import SampleIndex
from ..context import WorkerContext
from ..device import Runtime
from ..encoding.text import PromptEncoder
from ..encoding.vae import Vae
from ..families import family_of
from ..gpu_checks import attention_kernel, cuda_works, free_vram, gpu_problem, local_gpu, nvidia_gpus
from ..loading.cache_check import check_caches
from ..loading.collator import Collator, Sample
from ..loading.step_loader import MicroBatch, StepLoader
from ..protocol.requests import DescribeMachine, MachineInfo, StepTimes, TimeSteps
from ..schedule import Phase
from ..sizing import GIB
from ..step import TrainStep

_TIMED = 3
_ENOUGH_SECONDS = 20  # past this, one timing has to do
_MOST_PASSES = 4  # of a step's; the others are taken to cost as much


def describe_machine(context: None, request: DescribeMachine) -> MachineInfo:
    build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "ROCm" if torch.version.hip else "no CUDA"
    gpus, problem = nvidia_gpus(), gpu_problem()
    device, gpu = "cpu", "none that torch can use; training runs on the CPU"
    attention, fault = {}, problem.part if problem else None
    if cuda_works():
        found, free = torch.cuda.get_device_properties(local_gpu()), free_vram(local_gpu())
        precision = "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"
        others = f"; {count} GPUs in all" if (count := torch.cuda.device_count()) > 1 else ""
        memory = f"{free / GIB:.1f} of {found.total_memory / GIB:.1f} GiB free"
        device, gpu = "cuda", f"{found.name}, {memory}, {precision}{others}"
        plain, masked = (attention_kernel(getattr(torch, precision), masked=m) for m in (False, True))
        attention = {"attention": f"{plain}; with a mask, {masked}"}
        if plain == "math":
            fault = "attention"
            attention[fault] += f". That kernel is many times slower. Try a newer torch: {reinstall_torch()}"
    elif torch.backends.mps.is_available():
        device, gpu = "mps", f"Apple's, with {torch.mps.recommended_max_memory() / GIB:.1f} GiB"
    details = {
        "torch": f"{torch.__version__}, {build}",
        "driver": f"NVIDIA {gpus[0].driver}" if gpus else "none from NVIDIA",
        "gpu": gpu,
        **attention,
        **({problem.part: str(problem)} if problem else {}),
    }
    return MachineInfo(device, details, fault)


def _seconds(work: Callable[[], object]) -> float:
    """The median time of work that waits for its device, after one call to warm it up."""
    times: list[float] = []
    work()
    while len(times) < _TIMED and sum(times) < _ENOUGH_SECONDS:
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def _encoding_seconds(context: WorkerContext, sample: Sample) -> dict[str, float]:
    images, pixels = Vae(context), context.pixels.of(sample.example)
    seconds = {"image": _seconds(functools.partial(images.encode, [pixels]))}
    del images
    texts = PromptEncoder(context)
    text = "" if context.recipe.method.tokens else sample.text  # the frozen encoders lack the new tokens
    return {**seconds, "caption": _seconds(functools.partial(texts.encode, [text]))}


def time_steps(context: WorkerContext, request: TimeSteps) -> StepTimes:
    steps, passes, regularised = request.steps, request.passes, request.regularised
    runtime, dataset = Runtime.of(context.recipe, context.model), context.dataset
    family = family_of(context.model, context.recipe, runtime.device)
    collator = Collator(context, family)
    row = int(np.argmax(dataset.column("width") * dataset.column("height")))
    samples = collator.samples([SampleIndex(row, seed) for seed in range(dataset.column("repeats")[row])])
    seconds = _encoding_seconds(context, samples[0])
    began = time.perf_counter()
    compared = check_caches(context, collator)
    train_step = TrainStep(context, family, runtime)
    train_step.start(None)
    shapes = functools.partial(
        StepLoader(context, collator, runtime, slice(None)).shapes, range(1, len(dataset) + 1)
    )
    train_step.set_phase(
        Phase(0, steps, frozenset(request.param_groups), regularised), shapes, steps * passes
    )
    seconds["setup"] = time.perf_counter() - began
    batch = {name: runtime.pinned(t) for name, t in collator.batch(samples, regularised=regularised).items()}
    micro_batches = [MicroBatch(batch, 1 / (len(samples) * passes), False)] * min(passes, _MOST_PASSES)

    def step() -> None:
        context.end_if_stopped("Stopped.")
        train_step.update(1, micro_batches, 1.0)()
        if runtime.device.type != "cpu":  # the loss is read before the optimizer's step has run
            torch.accelerator.synchronize()

    seconds["step"] = _seconds(step) * passes / len(micro_batches)
    seconds["forward"] = _seconds(functools.partial(train_step.model.measure, batch)) / len(samples)
    geometry = samples[0].example.geometry
    return StepTimes(
        runtime.device.type,
        (len(samples), geometry.width, geometry.height),
        seconds,
        runtime.peak_memory,
        train_step.executor.optimizations,
        list(train_step.executor.checks),
        compared,
    )
