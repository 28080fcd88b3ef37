"""Generating samples into a cache."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from ...configs.errors import SafelightError
from ...store.packs import ItemCache
from ..checkpoint_shards import read_tensors
from ..context import WorkerContext
from ..device import free_memory, is_out_of_memory
from ..encoding.vae import Vae, image_tensor
from ..executors.graph import ForwardGraphs
from ..export.formats import as_exported
from ..families.base import Batch
from ..loaded import SCORER
from ..loading.batching import AdaptiveBatcher, batch_by_shape
from ..model import TunedModel
from ..protocol.requests import GenerateSamples
from ..protocol.samples import SampleRequest
from .conditions import Encoded, Pixels, cached, conditions_of, pixels_in, shape_of, texts_of

Value = TypeVar("Value")
_ROUND = 64  # samples in a pack, and the most that a kill loses
_BUSY_PIXELS = 8 * 1024**2  # fewer, and a step waits for the host to launch its kernels


class Sampler:
    """Samples from the model at the weights that it has."""

    def __init__(
        self, context: WorkerContext, model: TunedModel, found: Encoded | None, pixels: Pixels
    ) -> None:
        """`found` is None if the model has text encoders of its own."""
        self._context, self._model, self._family = context, model, model.family
        self._found, self._pixels = found, pixels
        self._batcher = AdaptiveBatcher()
        self.forward: Callable[[Batch], Tensor] = self._fast_forward
        self.graphs: Callable[[], ForwardGraphs | None] = lambda: model.sampling_graphs
        self.before_pass: Callable[[], None] = lambda: None
        """Raises to give up."""
        self.make_room: Callable[[], None] = model.release_sampling_graphs
        """Called when memory runs out with one sample at a time, before it is tried again."""

    @classmethod
    def of(
        cls, context: WorkerContext, requests: Collection[SampleRequest], pixels: Pixels, tuned: bool = True
    ) -> Sampler:
        has_encoders = tuned and context.recipe.method.changes_text
        found = None if has_encoders else cached(context, requests, pixels)
        return cls(context, TunedModel.of(context, tuned), found, pixels)

    def load(self, weights: Mapping[str, Tensor] | None, strength: float = 1) -> None:
        """Sample as the export of those weights would from now on, or with None from the base model."""
        self._model.load(weights and as_exported(weights, self._context.recipe))
        self._model.method.set_strength(strength)

    def _fast_forward(self, inputs: Batch) -> Tensor:
        return self._model.sampling_executor.run(inputs, self.graphs(), self._context.send)

    def _predict(self, noisy: Tensor, timesteps: Tensor, conditions: Batch) -> Tensor:
        self.before_pass()
        return self.forward({**conditions, "latents": noisy, "timesteps": timesteps.contiguous()})

    def _encoded(self, requests: Iterable[SampleRequest]) -> Encoded:
        if self._found:
            return self._found
        components, spec, texts = self._model.components, self._family.text, {}
        for given in texts_of(spec, requests):
            with self._model.runtime.autocast():
                row = self._family.encode_tokens(components, [spec.encode(given.text)])
            texts[given] = {name: tensor[0].float() for name, tensor in row.items()}
        return Encoded(texts, {})

    def _with_room(self, work: Callable[[], Value]) -> Value:
        """The last try has no more in memory than the trial before the first step had."""
        for give_up in (lambda: self._context.loaded.drop(SCORER), self._model.sampling_executor.unfuse):
            try:
                return work()
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
            self.make_room()
            give_up()
            self._context.loaded.offload_vae()
            free_memory()
        return work()

    def images(
        self,
        requests: Mapping[str, SampleRequest],
        tick: Callable[[int], None] = lambda _: None,
    ) -> Iterator[tuple[str, np.ndarray]]:
        """Each request's key and pixels; fewer, if the work is stopped."""
        with self._model.evaluating():
            sampled = self._latents(requests, tick)
        vae = self._with_room(functools.partial(self._context.kept, Vae))
        for key, latents in sampled.items():
            yield key, self._with_room(functools.partial(vae.decode, latents))

    def _latents(
        self,
        requests: Mapping[str, SampleRequest],
        tick: Callable[[int], None],
    ) -> dict[str, Tensor]:
        encoded, runtime = self._encoded(requests.values()), self._model.runtime

        def sample(batch_items: Sequence[SampleRequest]) -> Iterable[Tensor]:
            conditions = conditions_of(self._family, batch_items, encoded)
            if pixels := [image_tensor(self._pixels(p.control)) for p in batch_items if p.control]:
                conditions["control"] = torch.stack(pixels).to(runtime.device)
            latents = self._family.denoise(self._predict, batch_items, conditions)
            if not latents.isfinite().all():
                raise SafelightError(
                    "Sampling gave NaN, so the weights have diverged. Nothing was exported. "
                    'Lower train.learning_rate, or set train.precision to "bfloat16" or "float32".'
                )
            return latents.split(1)

        def kind(key: str) -> tuple:
            return shape_of(self._family.text, requests[key], encoded)

        def most(key: str) -> int:
            return runtime.max_batch_size(requests[key].width * requests[key].height / _BUSY_PIXELS)

        sampled: dict[str, Tensor] = {}
        for keys in batch_by_shape(requests, kind, most):
            batch = functools.partial(self._batcher.map, sample, [requests[key] for key in keys])
            sampled.update(zip(keys, self._with_room(batch), strict=True))
            tick(len(keys))
            if self._context.stop.is_set():
                break
        return sampled


def generate_samples(context: WorkerContext, request: GenerateSamples) -> None:
    cache, store = ItemCache(context.store, request.kind, request.namespace), context.store
    wanted = [sample for group in request.groups for sample in group.samples.values()]
    total, done = len(wanted), 0

    def tick(count: int) -> None:
        nonlocal done
        context.progress(done := done + count, total)

    context.progress(0, total)
    sampler = Sampler.of(context, wanted, pixels_in(cache, wanted), request.tuned)
    for group in request.groups:
        sampler.load(read_tensors(store, store.required(group.checkpoint)) if group.checkpoint else None)
        keys = list(group.samples)
        for start in range(0, len(keys), _ROUND):
            requests = {key: group.samples[key] for key in keys[start : start + _ROUND]}
            with cache.writer() as writer:
                for key, pixels in sampler.images(requests, tick):
                    writer.add(key, {"image": pixels})
            context.end_if_stopped()
