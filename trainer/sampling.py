"""Drawing pictures into a cache, with one model in memory at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..configs.errors import SafelightError
from ..store.packs import ItemCache, ItemReader
from .checkpoints import read_tensors
from .encoders import ImageCoder, TextCoder, image_tensor, padded, tensors_of
from .families import family_of
from .families.base import Batch, Family, Networks
from .formats import as_exported
from .job import Workspace
from .methods import Method
from .pictures import Picture
from .portions import Portions, alike
from .runtime import Runtime, free_memory

_ROUND = 64  # pictures between two loads of the models, and the most that an interruption loses
_BUSY_PIXELS = 8 * 1024**2  # fewer, and a step waits for the host to launch its kernels


def cached_prompts(workspace: Workspace, texts: set[str]) -> dict[str, Batch]:
    """Under the text cache's keys, but in packs of their own: the captions' can be millions."""
    keys = {text: workspace.text_keys.of(text) for text in texts}
    cache = ItemCache(workspace.store, "prompts", workspace.text_keys.space)
    survey = cache.mended(workspace.job.since)
    reader, present = ItemReader(workspace.store, survey.select(keys.values())), survey.keys()
    found = {text: reader.read(key) for text, key in keys.items() if key in present}
    if missing := sorted(texts - found.keys()):
        coder = TextCoder(workspace)
        with cache.writer() as writer:
            for text in missing:
                (found[text],) = coder.encode([text])
                writer.add(keys[text], found[text])
    return {text: tensors_of(arrays) for text, arrays in found.items()}


def _length(picture: Picture, encoded: dict[str, Batch]) -> int:
    return max(len(encoded[text]["states"]) for text in (picture.negative or "", picture.prompt))


def conditions_of(family: Family, pictures: Sequence[Picture], encoded: dict[str, Batch]) -> Batch:
    """The negative prompts' rows, then the prompts', for pictures whose longer texts have one length."""
    texts = [*(picture.negative for picture in pictures), *(picture.prompt for picture in pictures)]
    length = _length(pictures[0], encoded)
    rows = [padded(encoded[text or ""], length, lambda: encoded[""]["states"]) for text in texts]
    if family.model.zeroes_negative:
        zeros = {name: torch.zeros_like(tensor) for name, tensor in rows[0].items()}
        rows = [zeros if text is None else row for text, row in zip(texts, rows, strict=True)]
    return {name: torch.stack([row[name].float() for row in rows]).to(family.device) for name in rows[0]}


class Painter:
    """The base model, or with `tuned` the recipe's method on it, at `weights` or else at its start."""

    def __init__(self, workspace: Workspace, tuned: bool, weights: dict[str, Tensor] | None) -> None:
        self._workspace, self._tuned, self._weights = workspace, tuned, weights
        self._runtime = Runtime.of(workspace.recipe)
        self._family = family_of(workspace.model, workspace.recipe, self._runtime.device)
        self._portions = Portions()

    def _loaded(self, names: Sequence[str]) -> tuple[Networks, Method]:
        free_memory()
        networks = self._family.load(names, self._runtime.dtype)
        method = Method(self._family, networks, None if self._tuned else ())
        if self._weights:
            method.load(self._weights)
        return networks, method

    def _encoded(self, pictures: Sequence[Picture]) -> dict[str, Batch]:
        texts = {"", *(text or "" for picture in pictures for text in (picture.prompt, picture.negative))}
        if not (self._tuned and self._workspace.recipe.method.changes_text):
            return cached_prompts(self._workspace, texts)
        networks, tokenizers = self._loaded(self._family.encoders)[0], self._workspace.tokenizers
        with self._runtime.autocast():
            rows = {text: self._family.encode_tokens(networks, [tokenizers.encode(text)]) for text in texts}
        return {text: {name: tensor[0] for name, tensor in row.items()} for text, row in rows.items()}

    @torch.no_grad()
    def latents(
        self, pictures: Mapping[str, Picture], controls: ItemReader, tick: Callable[[int], None]
    ) -> dict[str, Tensor]:
        """By their keys; fewer, if the work is stopped."""
        encoded = self._encoded(list(pictures.values()))
        networks, method = self._loaded([self._family.denoiser])

        def sample(portion: Sequence[Picture]) -> Iterable[Tensor]:
            if pixels := [image_tensor(controls.read(p.control)["image"]) for p in portion if p.control]:
                method.receive({"control": torch.stack(pixels).to(self._runtime.device)})
            conditions = conditions_of(self._family, portion, encoded)
            with self._runtime.autocast():
                latents = self._family.sample(networks, portion, conditions)
            if not latents.isfinite().all():
                raise SafelightError(
                    "Sampling gave NaN, so the weights have diverged. Nothing was exported. "
                    'Lower train.learning_rate, or set train.precision to "bfloat16" or "float32".'
                )
            return latents.split(1)

        def kind(key: str) -> tuple:
            picture = pictures[key]
            return picture.width, picture.height, picture.steps, picture.guidance, _length(picture, encoded)

        def most(key: str) -> int:
            return self._runtime.at_once(pictures[key].width * pictures[key].height / _BUSY_PIXELS)

        drawn: dict[str, Tensor] = {}
        for keys in alike(pictures, kind, most):
            drawn.update(zip(keys, self._portions.map(sample, [pictures[key] for key in keys]), strict=True))
            tick(len(keys))
            if self._workspace.stop.is_set():
                break
        return drawn


def draw(workspace: Workspace, kind: str, space: str, orders: list[dict[str, Any]]) -> None:
    """Each order has `pictures` by their keys, whether the model is `tuned`, and perhaps a `checkpoint`."""
    cache, store = ItemCache(workspace.store, kind, space), workspace.store
    control_keys = [p["control"] for order in orders for p in order["pictures"].values() if p["control"]]
    controls = ItemReader(store, cache.survey().select(control_keys))
    total, done = sum(len(order["pictures"]) for order in orders), 0

    def tick(count: int) -> None:
        nonlocal done
        workspace.progress(done := done + count, total)

    workspace.progress(0, total)
    for order in orders:
        weights = None
        if order["checkpoint"]:
            weights = as_exported(read_tensors(store, store.required(order["checkpoint"])), workspace.recipe)
        painter = Painter(workspace, order["tuned"], weights)
        keys = list(order["pictures"])
        for start in range(0, len(keys), _ROUND):
            pictures = {key: Picture(**order["pictures"][key]) for key in keys[start : start + _ROUND]}
            drawn = painter.latents(pictures, controls, tick)
            free_memory()
            coder = ImageCoder(workspace)
            with cache.writer() as writer:
                for key, latents in drawn.items():
                    writer.add(key, {"image": coder.decode(latents)})
            del coder
            workspace.end_if_stopped()
