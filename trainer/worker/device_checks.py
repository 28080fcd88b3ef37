"""What can be refused before any weights load, but takes torch to find out."""

from __future__ import annotations

import torch

from ...configs.errors import UserError, counted, some
from ...configs.recipe import Recipe
from ...models.files.weights import on_this_machine, parameter_count
from ..context import WorkerContext
from ..device import Runtime
from ..encoding.tagging import import_timm
from ..families import family_of
from ..families.base import Family
from ..fitting import fitting_advice
from ..gpu_checks import gpu_problem
from ..methods.lokr import LoKr
from ..methods.lora import Lora
from ..optimizers import optimizer_class
from ..protocol.requests import CheckDevice, DescribeDevice, DeviceInfo
from ..sizing import GIB, least_activation_bytes, saved_bytes, sharding_advice, state_bytes
from ..timeline import timed
from ..trackers import check_installed
from ..weights.quantized import kernel_fault
from ..weights.reader import ComponentReader, empty_network


def _parameters(family: Family, name: str) -> int:
    component = family.model.components[name]
    if component.files:
        return parameter_count(component)
    return sum(p.numel() for p in empty_network(family.model, name).parameters())


def _text_encoder_bytes(recipe: Recipe, family: Family, runtime: Runtime) -> int:
    """Of those that training keeps loaded, and for a full fine-tune their gradients and state."""
    count = 0 if recipe.caches_text else sum(_parameters(family, name) for name in family.encoders)
    if not recipe.method.trains_base:
        return count * runtime.dtype.itemsize
    return count * (4 + saved_bytes(recipe) if recipe.method.text_encoders else 4)


def _refuse_what_cannot_fit(
    context: WorkerContext, request: CheckDevice, family: Family, runtime: Runtime
) -> None:
    """By a low estimate: what it lets through may still run out of memory, but what it refuses would."""
    recipe, model = context.recipe, context.model
    whole = _parameters(family, family.denoiser) * runtime.dtype.itemsize
    if recipe.cluster.is_sharded and runtime.memory and whole > runtime.memory:
        raise UserError(
            f"Evaluation and export load the whole denoiser on one GPU, which takes {whole / GIB:.1f} GiB, "
            f"and there are {runtime.memory / GIB:.1f}. Use larger GPUs, or a smaller model."
        )
    needed = state_bytes(recipe, model, runtime.dtype.itemsize, with_adapter=False)
    needed += _text_encoder_bytes(recipe, family, runtime) + least_activation_bytes(recipe)
    if runtime.memory and needed > runtime.memory:
        limit = "train.memory_gib allows" if runtime.budget == runtime.memory else "the GPU has"
        advice = [] if recipe.cluster.is_sharded else [fitting_advice(context, request)]
        if recipe.cluster.is_sharded or (recipe.method.trains_base and not recipe.method.text_encoders):
            advice.append(sharding_advice(recipe, model, runtime.memory))
        raise UserError(
            f"Training this recipe needs about {needed / GIB:.1f} GiB, "
            f"and {limit} {runtime.memory / GIB:.1f} GiB. {' '.join(advice)}"
        )


def _check_files(context: WorkerContext, family: Family) -> None:
    """A config may not fit its weights, and the denoiser would not be loaded until the caches are filled."""
    for name, component in family.model.components.items():
        if not component.files:
            continue
        if spare := ComponentReader(empty_network(family.model, name), family.model, name).spare:
            context.note(f"{component.files[0]} also has {some(spare, 3)}, which the model does not use.")


def _check_starting_lora(context: WorkerContext, family: Family, location: str) -> None:
    names = [family.denoiser, *(family.encoders if family.recipe.method.text_encoders else [])]
    kind = LoKr if family.recipe.method.kind == "lokr" else Lora
    lora = kind(family, {name: empty_network(family.model, name) for name in names})
    if frozen := lora.load_file(on_this_machine(location, "method.init")):
        context.alert(
            f"method.init: {location} also changes {some(frozen, 2)}. {family.spec.title}'s llm_adapter "
            "stays frozen here, so training starts without those layers, and the export lacks them."
        )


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


def _check_training(recipe: Recipe, runtime: Runtime) -> None:
    if recipe.train.executor == "graph" and runtime.device.type != "cuda":
        raise UserError('train.executor: "graph" needs a CUDA device. Use "auto".')
    if (kind := recipe.train.quantization) and (fault := kernel_fault(kind, runtime.device, runtime.dtype)):
        raise UserError(
            f"train.{'quantize' if recipe.train.quantize else 'float8'}: {kind} does not work on this "
            f"{runtime.device.type} device ({fault}). Choose another train.quantize, or none."
        )
    gpus, cluster = max(1, torch.cuda.device_count()), recipe.cluster
    here = cluster.size if cluster.launcher == "ray" else cluster.processes
    is_elsewhere = cluster.launcher == "ray" and cluster.ray_address
    if runtime.device.type != "cpu" and here > gpus and not is_elsewhere:
        raise UserError(f"cluster.processes: this machine has only {counted(gpus, 'GPU')}. Lower it.")
    optimizer_class(recipe.train.optimizer)
    check_installed(recipe)


@timed("checks")
def check_device(context: WorkerContext, request: CheckDevice) -> None:
    """The model's weights may still be on the hub."""
    recipe, model, runtime = context.recipe, context.model, Runtime.of(context.recipe, context.model)
    if runtime.device.type == "cpu" and recipe.train.device == "auto":
        slow = "" if model.is_toy else ", where a full-size model takes days"
        if problem := gpu_problem():
            context.alert(f"This runs on the CPU{slow}. {problem}")
        elif slow:
            context.alert(f"torch finds no GPU, so this runs on the CPU{slow}.")
    family = family_of(model, recipe, torch.device("cpu"))
    _check_files(context, family)
    if recipe.autocaption and recipe.autocaption.tagger:
        import_timm()
    if request.will_train:
        _check_training(recipe, runtime)
        if runtime.memory:
            _refuse_what_cannot_fit(context, request, family, runtime)
        _check_other_weights(family)
        if recipe.method.init:
            _check_starting_lora(context, family, recipe.method.init)
        if doubt := model.distillation_doubt:
            context.note(doubt)
        if warning := model.distillation_warning:
            context.alert(warning)


def _has_bfloat16(device: torch.device) -> bool:
    if device.type == "mps":
        return torch.backends.mps.is_macos_or_newer(14, 0)
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def describe_device(context: WorkerContext, request: DescribeDevice) -> DeviceInfo:
    runtime, problem = Runtime.of(context.recipe, context.model), gpu_problem()
    device, has_bfloat16 = runtime.device, _has_bfloat16(runtime.device)
    dtype, kinds = (
        torch.bfloat16 if has_bfloat16 else runtime.dtype,
        ("float8", "nf4") if runtime.memory else (),
    )
    return DeviceInfo(
        name=torch.cuda.get_device_name() if device.type == "cuda" else device.type.upper(),
        gib=runtime.memory and runtime.memory / GIB,
        problem=str(problem) if problem else None,
        precision=str(runtime.dtype).removeprefix("torch."),
        cache_precision=str(runtime.cache_dtype).removeprefix("torch."),
        has_bfloat16=has_bfloat16,
        quantizations=tuple(kind for kind in kinds if not kernel_fault(kind, device, dtype)),
    )
