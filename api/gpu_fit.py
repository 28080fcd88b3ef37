"""Whether a recipe fits this machine's GPU, by the figures that were calculated for its family."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ..models.families.spec import Vram
from ..models.info import BaseModelInfo
from ..store.events import ignore
from ..tasks.engine.session import Session
from ..trainer.protocol.requests import DescribeDevice, DeviceInfo, Job


def describe_gpu(session: Session) -> DeviceInfo:
    return session.worker.call(DescribeDevice(), Job(recipe=session.recipe, model=session.model), ignore)


def vram_on(model: BaseModelInfo, gpu: DeviceInfo, references: int) -> Vram:
    """What the model needs on this GPU. A quantization that does not work there saves nothing."""
    if model.is_toy:
        return Vram()
    vram = model.family.lora_vram(model).with_references(references)
    if gpu.gib and not gpu.has_bfloat16:
        vram = vram.in_float32(gpu.precision == "float32", gpu.cache_precision == "float32")
    if "float8" not in gpu.quantizations:
        vram = vram._replace(eight_bits=vram.unquantized)
    if "nf4" not in gpu.quantizations:
        vram = vram._replace(nf4=vram.eight_bits, least=vram.least + vram.eight_bits - vram.nf4)
    return vram


def mildest_quantization(vram: Vram, gpu: DeviceInfo) -> str | None:
    """The mildest that fits. Not int8, whose gain in speed no GPU has shown yet."""
    if not gpu.gib or not vram.least <= gpu.gib < vram.unquantized:
        return None
    wanted = ["float8"] if gpu.gib >= vram.eight_bits else ["nf4", "float8"]
    return next((kind for kind in wanted if kind in gpu.quantizations), None)


@dataclass(frozen=True)
class Fit:
    fits: bool | None
    """None if the figures cannot tell."""
    message: str


def fit_on(gpu: DeviceInfo, session: Session) -> Fit:
    model, recipe = session.model, session.recipe
    if gpu.problem or not gpu.gib:
        lack = gpu.problem or "There is no GPU."
        return Fit(False, f"{lack} On the CPU it takes days to train {model.family.title}.")
    gpu = gpu._replace(gib=(gib := min(gpu.gib, recipe.train.memory_gib or math.inf)))
    has, vram = f"{gib:.3g} GiB on {gpu.name}", vram_on(model, gpu, recipe.reference_count)
    if recipe.method.kind != "lora" or recipe.method.changes_text:
        return Fit(None, f"There are {has}. Only a plain LoRA has figures. A run tries what fits.")
    kind, side = recipe.train.quantization, math.sqrt(math.prod(recipe.buckets.size))
    needed = vram.nf4 if kind == "nf4" else vram.eight_bits if kind else vram.unquantized
    at = model.resolution
    if kind == "nf4" and 2 * side <= at:
        needed, at = vram.least, at // 2
    figures = f"By calculation it needs {needed:.1f} GiB at {at}², and there are {has}."
    if needed <= gib:
        return Fit(True if side <= at else None, figures)
    if gib < vram.least:
        return Fit(False, f"{figures} Choose a smaller model.")
    better = mildest_quantization(vram, gpu)
    changes = [f'train.quantize = "{better}"'] if better and better != kind else []
    if gib < vram.nf4:
        changes.append(f"buckets.resolution = {model.resolution // 2}")
    advice = " and ".join(changes) or "a lower resolution"
    return Fit(None if side < at else False, f"{figures} Set {advice}.")
