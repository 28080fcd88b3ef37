"""Booru tags from a WD tagger: a timm model, with the names of its outputs in a table."""

from __future__ import annotations

import csv
import functools
import importlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from safetensors.torch import load_file
from torch import Tensor

from ...configs.data import LEAST_CONFIDENCE
from ...configs.errors import UserError
from ...configs.installing import install_extra
from ...data.tags import Tag, tags_entry
from ...models.scorers import TAG_LIST
from ...store.packs import Arrays, ItemCache
from ..context import WorkerContext
from ..device import device_of
from ..loaded import SCORER
from ..protocol.requests import TagImages
from .caching import fill_cache
from .vision import blaming, of_pictures

_SETTING = "autocaption.tagger"


def import_timm() -> Any:
    try:
        return importlib.import_module("timm")
    except (ImportError, RuntimeError):  # the second, from a torchvision that was built for another torch
        raise UserError(
            f"{_SETTING} needs timm, and the torchvision that goes with your torch: {install_extra('tagger')}"
        ) from None


class Tagger:
    def __init__(self, folder: str, device: torch.device) -> None:
        timm = import_timm()
        with blaming(_SETTING):
            with Path(folder, TAG_LIST).open(encoding="utf-8-sig", newline="") as file:
                self._tags = [(row["name"], int(row["category"])) for row in csv.DictReader(file)]
            model = timm.create_model(f"local-dir:{folder}")  # with `pretrained`, it might open a pickle
            if model.num_classes != len(self._tags):
                raise ValueError(f"it has {model.num_classes} outputs, and {len(self._tags)} tags")
            weights = load_file(Path(folder, "model.safetensors"))
            if missing := model.load_state_dict(weights, strict=False).missing_keys:
                raise ValueError(f"its weights lack {missing[0]}")
        self._model, self._device = model.eval().to(device), device

    def pixels(self, image: Image.Image) -> Tensor:
        """As the publisher's own app prepares them: on a white square, resized bicubically, in BGR."""
        config, side = self._model.pretrained_cfg, max(image.size)
        left, top = (side - image.width) // 2, (side - image.height) // 2
        margins = left, top, side - image.width - left, side - image.height - top
        square = ImageOps.expand(image, margins, "white")
        values = np.asarray(square.resize(config["input_size"][:0:-1], Image.Resampling.BICUBIC)) / 255
        return torch.from_numpy((values - config["mean"]) / config["std"]).float().flip(-1).movedim(-1, 0)

    @torch.no_grad()
    def confidences(self, images: Sequence[Image.Image]) -> np.ndarray:
        return (
            self._model(torch.stack(list(map(self.pixels, images))).to(self._device)).sigmoid().cpu().numpy()
        )

    def entries(self, images: Sequence[Image.Image]) -> list[Arrays]:
        return [
            tags_entry(Tag(*self._tags[i], float(row[i])) for i in np.flatnonzero(row >= LEAST_CONFIDENCE))
            for row in self.confidences(images)
        ]


def tag_images(context: WorkerContext, request: TagImages) -> None:
    load = functools.partial(Tagger, request.folder, device_of(context.recipe))
    tagger = context.loaded.get(f"{SCORER} autocaption", request.namespace, load)
    made = of_pictures(context, _SETTING, tagger.entries, request.entries, 8)
    sources = {key: entry.image for key, entry in request.entries.items()}
    fill_cache(context, ItemCache(context.store, "captions", request.namespace), made, sources)
