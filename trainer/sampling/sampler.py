"""Generating samples into a cache."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from ...configs.errors import SafelightError
from ...store.packs import ItemCache, ItemReader
from ..checkpoints import read_tensors
from ..context import WorkerContext
from ..device import free_memory, is_out_of_memory
from ..encoding.text import PromptEncoder, padded, tensors_of
from ..encoding.vae import Vae, image_tensor
from ..executors.graph import ForwardGraphs
from ..export.formats import as_exported
from ..families.base import Batch, Family
from ..loaded import DENOISER, SCORER
from ..loading.batching import AdaptiveBatcher, batch_by_shape
from ..model import TunedModel
from ..protocol.requests import EncodePrompts, GenerateSamples
from ..protocol.samples import SampleRequest

Value = TypeVar("Value")
_ROUND = 64  # samples in a pack, and the most that a kill loses
_BUSY_PIXELS = 8 * 1024**2  # fewer, and a step waits for the host to launch its kernels


def cached_prompts(context: WorkerContext, texts: set[str]) -> dict[str, Batch]:
    """Embeddings under the text cache's keys, but in packs of their own: captions can be millions."""
    keys = {text: context.text_keys.of(text) for text in texts}
    cache = ItemCache(context.store, "prompts", context.text_keys.namespace)
    index = cache.repair(context.job.min_generation)
    reader, present = ItemReader(context.store, index.select(keys.values())), index.keys()
    found = {text: reader.read(key) for text, key in keys.items() if key in present}
    if missing := sorted(texts - found.keys()):
        context.loaded.drop(DENOISER)  # the two may not fit together
        encoder = PromptEncoder(context)
        with cache.writer() as writer:
            for text in missing:
                (found[text],) = encoder.encode([text])
                writer.add(keys[text], found[text])
    return {text: tensors_of(arrays) for text, arrays in found.items()}


def texts_of(requests: Iterable[SampleRequest]) -> set[str]:
    return {"", *(text or "" for request in requests for text in (request.prompt, request.negative))}


def encode_prompts(context: WorkerContext, request: EncodePrompts) -> None:
    cached_prompts(context, texts_of(request.samples))


def _length(family: Family, request: SampleRequest, encoded: dict[str, Batch]) -> int:
    texts = request.negative or "", request.prompt
    return family.text.padded_length(max(len(encoded[text]["prompt_embeds"]) for text in texts))


def conditions_of(family: Family, requests: Sequence[SampleRequest], encoded: dict[str, Batch]) -> Batch:
    """The negative prompts' rows, then the prompts', for requests whose longer texts have one length."""
    texts = [*(request.negative for request in requests), *(request.prompt for request in requests)]
    length = _length(family, requests[0], encoded)
    rows = [
        padded(encoded[text or ""], family.text, length, lambda: encoded[""]["prompt_embeds"])
        for text in texts
    ]
    if family.model.zeroes_negative:
        zeros = {name: torch.zeros_like(tensor) for name, tensor in rows[0].items()}
        rows = [zeros if text is None else row for text, row in zip(texts, rows, strict=True)]
    return {name: torch.stack([row[name] for row in rows]).to(family.device) for name in rows[0]}


