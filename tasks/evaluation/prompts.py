"""The samples that a recipe asks for, with the dataset filling in what it leaves open."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...configs.errors import UserError
from ...configs.quality import Prompt
from ...configs.recipe import Recipe
from ...data import images
from ...data.cache_entries import LatentKeys, PixelReader, pixels_key
from ...data.captions import triggered
from ...data.dataset import Example
from ...data.references import have_one_shape, size_of_area
from ...store.folder import Folder
from ...store.forgotten import forgotten_images
from ...store.keys import digest, key_of
from ...store.packs import ItemReader
from ...trainer.protocol.samples import SampleRequest
from ..engine.context import StageContext

DEFAULT_PROMPTS = 4


class Guide(NamedTuple):
    """A control or a reference of a sample."""

    key: str
    pixels: Callable[[], np.ndarray]
    source: str = ""
    """The digest of its file, if the prompt names one."""


@dataclass(frozen=True)
class Row:
    """One prompt at each seed."""

    samples: list[SampleRequest]
    guides: list[Guide]
    is_class: bool
    target: Callable[[], np.ndarray] | None = None
    """For a pair of the dataset: what the edit should give."""


def _image_file(location: str, recipe: Recipe, setting: str) -> bytes:
    folder, name = Folder.of_file(location)
    try:
        images.probe(data := folder.read(name), recipe.scan.max_pixels)
    except (FileNotFoundError, IsADirectoryError):
        raise UserError(f"{setting}: there is no file {location}. Check the path.") from None
    except images.BadImage as error:
        raise UserError(f"{setting}: {location} {error}.") from None
    return data


def read_control(location: str, size: tuple[int, int], recipe: Recipe, setting: str) -> np.ndarray:
    control = images.decode_map(_image_file(location, recipe, setting))
    return images.fitted(np.asarray(control), size, recipe.buckets.interpolation)


def read_reference(location: str, size: tuple[int, int] | None, recipe: Recipe, setting: str) -> np.ndarray:
    """For a sample of that size. Without one, it keeps its own shape at the area of the buckets."""
    image = images.decode_image(_image_file(location, recipe, setting), recipe.buckets.background)
    if not (size and have_one_shape(image.size, size)):
        size = size_of_area(image.size, math.prod(size or recipe.buckets.size))
    return images.fitted(np.asarray(image), size, recipe.buckets.interpolation)


def check_guides(recipe: Recipe) -> None:
    for prompt in recipe.evaluate.prompts or ():
        if prompt.control:
            read_control(prompt.control, (32, 32), recipe, "evaluate.prompts.control")
        for location in prompt.references:
            read_reference(location, (32, 32), recipe, "evaluate.prompts.references")


def _guide(pixels: np.ndarray, source: str = "") -> Guide:
    return Guide(key_of([pixels.shape[1::-1], digest(pixels.tobytes())]), lambda: pixels, source)


def _file_digest(context: StageContext, location: str, setting: str) -> str:
    found = str(context.store.digests.of_file(*Folder.of_file(location)))
    if found in forgotten_images(context.store):
        raise UserError(f"{setting}: {location} was forgotten with `safelight forget`. Choose another.")
    context.session.journal.note_read([found])
    return found


def _examples(context: StageContext) -> list[Example]:
    """Held-out ones first, since they show more than recall. An edit takes no others, if it has any."""
    dataset = context.dataset()
    if context.recipe.conditioning == "references":
        is_pair = dataset.is_pair
        held_out, trained = (rows[is_pair[rows]] for rows in (dataset.validation_rows, dataset.training_rows))
        return dataset.take((held_out if len(held_out) else trained)[:64].tolist())
    return dataset.take([*dataset.validation_rows[:16].tolist(), *dataset.training_rows[:64].tolist()])


def _own_prompts(context: StageContext) -> list[tuple[Prompt, Example | None]]:
    found: dict[tuple[str, str], tuple[Prompt, Example | None]] = {}
    for example in _examples(context):
        item = example.item
        text = triggered(item.caption, context.recipe.captions, item.is_class)
        prompt = Prompt(prompt=text, negative=item.negative or None)
        found.setdefault((text, item.control + item.references), (prompt, example))
    return list(found.values())[:DEFAULT_PROMPTS]


def _control(context: StageContext, prompt: Prompt, example: Example) -> Guide:
    recipe, setting = context.recipe, "evaluate.prompts.control"
    if prompt.control:
        pixels = read_control(prompt.control, prompt.size or recipe.buckets.size, recipe, setting)
        return _guide(pixels, _file_digest(context, prompt.control, setting))
    reader = ItemReader(context.store, context.store.table(context.result("latents"), "index.arrow"))
    pixels = reader.read(LatentKeys(recipe, context.digests).of(example, False)["control"])["control"]
    return _guide(images.fitted(pixels, prompt.size or example.geometry[-2:], recipe.buckets.interpolation))


def _row(context: StageContext, prompt: Prompt, example: Example | None, is_own: bool, is_class: bool) -> Row:
    """`example` lends its images to a prompt that needs some, and names none. `is_own`: it is its caption."""
    recipe, settings = context.recipe, context.recipe.evaluate
    guides, size, target = [], recipe.buckets.size, None
    if prompt.references:
        setting = "evaluate.prompts.references"
        for location in prompt.references:
            pixels = read_reference(location, prompt.size, recipe, setting)
            guides.append(_guide(pixels, _file_digest(context, location, setting)))
        size = guides[0].pixels().shape[1::-1]
    elif example and recipe.conditioning == "control":
        guides = [_control(context, prompt, example)]
        size = guides[0].pixels().shape[1::-1]
    elif example and example.item.references:
        reader = PixelReader(recipe, context.sources(), context.model.vae_scale_factor)
        read = functools.cache(reader.of)  # only once they are needed, which a plan never does
        guides = [
            Guide(pixels_key(recipe, e, False), functools.partial(read, e)) for e in example.references()
        ]
        size, target = example.geometry[-2:], functools.partial(read, example) if is_own else None
    (width, height), keys = prompt.size or size, tuple(guide.key for guide in guides)
    is_control = recipe.conditioning == "control"
    sample = SampleRequest(
        prompt=prompt.prompt,
        negative=settings.negative if prompt.negative is None else prompt.negative,
        width=width,
        height=height,
        guidance=(settings.guidance if prompt.guidance is None else prompt.guidance) or 0,
        steps=prompt.steps or settings.steps or 1,
        seed=0,
        control=keys[0] if is_control else None,
        references=() if is_control else keys,
    )
    return Row(
        [sample.model_copy(update={"seed": seed}) for seed in settings.seeds], guides, is_class, target
    )


def rows_of(context: StageContext) -> list[Row]:
    recipe, settings = context.recipe, context.recipe.evaluate
    asked: list[tuple[Prompt, Example | None]] = [(prompt, None) for prompt in settings.prompts or ()]
    if settings.prompts is None or (asked and recipe.conditioning == "references"):  # the verdict needs pairs
        asked += _own_prompts(context)
    subjects = len(asked)
    if class_prompt := settings.class_prompt or (asked and recipe.prior and recipe.prior.prompt):
        asked.append((Prompt(prompt=class_prompt), None))
    lenders = _examples(context) if recipe.conditioning else []
    lent = itertools.cycle(lenders) if lenders else itertools.repeat(None)
    return [
        _row(context, prompt, own or other, own is not None, n >= subjects)
        for n, ((prompt, own), other) in enumerate(zip(asked, lent, strict=False))
    ]
