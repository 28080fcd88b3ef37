"""Filling the cache of the mask stage: first each image's features, and from those the outlines."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

import numpy as np
import torch
import transformers
from PIL import Image

from ...data.curation import masks, outlines
from ...store.packs import Arrays, ItemCache, ItemReader
from ..context import WorkerContext
from ..device import device_of
from ..loaded import SCORER
from ..protocol.requests import EncodeForMasks, OutlineEntry, OutlineSubjects
from ..timeline import timed
from .caching import fill_cache
from .vision import LOCAL_ONLY, blaming, load_pretrained, of_pictures

_PATCHES = 32  # along each side: 448 pixels
_IMAGES_A_PACK = 16  # each has cost seconds


class PatchEncoder:
    """DINOv2."""

    @timed("loading")
    def __init__(self, folder: str, device: torch.device) -> None:
        with blaming("automask.subject_model"):
            self._model = load_pretrained(folder, device)
            self._processor = transformers.AutoImageProcessor.from_pretrained(folder, **LOCAL_ONLY)

    @torch.no_grad()
    def tokens(self, images: Sequence[Image.Image]) -> np.ndarray:
        """The class token and the patches of each whole image, which is squeezed into a square."""
        side = _PATCHES * self._model.config.patch_size
        squares = [image.resize((side, side), Image.Resampling.BICUBIC) for image in images]
        inputs = self._processor(images=squares, do_resize=False, do_center_crop=False, return_tensors="pt")
        states = self._model(**inputs.to(self._model.device)).last_hidden_state
        return torch.cat([states[:, :1], states[:, -(_PATCHES**2) :]], 1).half().cpu().numpy()  # no registers


class Segmenter:
    """Segment Anything."""

    @timed("loading")
    def __init__(self, folder: str, device: torch.device) -> None:
        with blaming("automask.model"):
            self._model = load_pretrained(folder, device)
            self._processor = transformers.AutoImageProcessor.from_pretrained(folder, **LOCAL_ONLY)

    @torch.no_grad()
    def embeddings(self, images: Sequence[Image.Image]) -> np.ndarray:
        pixels = self._processor(images=list(images), return_tensors="pt")["pixel_values"]
        return self._model.get_image_embeddings(pixels.to(self._model.device)).half().cpu().numpy()

    @torch.no_grad()
    def candidates(self, embedding: np.ndarray, box: Sequence[int], size: tuple[int, int]) -> np.ndarray:
        """Its three outlines for a box. Both are in pixels of `size`, whose longer side is `masks.SIDE`."""
        device, scale = self._model.device, self._model.config.vision_config.image_size / masks.SIDE
        logits = self._model(
            image_embeddings=torch.from_numpy(embedding)[None].to(device, torch.float32),
            input_boxes=torch.tensor([[box]], dtype=torch.float32, device=device) * scale,
        ).pred_masks[0]
        square = torch.nn.functional.interpolate(logits, (masks.SIDE, masks.SIDE), mode="bilinear")[0]
        return (square[:, : size[1], : size[0]] > 0).cpu().numpy()  # it pads at the right and the bottom


def _segmenter(context: WorkerContext, folder: str, namespace: str) -> Segmenter:
    load = functools.partial(Segmenter, folder, device_of(context.recipe))
    return context.loaded.get(f"{SCORER} automask.model", namespace, load)


def encode_for_masks(context: WorkerContext, request: EncodeForMasks) -> None:
    segmenter = _segmenter(context, request.folder, request.namespace)
    load = functools.partial(PatchEncoder, request.subject_folder, device_of(context.recipe))
    encoder = context.loaded.get(f"{SCORER} automask.subject_model", request.namespace, load)

    def features(images: Sequence[Image.Image]) -> list[Arrays]:
        pairs = zip(encoder.tokens(images), segmenter.embeddings(images), strict=True)
        return [{"tokens": tokens, "embedding": embedding} for tokens, embedding in pairs]

    made = of_pictures(context, "automask.model", features, request.entries, 4)
    sources = {key: entry.image for key, entry in request.entries.items()}
    fill_cache(context, ItemCache(context.store, "mask", request.namespace), made, sources, _IMAGES_A_PACK)


def outline_of(
    segmenter: Segmenter, features: Arrays, others: Sequence[np.ndarray], size: tuple[int, int]
) -> np.ndarray:
    """`others` are the tokens of the images that it is compared with. Raises `Doubtful`."""
    width, height = (max(1, round(side * masks.SIDE / max(size))) for side in size)
    region = outlines.rough_region(outlines.subject_scores(features["tokens"], others), (width, height))
    candidates = segmenter.candidates(features["embedding"], outlines.box_around(region), (width, height))
    return outlines.chosen_outline(candidates, region)


def outline_subjects(context: WorkerContext, request: OutlineSubjects) -> None:
    segmenter = _segmenter(context, request.folder, request.namespace)
    cache = ItemCache(context.store, "mask", request.namespace)
    wanted = {image for entry in request.entries.values() for image in (entry.image, *entry.others)}
    reader = ItemReader(context.store, cache.index().select(wanted))
    tokens = functools.lru_cache(32)(lambda image: reader.read(image)["tokens"])

    def entry_of(entry: OutlineEntry) -> Arrays:
        try:
            outline = outline_of(
                segmenter, reader.read(entry.image), list(map(tokens, entry.others)), entry.size
            )
        except outlines.Doubtful as why:
            return {"doubt": np.frombuffer(str(why).encode(), np.uint8)}
        return {"png": np.frombuffer(masks.outline_png(outline), np.uint8)}

    made: Iterator[tuple[str, Arrays]] = ((key, entry_of(entry)) for key, entry in request.entries.items())
    fill_cache(context, cache, made, {key: entry.image for key, entry in request.entries.items()})
