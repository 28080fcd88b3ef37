"""The pictures that a recipe asks for, with the dataset filling in what it leaves open."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..configs.errors import UserError
from ..configs.quality import Prompt
from ..configs.recipe import Recipe
from ..data import images
from ..data.captions import triggered
from ..data.corpus import Example
from ..data.entries import LatentKeys
from ..store.folder import Folder
from ..store.keys import digest, key_of
from ..store.packs import ItemReader
from ..trainer.pictures import Picture
from .run import Run

DEFAULT_PROMPTS = 4


@dataclass(frozen=True)
class Row:
    """One prompt at each seed."""

    pictures: list[Picture]
    control: np.ndarray | None
    is_class: bool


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


def _examples(run: Run) -> list[Example]:
    """Held-out ones first, since they show more than recall."""
    corpus = run.corpus
    return corpus.take([*corpus.validation_rows[:16].tolist(), *corpus.training_rows[:64].tolist()])


def _own_prompts(run: Run) -> list[tuple[Prompt, Example | None]]:
    found: dict[tuple[str, str], tuple[Prompt, Example | None]] = {}
    for example in _examples(run):
        item = example.item
        text = triggered(item.caption, run.recipe.captions, item.is_class)
        found.setdefault((text, item.control), (Prompt(prompt=text, negative=item.negative or None), example))
    return list(found.values())[:DEFAULT_PROMPTS]


def rows_of(run: Run) -> list[Row]:
    recipe, settings = run.recipe, run.recipe.evaluate
    asked: list[tuple[Prompt, Example | None]] = [(prompt, None) for prompt in settings.prompts or ()]
    asked = _own_prompts(run) if settings.prompts is None else asked
    subjects = len(asked)
    if class_prompt := settings.class_prompt or (asked and recipe.prior and recipe.prior.prompt):
        asked.append((Prompt(prompt=class_prompt), None))
    rows = []
    for index, (prompt, example) in enumerate(asked):
        size, control = prompt.size or recipe.buckets.size, None
        if prompt.control:
            control = read_control(prompt.control, size, recipe, "evaluate.prompts.control")
        elif recipe.method.needs_control:
            example = example or (examples := _examples(run))[index % len(examples)]
            reader = ItemReader(run.store, run.store.table(run.result("latents"), "index.arrow"))
            control = reader.read(LatentKeys(recipe, run.digests).of(example, False)["control"])["control"]
            size = prompt.size or (example.geometry.width, example.geometry.height)
            control = images.fitted(control, size, recipe.buckets.interpolation)
        picture = Picture(
            prompt=prompt.prompt,
            negative=settings.negative if prompt.negative is None else prompt.negative,
            width=size[0],
            height=size[1],
            guidance=(settings.guidance if prompt.guidance is None else prompt.guidance) or 0,
            steps=prompt.steps or settings.steps or 1,
            seed=0,
            control=None if control is None else key_of([size, digest(control.tobytes())]),
        )
        pictures = [picture.model_copy(update={"seed": seed}) for seed in settings.seeds]
        rows.append(Row(pictures, control, is_class=index >= subjects))
    return rows