class Sampler:
    """Samples from the model at the weights that it has."""

    def __init__(self, context: WorkerContext, model: TunedModel, prompts: dict[str, Batch]) -> None:
        """`prompts` are the encoded ones, unless the model has text encoders of its own."""
        self._context, self._model, self._family, self._prompts = context, model, model.family, prompts
        self._batcher = AdaptiveBatcher()
        self.forward: Callable[[Batch], Tensor] = self._fast_forward
        self.graphs: Callable[[], ForwardGraphs | None] = lambda: model.sampling_graphs
        self.before_pass: Callable[[], None] = lambda: None
        """Raises to give up."""
        self.make_room: Callable[[], None] = model.release_sampling_graphs
        """Called when memory runs out with one sample at a time, before it is tried again."""

    @classmethod
    def of(cls, context: WorkerContext, requests: Iterable[SampleRequest], tuned: bool = True) -> Sampler:
        has_encoders = tuned and context.recipe.method.changes_text
        prompts = {} if has_encoders else cached_prompts(context, texts_of(requests))
        return cls(context, TunedModel.of(context, tuned), prompts)

    def load(self, weights: Mapping[str, Tensor] | None, strength: float = 1) -> None:
        """Sample as the export of those weights would from now on, or with None from the base model."""
        self._model.load(weights and as_exported(weights, self._context.recipe))
        self._model.method.set_strength(strength)

    def _fast_forward(self, inputs: Batch) -> Tensor:
        return self._model.sampling_executor.run(inputs, self.graphs(), self._context.send)

    def _predict(self, noisy: Tensor, timesteps: Tensor, conditions: Batch) -> Tensor:
        self.before_pass()
        return self.forward({**conditions, "latents": noisy, "timesteps": timesteps.contiguous()})

    def _encoded(self, requests: Iterable[SampleRequest]) -> dict[str, Batch]:
        if not self._model.encodes_text:
            return self._prompts
        components, spec = self._model.components, self._family.text
        with self._model.runtime.autocast():
            rows = {t: self._family.encode_tokens(components, [spec.encode(t)]) for t in texts_of(requests)}
        return {text: {name: tensor[0].float() for name, tensor in row.items()} for text, row in rows.items()}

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
        control: Callable[[str], np.ndarray],
        tick: Callable[[int], None] = lambda _: None,
    ) -> Iterator[tuple[str, np.ndarray]]:
        """Each request's key and pixels; fewer, if the work is stopped."""
        with self._model.evaluating():
            sampled = self._latents(requests, control, tick)
        vae = self._with_room(functools.partial(self._context.kept, Vae))
        for key, latents in sampled.items():
            yield key, self._with_room(functools.partial(vae.decode, latents))

    def _latents(
        self,
        requests: Mapping[str, SampleRequest],
        control: Callable[[str], np.ndarray],
        tick: Callable[[int], None],
    ) -> dict[str, Tensor]:
        encoded, runtime = self._encoded(requests.values()), self._model.runtime

        def sample(batch_items: Sequence[SampleRequest]) -> Iterable[Tensor]:
            conditions = conditions_of(self._family, batch_items, encoded)
            if pixels := [image_tensor(control(p.control)) for p in batch_items if p.control]:
                conditions["control"] = torch.stack(pixels).to(runtime.device)
            latents = self._family.denoise(self._predict, batch_items, conditions)
            if not latents.isfinite().all():
                raise SafelightError(
                    "Sampling gave NaN, so the weights have diverged. Nothing was exported. "
                    'Lower train.learning_rate, or set train.precision to "bfloat16" or "float32".'
                )
            return latents.split(1)

        def kind(key: str) -> tuple:
            request = requests[key]
            return (
                request.width,
                request.height,
                request.steps,
                request.guidance,
                _length(self._family, request, encoded),
            )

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


def controls_of(cache: ItemCache, requests: Iterable[SampleRequest]) -> Callable[[str], np.ndarray]:
    reader = ItemReader(cache.store, cache.index().select(each.control for each in requests if each.control))
    return lambda key: reader.read(key)["image"]


def generate_samples(context: WorkerContext, request: GenerateSamples) -> None:
    cache, store = ItemCache(context.store, request.kind, request.namespace), context.store
    wanted = [sample for group in request.groups for sample in group.samples.values()]
    controls, total, done = controls_of(cache, wanted), len(wanted), 0

    def tick(count: int) -> None:
        nonlocal done
        context.progress(done := done + count, total)

    context.progress(0, total)
    sampler = Sampler.of(context, wanted, request.tuned)
    for group in request.groups:
        sampler.load(read_tensors(store, store.required(group.checkpoint)) if group.checkpoint else None)
        keys = list(group.samples)
        for start in range(0, len(keys), _ROUND):
            requests = {key: group.samples[key] for key in keys[start : start + _ROUND]}
            with cache.writer() as writer:
                for key, pixels in sampler.images(requests, controls, tick):
                    writer.add(key, {"image": pixels})
            context.end_if_stopped()
