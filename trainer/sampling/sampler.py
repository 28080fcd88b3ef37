"""Generating samples into a cache, with one model in memory at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from ...configs.errors import SafelightError
from ...store.packs import ItemCache, ItemReader
from ..checkpoints import read_tensors
from ..device import Runtime, free_memory
from ..encoding.text import PromptEncoder, padded, tensors_of
from ..encoding.vae import Vae, image_tensor
from ..export.formats import as_exported
from ..families import family_of
from ..families.base import Batch, Components, Family
from ..loading.batching import AdaptiveBatcher, batch_by_shape
from ..methods import Trainable
from ..worker.context import WorkerContext
from ..worker.requests import GenerateSamples
from .requests import SampleRequest

_ROUND = 64  # samples between two loads of the models, and the most that an interruption loses
_BUSY_PIXELS = 8 * 1024**2  # fewer, and a step waits for the host to launch its kernels


def cached_prompts(context: WorkerContext, texts: set[str]) -> dict[str, Batch]:
    """Embeddings under the text cache's keys, but in packs of their own: captions can be millions."""
    keys = {text: context.text_keys.of(text) for text in texts}
    cache = ItemCache(context.store, "prompts", context.text_keys.namespace)
    index = cache.repair(context.job.min_generation)
    reader, present = ItemReader(context.store, index.select(keys.values())), index.keys()
    found = {text: reader.read(key) for text, key in keys.items() if key in present}
    if missing := sorted(texts - found.keys()):
        encoder = PromptEncoder(context)
        with cache.writer() as writer:
            for text in missing:
                (found[text],) = encoder.encode([text])
                writer.add(keys[text], found[text])
    return {text: tensors_of(arrays) for text, arrays in found.items()}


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
    """The base model, or with `tuned` the recipe's method on it, at `weights` or else at its start."""

    def __init__(self, context: WorkerContext, tuned: bool, weights: dict[str, Tensor] | None) -> None:
        self._context, self._tuned, self._weights = context, tuned, weights
        self._runtime = Runtime.of(context.recipe)
        self._family = family_of(context.model, context.recipe, self._runtime.device)
        self._batcher, self._strength, self._keeps = AdaptiveBatcher(), 1.0, False
        self._kept: dict[str, tuple[Components, Trainable]] = {}

    def switch_to(self, weights: dict[str, Tensor], strength: float) -> None:
        """Sample with other weights from now on. The models then stay loaded."""
        self._weights, self._strength, self._keeps = weights, strength, True

    def _loaded(self, names: Sequence[str]) -> tuple[Components, Trainable]:
        if not (loaded := self._kept.get(names[0])):
            free_memory()
            components = self._family.load(names, self._runtime.dtype)
            loaded = components, Trainable(self._family, components, None if self._tuned else ())
        if self._keeps:
            self._kept[names[0]] = loaded
        if self._weights:
            loaded[1].load(self._weights)
        loaded[1].set_strength(self._strength)
        return loaded

    def _encoded(self, requests: Sequence[SampleRequest]) -> dict[str, Batch]:
        texts = {"", *(text or "" for request in requests for text in (request.prompt, request.negative))}
        if not (self._tuned and self._context.recipe.method.changes_text):
            return cached_prompts(self._context, texts)
        components, spec = self._loaded(self._family.encoders)[0], self._family.text
        with self._runtime.autocast():
            rows = {text: self._family.encode_tokens(components, [spec.encode(text)]) for text in texts}
        return {text: {name: tensor[0].float() for name, tensor in row.items()} for text, row in rows.items()}

    @torch.no_grad()
    def latents(
        self,
        requests: Mapping[str, SampleRequest],
        control: Callable[[str], np.ndarray],
        tick: Callable[[int], None],
    ) -> dict[str, Tensor]:
        """Sample latents, by their keys; fewer, if the work is stopped."""
        encoded = self._encoded(list(requests.values()))
        components, method = self._loaded([self._family.denoiser])

        def sample(batch_items: Sequence[SampleRequest]) -> Iterable[Tensor]:
            if pixels := [image_tensor(control(p.control)) for p in batch_items if p.control]:
                method.receive({"control": torch.stack(pixels).to(self._runtime.device)})
            conditions = conditions_of(self._family, batch_items, encoded)
            with self._runtime.autocast():
                latents = self._family.sample(components, batch_items, conditions)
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
            return self._runtime.max_batch_size(requests[key].width * requests[key].height / _BUSY_PIXELS)

        sampled: dict[str, Tensor] = {}
        for keys in batch_by_shape(requests, kind, most):
            sampled.update(zip(keys, self._batcher.map(sample, [requests[key] for key in keys]), strict=True))
            tick(len(keys))
            if self._context.stop.is_set():
                break
        return sampled


def generate_samples(context: WorkerContext, request: GenerateSamples) -> None:
    cache, store = ItemCache(context.store, request.kind, request.namespace), context.store
    wanted = [sample for group in request.groups for sample in group.samples.values()]
    controls = ItemReader(store, cache.index().select(sample.control for sample in wanted if sample.control))
    total, done = len(wanted), 0

    def tick(count: int) -> None:
        nonlocal done
        context.progress(done := done + count, total)

    context.progress(0, total)
    for group in request.groups:
        weights = None
        if group.checkpoint:
            weights = as_exported(read_tensors(store, store.required(group.checkpoint)), context.recipe)
        sampler = Sampler(context, group.tuned, weights)
        keys = list(group.samples)
        for start in range(0, len(keys), _ROUND):
            requests = {key: group.samples[key] for key in keys[start : start + _ROUND]}
            sampled = sampler.latents(requests, lambda key: controls.read(key)["image"], tick)
            free_memory()
            encoder = Vae(context)
            with cache.writer() as writer:
                for key, latents in sampled.items():
                    writer.add(key, {"image": encoder.decode(latents)})
            del encoder
            context.end_if_stopped()
