"""What guides a sample: its prompts and its references, encoded before the denoiser needs the room."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...models.text import TextInput, TextSpec
from ...store.keys import key_of
from ...store.packs import Arrays, ItemCache, ItemReader
from ..context import WorkerContext
from ..encoding.text import PromptEncoder, padded, tensors_of
from ..encoding.vae import Vae
from ..families.base import Batch, Family, named_references
from ..loaded import DENOISER, TEXT
from ..protocol.requests import EncodePrompts
from ..protocol.samples import SampleRequest

Pixels = Callable[[str], np.ndarray]
"""Gives a sample's control or reference by its key."""
_EMPTY = TextInput("")


class Encoded(NamedTuple):
    texts: dict[TextInput, Batch]
    references: dict[str, Tensor]


def pixels_in(cache: ItemCache, requests: Iterable[SampleRequest]) -> Pixels:
    reader = ItemReader(cache.store, cache.index().select(key for each in requests for key in each.images))
    return lambda key: reader.read(key)["image"]


def _inputs(spec: TextSpec, request: SampleRequest) -> list[TextInput]:
    """The negative prompt's, and the prompt's."""
    return [spec.input(text or "", request.references) for text in (request.negative, request.prompt)]


def texts_of(spec: TextSpec, requests: Iterable[SampleRequest]) -> list[TextInput]:
    return sorted({_EMPTY, *(given for request in requests for given in _inputs(spec, request))})


def _encode_text(context: WorkerContext, pixels: Pixels, given: TextInput) -> Arrays:
    return PromptEncoder(context).encode_one(given.text, list(map(pixels, given.images)))


def _encode_reference(context: WorkerContext, pixels: Pixels, key: str) -> Arrays:
    return {"latents": Vae(context).reference_latents(pixels(key)).numpy()}


def encoded(context: WorkerContext, requests: Collection[SampleRequest], pixels: Pixels) -> Encoded:
    """Without a store."""
    texts = texts_of(context.model.family.text(context.model, context.recipe), requests)
    references = {key for request in requests for key in request.references}
    found = Encoded({given: tensors_of(_encode_text(context, pixels, given)) for given in texts}, {})
    context.loaded.drop(TEXT)
    for key in references:
        found.references[key] = torch.from_numpy(_encode_reference(context, pixels, key)["latents"])
    return found


def cached(context: WorkerContext, requests: Collection[SampleRequest], pixels: Pixels) -> Encoded:
    """Under the text cache's keys, but in packs of their own: captions can be millions."""
    spec = context.model.family.text(context.model, context.recipe)
    texts = {context.text_keys.of(*given): given for given in texts_of(spec, requests)}
    vae = context.job.digests.get("vae")
    references = {key_of([vae, key]): key for request in requests for key in request.references}
    cache, keys = ItemCache(context.store, "prompts", context.text_keys.namespace), [*texts, *references]
    index = cache.repair(context.job.min_generation)
    reader, present = ItemReader(context.store, index.select(keys)), index.keys()
    found = {key: reader.read(key) for key in keys if key in present}
    if missing := [key for key in keys if key not in found]:
        context.loaded.drop(DENOISER)  # it may not fit beside an encoder
        with cache.writer() as writer:
            for key in missing:
                if key in texts:
                    found[key] = _encode_text(context, pixels, texts[key])
                else:
                    context.loaded.drop(TEXT)
                    found[key] = _encode_reference(context, pixels, references[key])
                writer.add(key, found[key])
    return Encoded(
        {given: tensors_of(found[key]) for key, given in texts.items()},
        {name: torch.from_numpy(found[key]["latents"]) for key, name in references.items()},
    )


def encode_prompts(context: WorkerContext, request: EncodePrompts) -> None:
    cache = ItemCache(context.store, "samples", request.namespace)
    cached(context, request.samples, pixels_in(cache, request.samples))


def _length(spec: TextSpec, request: SampleRequest, found: Encoded) -> int:
    return spec.padded_length(
        max(len(found.texts[given]["prompt_embeds"]) for given in _inputs(spec, request))
    )


def shape_of(spec: TextSpec, request: SampleRequest, found: Encoded) -> tuple[object, ...]:
    """Requests with the same answer can share a batch."""
    references = (found.references[key].shape for key in request.references)
    sizes = request.width, request.height, _length(spec, request, found), *references
    return request.steps, request.guidance, *sizes


def conditions_of(family: Family, requests: Sequence[SampleRequest], found: Encoded) -> Batch:
    """The negative prompts' rows, then the prompts', for requests of one shape."""
    spec, rows = family.text, []
    length = _length(spec, requests[0], found)
    for is_prompt, request in ((is_prompt, request) for is_prompt in (0, 1) for request in requests):
        text = found.texts[_inputs(spec, request)[is_prompt]]
        row = padded(text, spec, length, lambda: found.texts[_EMPTY]["prompt_embeds"])
        if family.model.zeroes_negative and not is_prompt and request.negative is None:
            row = {name: torch.zeros_like(tensor) for name, tensor in row.items()}
        rows.append(row | named_references(found.references[key] for key in request.references))
    return {name: torch.stack([row[name] for row in rows]).to(family.device) for name in rows[0]}
