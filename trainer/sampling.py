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
from ..store.packs import ItemCache, ItemReader
from .checkpoints import read_tensors
from .encoders import ImageCoder, image_tensor
from .families import family_of
from .families.base import Batch, Networks
from .formats import FORMATS, as_exported
from .job import Workspace
from .methods import Method
from .pictures import Picture
from .runtime import Runtime, free_memory

_ROUND = 64  # pictures between two loads of the models, and the most that an interruption loses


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
        networks, _ = self._loaded(self._family.encoders)
        tokenizers, found = self._workspace.tokenizers, {}
        for prompt, negative in {(picture.prompt, picture.negative) for picture in pictures}:
            texts = (negative or "", prompt)
            tokens = [tokenizers.encode(text, at_least=max(map(tokenizers.chunks, texts))) for text in texts]
            ids, ends = (
                torch.stack([torch.from_numpy(t[n]) for t in tokens]).to(self._runtime.device) for n in (0, 1)
            )
            found[prompt, negative] = conditions = self._family.encode_text(networks, ids, ends)
            if negative is None and self._workspace.model.zeroes_negative:
                for tensor in conditions.values():
                    tensor[0] = 0
        return found

    @torch.no_grad()
    def latents(
        self, pictures: Sequence[Picture], controls: ItemReader, tick: Callable[[], None]
    ) -> list[Tensor]:
        with self._runtime.autocast():
            conditions = self._conditions(pictures)
            networks, method = self._loaded([self._family.denoiser])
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
    """With the stock pipeline, as the files' users would. One format of each part is loaded."""
    runtime, wanted = Runtime.of(workspace.recipe), Picture(**picture)
    family = family_of(workspace.model, workspace.recipe, runtime.device)
    chosen = {
        FORMATS[name].part: (FORMATS[name](family, {}), Path(path)) for name, path in reversed(paths.items())
    }
    first, path = next(iter(chosen.values()))
    pipeline = first.open(path, runtime.dtype)
    for form, path in chosen.values():
        if (method := form.apply(pipeline, path)) and control:
            method.receive({"control": image_tensor(np.array(Image.open(control)))[None].to(runtime.device)})
    with runtime.autocast():
        latents = family.stock_sample(pipeline, wanted)
    del pipeline, method
    free_memory()
    Image.fromarray(ImageCoder(workspace).decode(latents)).save(out)
