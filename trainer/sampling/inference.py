"""The `sample` command's images: one with the published files, or a grid with checkpoints."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import torch
from PIL import Image

from ..checkpoints import read_tensors
from ..device import Runtime, free_memory
from ..encoding.text import PromptEncoder, tensors_of
from ..encoding.vae import Vae, image_tensor
from ..export.formats import FORMATS
from ..families import family_of
from ..model import TunedModel
from ..worker.context import WorkerContext
from ..worker.loaded import TEXT
from ..worker.requests import GenerateFromExports, GenerateGrid
from .sampler import Sampler, conditions_of


@torch.no_grad()
def generate_from_exports(context: WorkerContext, request: GenerateFromExports) -> None:
    """The files are loaded into a stock pipeline, as their users would: one format of each part."""
    runtime, wanted, control = Runtime.of(context.recipe, context.model), request.sample, request.control
    family = family_of(context.model, context.recipe, runtime.device)
    forms = [(FORMATS[name](family, {}), Path(path)) for name, path in reversed(request.paths.items())]
    chosen = {form.part: (form, path) for form, path in forms}
    encoded = None
    if not context.recipe.method.changes_text:  # then the text encoders need not stay in memory
        encoder = PromptEncoder(context)
        texts = "", wanted.prompt, wanted.negative or ""
        encoded = {text: tensors_of(encoder.encode([text])[0]) for text in texts}
        del encoder
        context.loaded.drop(TEXT)
        free_memory()
    first, path = next(iter(chosen.values()))
    pipeline = first.open(path, runtime.dtype)
    for form, path in chosen.values():
        if (method := form.apply(pipeline, path)) and control:
            method.receive({"control": image_tensor(np.array(Image.open(control)))[None].to(runtime.device)})
    with runtime.autocast():
        if encoded:
            latents = family.sample(pipeline.components, [wanted], conditions_of(family, [wanted], encoded))
        else:
            latents = family.stock_sample(pipeline, wanted)
    del pipeline, method
    free_memory()
    Image.fromarray(Vae(context).decode(latents)).save(request.out)


def generate_grid(context: WorkerContext, request: GenerateGrid) -> None:
    store, wanted = context.store, request.sample.model_copy(update={"control": request.control})
    sampler, total = Sampler.of(context, [wanted]), len(request.checkpoints) * len(request.strengths)
    sampler.forward = TunedModel.of(context).sampling_pass  # fused layers and graphs have one strength
    for row, manifest in enumerate(request.checkpoints):
        weights = read_tensors(store, store.required(manifest))
        for column, strength in enumerate(request.strengths):
            context.progress(row * len(request.strengths) + column, total)
            context.end_if_stopped("Stopped.")
            sampler.load(weights, strength)
            for name, pixels in sampler.images(
                {f"{row}-{column}": wanted}, lambda p: np.array(Image.open(p))
            ):
                Image.fromarray(pixels).save(Path(request.folder, f"{name}.png"))
