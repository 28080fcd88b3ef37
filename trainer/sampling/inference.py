"""Generating one image with the published files."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import torch
from PIL import Image

from ..device import Runtime, free_memory
from ..encoding.text import PromptEncoder, tensors_of
from ..encoding.vae import Vae, image_tensor
from ..export.formats import FORMATS
from ..families import family_of
from ..worker.context import WorkerContext
from ..worker.requests import GenerateFromExports
from .sampler import conditions_of


@torch.no_grad()
def generate_from_exports(context: WorkerContext, request: GenerateFromExports) -> None:
    """The files are loaded into a stock pipeline, as their users would: one format of each part."""
    runtime, wanted, control = Runtime.of(context.recipe), request.sample, request.control
    family = family_of(context.model, context.recipe, runtime.device)
    forms = [(FORMATS[name](family, {}), Path(path)) for name, path in reversed(request.paths.items())]
    chosen = {form.part: (form, path) for form, path in forms}
    encoded = None
    if not context.recipe.method.changes_text:  # then the text encoders need not stay in memory
        encoder = PromptEncoder(context)
        texts = "", wanted.prompt, wanted.negative or ""
        encoded = {text: tensors_of(encoder.encode([text])[0]) for text in texts}
        del encoder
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
