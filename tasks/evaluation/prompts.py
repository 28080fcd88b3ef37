"""The samples that a recipe asks for, with the dataset filling in what it leaves open."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ...configs.errors import UserError
from ...configs.quality import Prompt
from ...configs.recipe import Recipe
from ...data import images
from ...data.cache_entries import LatentKeys
from ...data.captions import triggered
from ...data.dataset import Example
from ...store.folder import Folder
from ...store.forgotten import forgotten_images
from ...store.keys import digest, key_of
from ...store.packs import ItemReader
from ...trainer.protocol.samples import SampleRequest
from ..engine.context import StageContext

DEFAULT_PROMPTS = 4


@dataclass(frozen=True)
class Row:
    """One prompt at each seed."""

    samples: list[SampleRequest]
    control: np.ndarray | None
    is_class: bool
    source: str
    """The digest of the control's file, if the prompt names one."""


def read_control(location: str, size: tuple[int, int], recipe: Recipe, setting: str) -> np.ndarray:
    folder, name = Folder.of_file(location)
    try:
        images.probe(data := folder.read(name), recipe.scan.max_pixels)
    except (FileNotFoundError, IsADirectoryError):
        raise UserError(f"{setting}: there is no file {location}. Check the path.") from None
    except images.BadImage as error:
        raise UserError(f"{setting}: {location} {error}.") from None
    return images.fitted(np.asarray(images.decode_map(data)), size, recipe.buckets.interpolation)


def check_controls(recipe: Recipe) -> None:
    for prompt in recipe.evaluate.prompts or ():
        if prompt.control:
            read_control(prompt.control, (32, 32), recipe, "evaluate.prompts.control")


def _control_digest(context: StageContext, location: str) -> str:
    found = str(context.store.digests.of_file(*Folder.of_file(location)))
    if found in forgotten_images(context.store):
        raise UserError(
            f"evaluate.prompts.control: {location} was forgotten with `safelight forget`. Choose another."
        )
    context.session.journal.note_read([found])
    return found


def _examples(context: StageContext) -> list[Example]:
    """Held-out ones first, since they show more than recall."""
    dataset = context.dataset()
    return dataset.take([*dataset.validation_rows[:16].tolist(), *dataset.training_rows[:64].tolist()])


def _own_prompts(context: StageContext) -> list[tuple[Prompt, Example | None]]:
    found: dict[tuple[str, str], tuple[Prompt, Example | None]] = {}
    for example in _examples(context):
        item = example.item
        text = triggered(item.caption, context.recipe.captions, item.is_class)
        found.setdefault((text, item.control), (Prompt(prompt=text, negative=item.negative or None), example))
    return list(found.values())[:DEFAULT_PROMPTS]


def rows_of(context: StageContext) -> list[Row]:
    recipe, settings = context.recipe, context.recipe.evaluate
    asked: list[tuple[Prompt, Example | None]] = [(prompt, None) for prompt in settings.prompts or ()]
    asked = _own_prompts(context) if settings.prompts is None else asked
    subjects = len(asked)
    if class_prompt := settings.class_prompt or (asked and recipe.prior and recipe.prior.prompt):
        asked.append((Prompt(prompt=class_prompt), None))
    rows = []
    for index, (prompt, example) in enumerate(asked):
        size, control, source = prompt.size or recipe.buckets.size, None, ""
        if prompt.control:
            control = read_control(prompt.control, size, recipe, "evaluate.prompts.control")
            source = _control_digest(context, prompt.control)
        elif recipe.method.needs_control:
            example = example or (examples := _examples(context))[index % len(examples)]
            reader = ItemReader(context.store, context.store.table(context.result("latents"), "index.arrow"))
            control = reader.read(LatentKeys(recipe, context.digests).of(example, False)["control"])[
                "control"
            ]
            size = prompt.size or (example.geometry.width, example.geometry.height)
            control = images.fitted(control, size, recipe.buckets.interpolation)
        sample = SampleRequest(
            prompt=prompt.prompt,
            negative=settings.negative if prompt.negative is None else prompt.negative,
            width=size[0],
            height=size[1],
            guidance=(settings.guidance if prompt.guidance is None else prompt.guidance) or 0,
            steps=prompt.steps or settings.steps or 1,
            seed=0,
            control=None if control is None else key_of([size, digest(control.tobytes())]),
        )
        samples = [sample.model_copy(update={"seed": seed}) for seed in settings.seeds]
        rows.append(Row(samples, control, index >= subjects, source))
    return rows
