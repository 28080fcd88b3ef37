"""The measurements that scores are made from: losses of checkpoints, and features of images and prompts."""

from __future__ import annotations

import functools

import numpy as np
from PIL import Image

from ...store.packs import ItemCache, ItemReader, all_finite
from ...store.results import Result
from ..checkpoint_shards import read_tensors
from ..context import WorkerContext
from ..device import device_of, free_memory, is_out_of_memory
from ..encoding.embedder import Embedder
from ..encoding.vision import blaming
from ..export.formats import as_exported
from ..loaded import DENOISER, SCORER
from ..loading.collator import Collator
from ..model import TunedModel
from ..protocol.requests import Embed, MeasureLosses
from ..step import diverged
from .caption_fit import measure_caption_fit
from .loss import ValidationLoss


def measure_losses(context: WorkerContext, request: MeasureLosses) -> None:
    namespace, checkpoints = request.namespace, request.checkpoints
    recipe, store, model = context.recipe, context.store, TunedModel.of(context)
    validation_loss = ValidationLoss(context, collator := Collator(context, model.family), model)

    def measured(checkpoint: Result | None) -> dict[str, list[float]]:
        """The learning check has measured unrounded weights, which only `evaluate.adaptive` accepts."""
        name = (checkpoint.kind, checkpoint.info["step"]) if checkpoint else None
        if name in model.losses and (recipe.evaluate.adaptive or not checkpoint):
            return model.losses[name]
        weights = read_tensors(store, checkpoint) if checkpoint else None
        model.load(as_exported(weights, recipe) if weights and not recipe.evaluate.adaptive else weights)
        return validation_loss.measure()

    with ItemCache(store, "losses", namespace).writer() as writer:
        if request.caption_fit:
            key, passes = request.caption_fit
            model.load(None)
            if not all_finite(fit := measure_caption_fit(context, collator, model, passes)):
                raise diverged(0)
            writer.add(key, fit)
        for done, (key, manifest) in enumerate(checkpoints.items(), 1):
            checkpoint = store.required(manifest) if manifest else None
            losses = {name: np.array(values) for name, values in measured(checkpoint).items()}
            if not all_finite(losses):
                raise diverged(checkpoint.info["step"] if checkpoint else 0)
            writer.add(key, losses)
            context.progress(done, len(checkpoints), "losses")
            context.end_if_stopped()


def embed(context: WorkerContext, request: Embed) -> None:
    """Beside the denoiser, which further samples may need, unless there is no room for both."""
    try:
        return _embed(context, request)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
    context.loaded.drop(DENOISER, SCORER)
    free_memory()
    return _embed(context, request)


def _embed(context: WorkerContext, request: Embed) -> None:
    store, index = context.store, ItemCache(context.store, "samples", request.samples_namespace).index()
    samples = ItemReader(store, index.select(request.inputs))
    with blaming(request.setting):
        load = functools.partial(Embedder, request.folder, device_of(context.recipe))
        embedder = context.loaded.get(f"{SCORER} {request.setting}", request.namespace, load)
        embedder.images([Image.new("RGB", (64, 64))])
        if any(isinstance(given, str) for given in request.inputs.values()):
            embedder.texts([""])

    def vector(key: str, given: int | str | None) -> tuple[np.ndarray, str]:
        """The features, and the digest of the dataset's image that they are of."""
        if isinstance(given, str):
            return embedder.texts([given])[0], ""
        if given is None:
            return embedder.images([Image.fromarray(samples.read(key)["image"])])[0], ""
        (example,) = context.dataset.take([given])
        return embedder.images([Image.fromarray(context.pixels.of(example))])[0], example.item.image

    with ItemCache(store, "features", request.namespace).writer() as writer:
        for done, (key, given) in enumerate(request.inputs.items(), 1):
            features, source = vector(key, given)
            writer.add(key, {"vector": features}, source)
            context.progress(done, len(request.inputs), "scores")
            context.end_if_stopped()
