"""The `sample` command's images: with the published files, or with checkpoints."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import torch
from PIL import Image

from ..checkpoint_shards import read_tensors
from ..context import WorkerContext
from ..device import Runtime, free_memory
from ..encoding.vae import Vae, image_tensor
from ..export.formats import format_class
from ..families import family_of
from ..model import TunedModel
from ..protocol.requests import GenerateFromExports, GenerateGrid
from .conditions import conditions_of, encoded
from .sampler import Sampler


@torch.no_grad()
def generate_from_exports(context: WorkerContext, request: GenerateFromExports) -> None:
    """The files are loaded into a stock pipeline, as their users would: one format of each part."""
    runtime, samples = Runtime.of(context.recipe, context.model), request.samples
    family = family_of(context.model, context.recipe, runtime.device)
    forms = [
        (format_class(name, context.recipe)(family, {}), Path(path))
        for name, path in reversed(request.paths.items())
    ]
    chosen = {form.part: (form, path) for form, path in forms}
    # Unless they are trained, the text encoders need not stay in memory.
    found = None if context.recipe.method.changes_text else encoded(context, samples, _pixels)
    context.loaded.offload_vae()
    free_memory()
    first, path = next(iter(chosen.values()))
    pipeline = first.open(path, runtime.dtype)
    methods = [form.apply(pipeline, path) for form, path in chosen.values()]
    sampled = []
    for done, sample in enumerate(samples):
        context.progress(done, len(samples))
        if sample.control:
            control = image_tensor(_pixels(sample.control))[None].to(runtime.device)
            for method in filter(None, methods):
                method.receive({"control": control})
            del method
        with runtime.autocast():
            if found:
                conditions = conditions_of(family, [sample], found)
                sampled.append(family.sample(pipeline.components, [sample], conditions))
            else:
                sampled.append(family.stock_sample(pipeline, sample))
    del pipeline, methods
    free_memory()
    vae = Vae(context)
    for number, latents in enumerate(sampled):
        Image.fromarray(vae.decode(latents)).save(Path(request.folder, f"{number}.png"))


def generate_grid(context: WorkerContext, request: GenerateGrid) -> None:
    store, samples, done = context.store, request.samples, 0
    sampler = Sampler.of(context, samples, _pixels)
    sampler.forward = TunedModel.of(context).sampling_pass  # fused layers and graphs have one strength
    for manifest in request.checkpoints:
        weights = read_tensors(store, store.required(manifest))
        for strength in request.strengths:
            context.progress(done, len(request.checkpoints) * len(request.strengths) * len(samples))
            sampler.load(weights, strength)
            named = {f"{done + number}.png": sample for number, sample in enumerate(samples)}
            for name, pixels in sampler.images(named):
                Image.fromarray(pixels).save(Path(request.folder, name))
            done += len(samples)


def _pixels(path: str) -> np.ndarray:
    return np.array(Image.open(path))
