"""Drawing pictures into a cache, with one model in memory at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..configs.errors import SafelightError
from ..store.packs import Arrays, ItemCache, ItemReader
from .checkpoints import read_tensors
from .encoders import ImageCoder, TextCoder, image_tensor
from .families import family_of
from .families.base import Batch, Family, Networks
from .formats import FORMATS, as_exported
from .job import Workspace
from .methods import Method
from .pictures import Picture
from .runtime import Runtime, free_memory

_ROUND = 64  # pictures between two loads of the models, and the most that an interruption loses


def _tensors(arrays: Arrays) -> Batch:
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def cached_prompts(workspace: Workspace, texts: set[str]) -> dict[str, Batch]:
    """Under the text cache's keys, but in packs of their own: the captions' index can have millions of
    rows.
    """
    keys = {text: workspace.text_keys.of(text) for text in texts}
    cache = ItemCache(workspace.store, "prompts", workspace.text_keys.space)
    survey = cache.mended(workspace.job.since)
    reader, present = ItemReader(workspace.store, survey.select(keys.values())), survey.keys()
    found = {text: reader.read(key) for text, key in keys.items() if key in present}
    if missing := sorted(texts - found.keys()):
        coder = TextCoder(workspace)
        with cache.writer() as writer:
            for text in missing:
                found[text] = coder.encode(text)
                writer.add(keys[text], found[text])
    return {text: _tensors(arrays) for text, arrays in found.items()}


def conditions_for(family: Family, picture: Picture, encoded: dict[str, Batch]) -> Batch:
    """The negative prompt's row and the prompt's, the shorter padded with the empty text's chunks."""
    rows = [dict(encoded[text]) for text in (picture.negative or "", picture.prompt)]
    for row in rows:
        while len(row["states"]) < max(len(other["states"]) for other in rows):
            row["states"] = torch.cat([row["states"], encoded[""]["states"]])
    conditions = {
        name: torch.stack([row[name].float() for row in rows]).to(family.device) for name in rows[0]
    }
    if picture.negative is None and family.model.zeroes_negative:
        for tensor in conditions.values():
            tensor[0] = 0
    return conditions


class Painter:
    """The base model, or with `tuned` the recipe's method on it, at `weights` or else at its start."""

    def __init__(self, workspace: Workspace, tuned: bool, weights: dict[str, Tensor] | None) -> None:
        self._workspace, self._tuned, self._weights = workspace, tuned, weights
        self._runtime = Runtime.of(workspace.recipe)
        self._family = family_of(workspace.model, workspace.recipe, self._runtime.device)

    def _loaded(self, names: Sequence[str]) -> tuple[Networks, Method]:
        free_memory()
        networks = self._family.load(names, self._runtime.dtype)
        method = Method(self._family, networks, None if self._tuned else ())
        if self._weights:
            method.load(self._weights)
        return networks, method

    def _conditions(self, pictures: Sequence[Picture]) -> dict[tuple[str, str | None], Batch]:
        texts = {
            "",
            *(picture.prompt for picture in pictures),
            *(picture.negative or "" for picture in pictures),
        }
        if self._tuned and self._workspace.recipe.method.changes_text:
            encoded = self._encoded_by_tuned(texts)
        else:
            encoded = cached_prompts(self._workspace, texts)
        return {(p.prompt, p.negative): conditions_for(self._family, p, encoded) for p in pictures}

    def _encoded_by_tuned(self, texts: set[str]) -> dict[str, Batch]:
        networks, _ = self._loaded(self._family.encoders)
        encoded = {}
        for text in texts:
            ids, ends = (
                torch.from_numpy(a)[None].to(self._runtime.device)
                for a in self._workspace.tokenizers.encode(text)
            )
            with self._runtime.autocast():
                encoded[text] = {
                    name: t[0] for name, t in self._family.encode_text(networks, ids, ends).items()
                }
        return encoded

    @torch.no_grad()
    def latents(
        self, pictures: Sequence[Picture], controls: ItemReader, tick: Callable[[], None]
    ) -> list[Tensor]:
        conditions = self._conditions(pictures)
        networks, method = self._loaded([self._family.denoiser])
        with self._runtime.autocast():
            drawn = []
            for picture in pictures:
                if picture.control:
                    control = image_tensor(controls.read(picture.control)["image"])
                    method.receive({"control": control[None].to(self._runtime.device)})
                drawn.append(
                    self._family.sample(networks, picture, conditions[picture.prompt, picture.negative])
                )
                if not drawn[-1].isfinite().all():
                    raise SafelightError(
                        "Sampling gave NaN, so the weights have diverged. Nothing was exported. "
                        'Lower train.learning_rate, or set train.precision to "bfloat16" or "float32".'
                    )
                tick()
                if self._workspace.stop.is_set():
                    break
        return drawn


def draw(workspace: Workspace, kind: str, space: str, orders: list[dict[str, Any]]) -> None:
    """Each order has `pictures` by their keys, whether the model is `tuned`, and perhaps a `checkpoint`."""
    cache, store = ItemCache(workspace.store, kind, space), workspace.store
    control_keys = [p["control"] for order in orders for p in order["pictures"].values() if p["control"]]
    controls = ItemReader(store, cache.survey().select(control_keys))
    total, done = sum(len(order["pictures"]) for order in orders), 0

    def tick() -> None:
        nonlocal done
        workspace.progress(done := done + 1, total)

    workspace.progress(0, total)
    for order in orders:
        weights = None
        if order["checkpoint"]:
            weights = as_exported(read_tensors(store, store.required(order["checkpoint"])), workspace.recipe)
        painter = Painter(workspace, order["tuned"], weights)
        keys = list(order["pictures"])
        for start in range(0, len(keys), _ROUND):
            part = keys[start : start + _ROUND]
            drawn = painter.latents([Picture(**order["pictures"][key]) for key in part], controls, tick)
            free_memory()
            coder = ImageCoder(workspace)
            with cache.writer() as writer:
                for key, latents in zip(part, drawn, strict=False):
                    writer.add(key, {"image": coder.decode(latents)})
            del coder
            workspace.end_if_stopped()


@torch.no_grad()
def draw_from_exports(
    workspace: Workspace, paths: dict[str, str], picture: dict[str, Any], control: str | None, out: str
) -> None:
    """The files are loaded into a stock pipeline, as their users would: one format of each part."""
    runtime, wanted = Runtime.of(workspace.recipe), Picture(**picture)
    family = family_of(workspace.model, workspace.recipe, runtime.device)
    chosen = {
        FORMATS[name].part: (FORMATS[name](family, {}), Path(path)) for name, path in reversed(paths.items())
    }
    encoded = None
    if not workspace.recipe.method.changes_text:  # then the text encoders need not stay in memory
        coder = TextCoder(workspace)
        encoded = {text: _tensors(coder.encode(text)) for text in ("", wanted.prompt, wanted.negative or "")}
        del coder
        free_memory()
    first, path = next(iter(chosen.values()))
    pipeline = first.open(path, runtime.dtype)
    for form, path in chosen.values():
        if (method := form.apply(pipeline, path)) and control:
            method.receive({"control": image_tensor(np.array(Image.open(control)))[None].to(runtime.device)})
    with runtime.autocast():
        if encoded:
            latents = family.sample(pipeline.components, wanted, conditions_for(family, wanted, encoded))
        else:
            latents = family.stock_sample(pipeline, wanted)
    del pipeline, method
    free_memory()
    Image.fromarray(ImageCoder(workspace).decode(latents)).save(out)
