"""One image from a recipe's exported files, which needs no store, or a grid from its checkpoints."""

from __future__ import annotations

import contextlib
import math
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from ...configs.errors import UserError, some
from ...configs.locations import absolute
from ...configs.method import export_path
from ...configs.recipe import Recipe
from ...data.grids import image_grid
from ...models.defaults import with_defaults
from ...models.files.weights import component_digest, on_this_machine
from ...models.sources import find_model
from ...store.folder import Folder
from ...store.journal import Journal
from ...store.keys import changes
from ...store.promotions import Promotions, history_name
from ...store.results import Store
from ...trainer.sampling.requests import SampleRequest
from ...trainer.worker.requests import Event, GenerateFromExports, GenerateGrid, Job, Note, Progress
from ..engine.outcomes import Observer
from ..evaluation.prompts import read_control
from ..publish import Publisher
from ..workers.process import WorkerProcess

_MOST_CELLS = 16
_SHAPING = ("kind", "rank", "alpha", "targets", "conv", "text_encoders", "control_dim")


class _Downloads(NamedTuple):
    observer: Observer

    def note(self, message: str) -> None:
        self.observer.note("sample", message)

    def downloading(self, name: str, done: int, total: int) -> None:
        self.observer.downloading("sample", name, done, total)


class Wish(NamedTuple):
    """The options of `sample`."""

    prompts: list[str]
    negative: str | None
    control: str | None
    seed: int
    checkpoints: str | None
    strengths: str | None


def _exported_files(recipe: Recipe) -> dict[str, str]:
    paths: dict[str, str] = {}
    embeddings = (
        Publisher(recipe, Store(recipe.store), print).embeddings_folder() if recipe.method.tokens else ""
    )
    for name in recipe.export.formats:
        location = Folder(recipe.export.to).location(
            export_path(name, recipe.name, recipe.method, embeddings)
        )
        if not Folder(location).exists():
            raise UserError(f"{location} does not exist. Run the recipe first.")
        paths[name] = str(on_this_machine(location, "export.to"))
    return paths


def _numbers(text: str, kind: type, option: str, example: str) -> list:
    try:
        numbers = list(dict.fromkeys(map(kind, text.replace(",", " ").split())))
    except ValueError:
        numbers = []
    if not (0 < len(numbers) <= _MOST_CELLS and all(map(math.isfinite, numbers))):
        raise UserError(f"{option}: give up to {_MOST_CELLS} numbers with commas between, such as {example}.")
    return numbers


def _checkpoints(recipe: Recipe, store: Store, wish: str | None, observer: Observer) -> dict[int, str]:
    """The manifests, by step. They are of the last finished training; by default, its published one."""
    history = history_name(store, recipe)
    entries = [stages["train"] for stages in Journal(store, history).earlier() if "train" in stages]
    if not (train := next(filter(None, (store.latest("train", entry["key"]) for entry in entries)), None)):
        raise UserError(f"{recipe.name} has no checkpoints in {recipe.store}. Run the recipe first.")
    if train.key != entries[0]["key"]:
        observer.note(
            "sample", "The last training has not finished, so these checkpoints are of an earlier one."
        )
    trained, own = (
        {name: method.get(name) for name in _SHAPING}
        for method in (train.inputs["method"], recipe.method.keyed())
    )
    if changed := changes(trained, own):
        raise UserError(f"[method] has changed since the last training ({some(changed, 3)}). Run the recipe.")
    kept = {checkpoint["step"]: checkpoint["manifest"] for checkpoint in train.info["checkpoints"]}
    if wish is None:
        published = Promotions(store, history).current
        steps = [published["step"] if published and published["checkpoint"] in kept.values() else max(kept)]
    else:
        steps = list(kept) if wish == "all" else _numbers(wish, int, "--checkpoint", "200,400, or all")
    if lacking := [step for step in steps if step not in kept]:
        raise UserError(
            f"--checkpoint: step {lacking[0]} is not kept. Choose from {', '.join(map(str, kept))}."
        )
    return {step: kept[step] for step in steps}


def _grid(folder: str, steps: list[int], strengths: list[float], prompt: str) -> np.ndarray:
    cells = [
        [np.array(Image.open(Path(folder, f"{row}-{column}.png"))) for column in range(len(strengths))]
        for row in range(len(steps))
    ]
    labels = [[f"step {step} at {strength:g}" for strength in strengths] for step in steps]
    if len(strengths) == 1:  # then the steps go across
        cells, labels = [[row[0] for row in cells]], [[row[0] for row in labels]]
    return image_grid(cells, max(128, *cells[0][0].shape), title=prompt, labels=labels)


def generate_image(recipe: Recipe, observer: Observer, wish: Wish, out: Path) -> None:
    if out.suffix.lower() not in (".png", ".jpg", ".jpeg", ".webp") or out.is_dir():
        raise UserError(f"--out: {out} should end in .png, .jpg or .webp.")
    if bool(wish.control) != recipe.method.needs_control:
        raise UserError(
            "--control is for LLLite; remove it." if wish.control else "LLLite needs --control IMAGE."
        )
    strengths = [1.0] if wish.strengths is None else _numbers(wish.strengths, float, "--strength", "0.6,1")
    if strengths != [1] and not {"lora", "lllite"} & set(recipe.method.parts):
        raise UserError(f"--strength: {recipe.method.kind} has no strength. Remove it.")
    recipe, is_grid = (
        with_defaults(recipe, find_model(recipe.model)),
        (wish.checkpoints, wish.strengths) != (None, None),
    )
    checkpoints = _checkpoints(recipe, Store(recipe.store), wish.checkpoints, observer) if is_grid else {}
    paths, settings = {} if is_grid else _exported_files(recipe), recipe.evaluate
    width, height = recipe.buckets.size
    sample = SampleRequest(
        prompt="",
        negative=settings.negative if wish.negative is None else wish.negative,
        width=width,
        height=height,
        guidance=settings.guidance or 0,
        steps=settings.steps or 1,
        seed=wish.seed,
    )

    def hear(event: Event) -> None:
        if isinstance(event, Note):
            observer.note("sample", event.message)
        elif isinstance(event, Progress):
            observer.progress("sample", event.done, event.total)

    with tempfile.TemporaryDirectory() as scratch, contextlib.closing(WorkerProcess()) as worker:
        control, generated = wish.control and str(Path(scratch, "control.png")), Path(scratch, "picture.png")
        if wish.control and control:
            Image.fromarray(read_control(absolute(wish.control), (width, height), recipe, "--control")).save(
                control
            )
        model = find_model(recipe.model, _Downloads(observer)).for_samples
        known = Store(recipe.store).digests if is_grid else None
        digests = (
            {name: component_digest(part, known) for name, part in model.components.items()} if known else {}
        )
        job, pictures = Job(recipe=recipe, model=model, digests=digests), []
        for prompt in wish.prompts:
            own = sample.model_copy(update={"prompt": prompt})
            if is_grid:
                worker.call(
                    GenerateGrid(list(checkpoints.values()), strengths, own, control, scratch), job, hear
                )
                pictures.append(_grid(scratch, list(checkpoints), strengths, prompt))
            else:
                worker.call(GenerateFromExports(paths, own, control, str(generated)), job, hear)
                pictures.append(np.array(Image.open(generated)))
    out.parent.mkdir(parents=True, exist_ok=True)
    if is_grid or len(pictures) == 1:
        Image.fromarray(np.concatenate(pictures)).save(out, quality=95)
    else:
        Image.fromarray(image_grid([pictures], max(128, width, height), labels=[wish.prompts])).save(
            out, quality=95
        )
