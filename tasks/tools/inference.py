"""One image from a recipe's exported files. It needs neither the store nor the dataset."""

from __future__ import annotations

import contextlib
import tempfile
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from ...configs.errors import UserError
from ...configs.locations import absolute
from ...configs.method import export_path
from ...configs.recipe import Recipe
from ...models.defaults import with_defaults
from ...models.files.weights import on_this_machine
from ...models.sources import find_model
from ...store.folder import Folder
from ...trainer.sampling.requests import SampleRequest
from ...trainer.worker.requests import Event, GenerateFromExports, Job, Note
from ..engine.outcomes import Observer
from ..evaluation.prompts import read_control
from ..workers.process import WorkerProcess


class _Downloads(NamedTuple):
    observer: Observer

    def note(self, message: str) -> None:
        self.observer.note("sample", message)

    def downloading(self, name: str, done: int, total: int) -> None:
        self.observer.downloading("sample", name, done, total)


def generate_image(
    recipe: Recipe,
    observer: Observer,
    prompt: str,
    negative: str | None,
    control: str | None,
    seed: int,
    out: Path,
) -> None:
    if out.suffix.lower() not in (".png", ".jpg", ".jpeg", ".webp") or out.is_dir():
        raise UserError(f"--out: {out} should end in .png, .jpg or .webp.")
    if bool(control) != recipe.method.needs_control:
        raise UserError("--control is for LLLite; remove it." if control else "LLLite needs --control IMAGE.")
    recipe = with_defaults(recipe, find_model(recipe.model))
    paths: dict[str, str] = {}
    for name in recipe.export.formats:
        location = Folder(recipe.export.to).location(export_path(name, recipe.name, recipe.method))
        if not Folder(location).exists():
            raise UserError(f"{location} does not exist. Run the recipe first.")
        paths[name] = str(on_this_machine(location, "export.to"))
    width, height = recipe.buckets.size
    settings = recipe.evaluate
    sample = SampleRequest(
        prompt=prompt,
        negative=settings.negative if negative is None else negative,
        width=width,
        height=height,
        guidance=settings.guidance or 0,
        steps=settings.steps or 1,
        seed=seed,
    )

    def hear(event: Event) -> None:
        if isinstance(event, Note):
            observer.note("sample", event.message)

    with tempfile.TemporaryDirectory() as scratch, contextlib.closing(WorkerProcess()) as worker:
        given, generated = Path(scratch, "control.png"), Path(scratch, "picture.png")
        if control:
            Image.fromarray(read_control(absolute(control), (width, height), recipe, "--control")).save(given)
        model = find_model(recipe.model, _Downloads(observer))
        request = GenerateFromExports(paths, sample, str(given) if control else None, str(generated))
        worker.call(request, Job(recipe=recipe, model=model.for_samples), hear)
        out.parent.mkdir(parents=True, exist_ok=True)
        with Image.open(generated) as image:
            image.save(out, quality=95)
