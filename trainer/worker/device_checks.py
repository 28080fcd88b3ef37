"""What can be refused before any weights load, but takes torch to find out."""

from __future__ import annotations

import importlib.util
import math

import torch

from ...configs.errors import UserError
from ...configs.recipe import Recipe
from ...models.files.weights import parameter_count
from ..device import GIB, Runtime
from ..families import family_of
from ..families.base import Family
from ..gpu_checks import gpu_problem
from ..optimizers import STATE_BYTES, optimizer_class
from ..timeline import timed
from ..trackers import check_installed
from ..weights.quantized import BYTES, kernel_fault
from ..weights.reader import ComponentReader, empty_network
from .context import WorkerContext
from .requests import CheckDevice, DescribeDevice, DeviceInfo


def _parameters(family: Family, name: str) -> int:
    component = family.model.components[name]
    if component.files:
        return parameter_count(component)
    return sum(p.numel() for p in empty_network(family.model, name).parameters())


def _weight_bytes(recipe: Recipe, family: Family, runtime: Runtime) -> int:
    """The weights, and for a full fine-tune their gradients, optimizer state and average."""
    count, size = _parameters(family, family.denoiser), runtime.dtype.itemsize
    encoders = [] if recipe.caches_text else family.encoders
    text = sum(_parameters(family, name) for name in encoders)
    if not recipe.method.trains_base:
        return int(count * BYTES.get(recipe.train.quantization or "", size) + text * size)
    trained = count + text * recipe.method.text_encoders
    for_each_trained = 4 + STATE_BYTES[recipe.train.optimizer] + (4 if recipe.method.ema else 0)
    return 4 * (count + text) + trained * for_each_trained


def _refuse_what_cannot_fit(recipe: Recipe, family: Family, runtime: Runtime) -> None:
    """By a low estimate: what it lets through may still run out of memory, but what it refuses would."""
    megapixels = math.prod(recipe.buckets.size) / 1024**2
    needed = _weight_bytes(recipe, family, runtime) + (0.5 + 1.5 * megapixels) * GIB
    if runtime.memory and needed > runtime.memory:
        advice = "Lower buckets.resolution, set a half train.precision, or use a smaller model."
        if recipe.method.trains_base:
            advice = 'Use train.optimizer = "adafactor", no method.ema, or method.kind = "lora".'
        elif recipe.train.quantization != "nf4" and runtime.device.type == "cuda":
            advice = 'Set train.quantize = "nf4", lower buckets.resolution, or use a smaller model.'
        limit = "train.memory_gib allows" if runtime.budget == runtime.memory else "the GPU has"
        raise UserError(
            f"Training this recipe needs about {needed / GIB:.1f} GiB, "
            f"and {limit} {runtime.memory / GIB:.1f} GiB. {advice}"
        )


def _check_single_files(family: Family) -> None:
    """Their configs are borrowed, and the denoiser would not be loaded until the caches are filled."""
    for name, component in family.model.components.items():
        if component.prefix is not None:
            ComponentReader(empty_network(family.model, name), family.model, name)


def _check_other_weights(family: Family) -> None:
    """Whether the training adapter fits the denoiser, and a LoRA of it will fit `model.evaluate_on`."""
    model, name = family.model, family.denoiser
    if model.training_adapter and model.training_adapter.files:
        family.training_adapter(empty_network(model, name))
    if other := model.evaluate_on:
        networks = [empty_network(each, name) for each in (model, other)]
        own, theirs = ({path: p.shape for path, p in network.named_parameters()} for network in networks)
        if other.components[name].prefix is not None:
            ComponentReader(networks[1], other, name)
        if own != theirs:
            raise UserError(
                f"model.evaluate_on: {other.label} has other layers than {model.label}. Remove it."
            )


def _check_training(recipe: Recipe, family: Family, runtime: Runtime) -> None:
    if recipe.train.executor == "graph" and runtime.device.type != "cuda":
        raise UserError('train.executor: "graph" needs a CUDA device. Use "auto".')
    if (kind := recipe.train.quantization) and (fault := kernel_fault(kind, runtime.device, runtime.dtype)):
        raise UserError(
            f"train.{'quantize' if recipe.train.quantize else 'float8'}: {kind} does not work on this "
            f"{runtime.device.type} device ({fault}). Choose another train.quantize, or none."
        )
    gpus = max(1, torch.cuda.device_count())
    if runtime.device.type != "cpu" and recipe.cluster.processes > gpus:
        raise UserError(f"cluster.processes: this machine has only {gpus} GPU{'s' * (gpus > 1)}. Lower it.")
    optimizer_class(recipe.train.optimizer)
    check_installed(recipe)
    if runtime.memory:
        _refuse_what_cannot_fit(recipe, family, runtime)


@timed("checks")
def check_device(context: WorkerContext, request: CheckDevice) -> None:
    """The model's weights may still be on the hub."""
    recipe, model, runtime = context.recipe, context.model, Runtime.of(context.recipe)
    if runtime.device.type == "cpu" and recipe.train.device == "auto":
        slow = "" if model.is_toy else ", where a full-size model takes days"
        if problem := gpu_problem():
            context.alert(f"This runs on the CPU{slow}. {problem}")
        elif slow:
            context.alert(f"torch finds no GPU, so this runs on the CPU{slow}.")
    family = family_of(model, recipe, torch.device("cpu"))
    _check_single_files(family)
    if request.will_train:
        _check_training(recipe, family, runtime)
        _check_other_weights(family)
        if warning := model.distillation_warning:
            context.alert(warning)


def describe_device(context: WorkerContext, request: DescribeDevice) -> DeviceInfo:
    runtime, problem = Runtime.of(context.recipe), gpu_problem()
    name = torch.cuda.get_device_name() if runtime.device.type == "cuda" else runtime.device.type.upper()
    gib, compiles = runtime.memory and runtime.memory / GIB, bool(importlib.util.find_spec("triton"))
    return DeviceInfo(
        name, gib, str(problem) if problem else None, compiles and runtime.device.type == "cuda"
    )
