"""The entries of the latent and text caches: their keys, and the pixels that go into them."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from PIL import Image

from ..configs.data import ALPHA
from ..configs.errors import Stale
from ..configs.locations import is_url
from ..configs.recipe import Recipe
from ..models.info import BaseModelInfo
from ..models.text import TextInput, tokenizer_digest
from ..store.keys import digest, key_of
from ..store.tables import rows_of
from . import images
from .curation import masks
from .dataset import Example
from .items import Item
from .readers.source import Blob, Source

LATENTS_VERSION = 1
TEXT_VERSION = 1
_SHOWN_SIDE = 1024


def entry_keys(namespace: str, example: Example, flip: bool) -> dict[str, str]:
    """The key of the image's entry, and of its control's and mask's if it has them."""
    item, geometry = example
    sources = {"image": item.image}
    if item.control:
        sources["control"] = f'{item.control}","{item.control_orientation}'
    if item.mask == ALPHA:
        sources["mask"] = f'{ALPHA}","{item.image}'
    elif item.mask:
        sources["mask"] = f'{item.mask}","{item.mask_orientation}'
    # Canonical JSON, spelt out: the encoder would take a second for each 100,000 images of a plan.
    rest = "[{},{},{},{},{},{}],{}]".format(*geometry, "true" if flip else "false")
    return {
        role: digest(f'["{namespace}","{role}",["{source}"],{rest}'.encode())
        for role, source in sources.items()
    }


def pixels_key(recipe: Recipe, example: Example, flip: bool) -> str:
    """The identity of an image as it is cropped, whichever model looks at it."""
    rules = f"{images.VERSION} {recipe.buckets.interpolation} {recipe.buckets.background.lower()}"
    return entry_keys(rules, example, flip)["image"]


class LatentKeys:
    def __init__(self, recipe: Recipe, digests: Mapping[str, str]) -> None:
        """`digests` are those of the model's components."""
        self.flips = (False, True) if recipe.buckets.flip else (False,)
        self.rules: dict[str, Any] = {
            "version": LATENTS_VERSION,
            "decoding": images.VERSION,
            "interpolation": recipe.buckets.interpolation,
            "background": recipe.buckets.background.lower(),
            "VAE": digests["vae"] if recipe.cache.latents else None,
            "precision": recipe.cache.precision if recipe.cache.latents else None,
        }
        self.namespace = key_of(self.rules)

    def of(self, example: Example, flip: bool) -> dict[str, str]:
        return entry_keys(self.namespace, example, flip)


class TextKeys:
    def __init__(self, recipe: Recipe, model: BaseModelInfo, digests: Mapping[str, str]) -> None:
        self._spec, self._recipe = model.family.text(model, recipe), recipe
        encoders = model.family.encoders
        self.rules: dict[str, Any] = {
            "version": TEXT_VERSION,
            "family": model.family_name,
            "text encoders": [digests[name] for name in encoders],
            "tokenizers": [tokenizer_digest(model.tokenizer_folder(name)) for name in encoders],
            "clip_skip": recipe.captions.clip_skip or 1,
            **self._spec.rules,
            "precision": recipe.cache.precision,
            **model.family.text_quantization(recipe),
        }
        self.namespace = key_of(self.rules)

    def of(self, text: str, images: Sequence[str] = ()) -> str:
        """It takes the fields of a `TextInput`."""
        return key_of([self.namespace, text, self._spec.length_key(text), *images])

    def input_of(self, text: str, example: Example, flip: bool) -> TextInput:
        """What the text encoder is given for that caption of the example."""
        seen = example.references() if self._spec.sees_references else []
        return self._spec.input(text, [pixels_key(self._recipe, each, flip) for each in seen])


def scanned_bytes(source: Source, blob_text: str, expected: str) -> bytes:
    """Read a blob, and make sure that its bytes are the ones the scan saw."""
    blob = Blob.decode(blob_text)
    try:
        if digest(data := source.read(blob)) == expected:
            return data
    except (FileNotFoundError, ValueError):
        pass
    file = (source.zip_member(blob) or [blob.file])[0]
    raise Stale(f"{blob.file} has changed since it was scanned", source.location(blob._replace(file=file)))


class ScannedImage(NamedTuple):
    """An item's whole image, for a vision model to look at."""

    dataset: int
    path: str
    image: str
    image_blob: str

    def picture(self, sources: Sequence[Source]) -> Image.Image:
        data = scanned_bytes(sources[self.dataset], self.image_blob, self.image)
        with images.room_to_decode(data):
            image = images.decode_image(data, "#ffffff")
            image.thumbnail((_SHOWN_SIDE, _SHOWN_SIDE), Image.Resampling.LANCZOS)
        return image


def scanned_images(items: pa.Table) -> Iterator[ScannedImage]:
    return itertools.starmap(ScannedImage, rows_of(items, ScannedImage._fields))


class PixelReader:
    """Reads examples from their datasets, cropped to their buckets."""

    def __init__(self, recipe: Recipe, sources: Sequence[Source], vae_scale_factor: int) -> None:
        self._buckets, self._sources, self._vae_scale_factor = recipe.buckets, sources, vae_scale_factor

    @property
    def are_local(self) -> bool:
        return not any(is_url(source.dataset.images or source.dataset.path) for source in self._sources)

    def _bytes(self, example: Example, blob_text: str, expected: str) -> bytes:
        return scanned_bytes(self._sources[example.item.dataset], blob_text, expected)

    def _decoded(self, data: bytes, item: Item, role: str) -> Image.Image:
        if role == "image":
            return images.decode_image(data, self._buckets.background)
        if role == "control":
            return images.decode_map(data, item.control_orientation)
        if item.mask == ALPHA:
            return images.decode_alpha(data)
        return images.decode_map(data, item.mask_orientation).getchannel("R")

    def of(self, example: Example, role: str = "image", flip: bool = False) -> np.ndarray:
        """An image or control as uint8 [H, W, 3], or a mask as weights [1, h, w] at the latents' size."""
        item, geometry = example
        own = "image" if role == "mask" and item.mask == ALPHA else role
        if role == "mask" and item.mask_blob.startswith(masks.GENERATED):
            data = images.png_bytes(masks.loss_weights(item.mask_blob))
        else:
            data = self._bytes(example, getattr(item, f"{own}_blob"), getattr(item, own))
        with images.room_to_decode(data):
            interpolation = "area" if role == "mask" else self._buckets.interpolation
            pixels = images.cropped(self._decoded(data, item, role), geometry, interpolation, flip)
        if role != "mask":
            return pixels
        weights = pixels / 255
        n = self._vae_scale_factor
        blocks = weights.reshape(1, geometry.height // n, n, geometry.width // n, n)
        return blocks.mean(axis=(2, 4)).astype(np.float32)
