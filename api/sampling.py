"""Generating pictures with a recipe's published files, which needs no store, or with a run's checkpoints."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from ..configs import Recipe, UserError
from ..configs.data import MOST_REFERENCES
from ..configs.loading import Overrides, RecipeSource
from ..configs.locations import absolute
from ..configs.method import export_path
from ..data.grids import image_grid
from ..data.images import png_bytes
from ..models.defaults import size_multiple, with_defaults
from ..models.files.headers import read_header
from ..models.files.weights import component_digest, on_this_machine
from ..models.info import BaseModelInfo
from ..models.sources import find_model
from ..store.events import Listener, ignore
from ..store.folder import Folder
from ..store.keys import digest
from ..store.promotions import Promotions
from ..store.results import Result, Store
from ..tasks.evaluation.prompts import read_control, read_reference
from ..tasks.publish import Publisher
from ..tasks.workers.process import WorkerProcess
from ..trainer.protocol.requests import GenerateFromExports, GenerateGrid, Job
from ..trainer.protocol.samples import SampleRequest
from .checkpoints import check_fits, chosen_checkpoints, recipe_of, run_with_checkpoints
from .opening import Reporter, opened
from .png_parameters import parameters
from .run import StoredRun, stored_runs

_MOST_PICTURES = 1024


@dataclass(frozen=True)
class Picture:
    file: str
    prompt: str
    seed: int
    checkpoint: int | None
    """None for the published files."""
    strength: float


@dataclass(frozen=True)
class Samples:
    picture: str
    """The one picture, or a grid of several."""
    pictures: list[Picture]
    notes: list[str]


def sample(
    recipe: RecipeSource,
    prompts: str | Sequence[str],
    out: str | os.PathLike[str],
    *,
    seeds: Sequence[int] = (0,),
    negative: str | None = None,
    size: tuple[int, int] | None = None,
    steps: int | None = None,
    guidance: float | None = None,
    control: str | os.PathLike[str] | None = None,
    references: Sequence[str | os.PathLike[str]] = (),
    checkpoints: Sequence[int] | Literal["all"] | None = None,
    strengths: Sequence[float] | None = None,
    run: str | None = None,
    set: Overrides = (),
    listener: Listener = ignore,
) -> Samples:
    """Generate each prompt at each seed, with one load of the model.

    It uses the published files, or with `checkpoints`, `strengths` or a `run`'s id, that run's checkpoints.
    One picture is written to `out`. Several give a grid there, and a file each beside it.
    """
    path, reporter = Path(out).absolute(), Reporter(listener, "sample")
    prompts = [prompts] if isinstance(prompts, str) else list(dict.fromkeys(prompts))
    if path.suffix.lower() not in (".png", ".jpg", ".jpeg", ".webp") or path.is_dir():
        raise UserError(f"--out: {out} should end in .png, .jpg or .webp.")
    _check_numbers(prompts, seeds, steps, guidance, strengths)
    with opened(recipe, set) as given, tempfile.TemporaryDirectory() as scratch:
        now = with_defaults(given, find_model(given.model))
        wants_checkpoints = (checkpoints, strengths, run) != (None, None, None)
        files = {} if wants_checkpoints else _published_files(now, reporter)
        source = None if files else run_with_checkpoints(given, run, reporter)
        chosen = _chosen(source, checkpoints) if source else {}
        own = recipe_of(source) if source else given
        own = with_defaults(own, described := find_model(own.model))
        strengths = list(strengths or [1.0])
        _check_method(own, bool(control), strengths)
        if not (files or wants_checkpoints):
            reporter.note(f"Nothing is published yet, so this uses the checkpoint of step {max(chosen):,}.")
        size = size and _checked_size(size, size_multiple(own, described))
        edited = _references(own, described, references, size)
        width, height = size = size or (edited[0].shape[1::-1] if edited else now.buckets.size)
        control_file = None
        if control:
            pixels = read_control(absolute(os.fspath(control)), size, own, "--control")
            control_file = saved_guide(pixels, scratch)
        reference_files = tuple(saved_guide(pixels, scratch) for pixels in edited)
        requests = [
            SampleRequest(
                prompt=prompt,
                negative=own.evaluate.negative if negative is None else negative,
                width=width,
                height=height,
                guidance=(own.evaluate.guidance or 0) if guidance is None else guidance,
                steps=steps or own.evaluate.steps or 1,
                seed=seed,
                control=control_file,
                references=reference_files,
            )
            for prompt in prompts
            for seed in dict.fromkeys(seeds)
        ]
        rows: list[int | None] = [*chosen] if chosen else [None]
        cells = list(itertools.product(rows, strengths, requests))
        if len(cells) > _MOST_PICTURES:
            raise UserError(f"That would be {len(cells):,} pictures. Ask for {_MOST_PICTURES:,} at most.")
        model = find_model(own.model, reporter)
        job, manifests = _job(own, model, source), [checkpoint.manifest for checkpoint in chosen.values()]
        with contextlib.closing(WorkerProcess()) as worker:
            if source:
                worker.call(GenerateGrid(manifests, strengths, requests, scratch), job, reporter)
            else:
                worker.call(GenerateFromExports(files, requests, scratch), job, reporter)
        pictures = _write(cells, Path(scratch), path, job.model.label, _lora_hash(own, files))
    return Samples(str(path), pictures, reporter.notes)


def saved_guide(pixels: np.ndarray, folder: str) -> str:
    """A control or a reference as a file for the worker. Its name keys what is encoded of it."""
    path = Path(folder, f"guide-{digest(data := png_bytes(pixels))}.png")
    path.write_bytes(data)
    return str(path)


def _references(
    recipe: Recipe,
    model: BaseModelInfo,
    files: Sequence[str | os.PathLike[str]],
    size: tuple[int, int] | None,
) -> list[np.ndarray]:
    if files and "references" not in model.family.conditioning:
        raise UserError(f"--reference: {model.family.title} does not edit images. Remove it.")
    if len(files) > MOST_REFERENCES:
        raise UserError(f"--reference: give {MOST_REFERENCES} at most.")
    if not files and all(each.references or each.columns.references for each in recipe.datasets):
        raise UserError("This recipe trains an edit. Give the image to edit with --reference IMAGE.")
    return [read_reference(absolute(os.fspath(file)), size, recipe, "--reference") for file in files]


def _check_numbers(
    prompts: Sequence[str],
    seeds: Sequence[int],
    steps: int | None,
    guidance: float | None,
    strengths: Sequence[float] | None,
) -> None:
    faults = {
        "--prompt: give at least one.": not prompts,
        "--seed: give whole numbers from 0 to 2^62.": not seeds or not all(0 <= s <= 2**62 for s in seeds),
        "--steps: give a number from 1 to 1000.": steps is not None and not 1 <= steps <= 1000,
        "--guidance: give a number from 0 up.": guidance is not None and not 0 <= guidance < math.inf,
        "--strength: give numbers such as 0.6,1.": not all(map(math.isfinite, strengths or ())),
    }
    for message, is_so in faults.items():
        if is_so:
            raise UserError(message)


def _check_method(recipe: Recipe, has_control: bool, strengths: list[float]) -> None:
    if has_control != recipe.method.needs_control:
        raise UserError(
            "--control is for LLLite; remove it." if has_control else "LLLite needs --control IMAGE."
        )
    if strengths != [1] and not {"lora", "lokr", "lllite"} & set(recipe.method.parts):
        raise UserError(f"--strength: {recipe.method.kind} has no strength. Remove it.")


def _checked_size(size: tuple[int, int], multiple: int) -> tuple[int, int]:
    if any(side % multiple or not 32 <= side <= 8192 for side in size):
        raise UserError(f"--size: each side has to be a multiple of {multiple}, from 32 to 8192.")
    return size[0], size[1]


def _published_files(recipe: Recipe, reporter: Reporter) -> dict[str, str]:
    """By format, on this machine. Empty if one is missing, and the store has checkpoints to use instead."""
    store, paths = Store(recipe.store), dict[str, str]()
    embeddings = Publisher(recipe, store, print).embeddings_folder() if recipe.method.tokens else ""
    last = next((run for run in stored_runs(recipe) if "train" in run.record.stages), None)
    for name in recipe.export.formats:
        location = Folder(recipe.export.to).location(
            export_path(name, recipe.name, recipe.method, embeddings)
        )
        if not Folder(location).exists():
            if last and last.checkpoints():
                return {}
            raise UserError(f"{location} does not exist. Run the recipe first.")
        paths[name] = str(on_this_machine(location, "export.to"))
    if last and "export" not in last.record.stages and (steps := last.checkpoints()):
        reporter.note(f"This uses the published files. For the last run's own, add --checkpoint {max(steps)}")
    return paths


def _chosen(run: StoredRun, wish: Sequence[int] | Literal["all"] | None) -> dict[int, Result]:
    """By default the run's published checkpoint, or else its newest."""
    kept = run.checkpoints()
    if wish == "all":
        return kept
    if wish:
        return chosen_checkpoints(run, wish)
    current = Promotions(run.store, run.record.name).current
    is_published = (
        run.training_result() and current and current["checkpoint"] in (c.manifest for c in kept.values())
    )
    return chosen_checkpoints(run, [current["step"] if current and is_published else max(kept)])


def _job(recipe: Recipe, model: BaseModelInfo, run: StoredRun | None) -> Job:
    if not run:
        return Job(recipe=recipe, model=model.for_samples, borrows_gpu=True)
    known = run.store.digests
    trained, sampled = (
        {name: component_digest(part, known) for name, part in each.components.items()}
        for each in (model, model.for_samples)
    )
    check_fits(run, recipe, trained)
    return Job(recipe=recipe, model=model.for_samples, digests=sampled, borrows_gpu=True)


def _lora_hash(recipe: Recipe, files: dict[str, str]) -> dict[str, str]:
    """By which Civitai links a picture to its LoRA."""
    found = "kohya" in files and read_header(Path(files["kohya"]), "export.to").metadata.get(
        "sshs_model_hash"
    )
    return {"Lora hashes": f"{recipe.name}: {found[:12]}"} if found else {}


_Cell = tuple[int | None, float, SampleRequest]


def _write(cells: list[_Cell], scratch: Path, out: Path, model: str, more: dict[str, str]) -> list[Picture]:
    prompts = list(dict.fromkeys(request.prompt for *_, request in cells))
    traits = [
        {
            "prompt": prompts.index(request.prompt) + 1,
            "seed": request.seed,
            "step": step,
            "at": f"{strength:g}",
        }
        for step, strength, request in cells
    ]
    varying = [name for name in traits[0] if len({own[name] for own in traits}) > 1]
    out.parent.mkdir(parents=True, exist_ok=True)
    pictures, images = [], []
    for number, ((step, strength, request), own) in enumerate(zip(cells, traits, strict=True)):
        file = out.with_stem("-".join([out.stem, *(f"{name}{own[name]}" for name in varying)]))
        used = more if step is None else {"Training step": str(step), "Strength": f"{strength:g}"}
        (text := PngInfo()).add_text("parameters", parameters(request, model, used))
        with Image.open(scratch / f"{number}.png") as image:
            image.save(file, quality=95, pnginfo=text)
            images.append(np.array(image))
        pictures.append(Picture(str(file), request.prompt, request.seed, step, strength))
    if len(pictures) > 1:
        Image.fromarray(_grid(pictures, images)).save(out, quality=95)
    return pictures


def _grid(pictures: list[Picture], images: list[np.ndarray]) -> np.ndarray:
    """With checkpoints, a block for each prompt and seed: steps by strengths. Else prompts by seeds."""
    side, seeds = max(128, *images[0].shape), len({picture.seed for picture in pictures})
    count = seeds * len({picture.prompt for picture in pictures})

    def block(numbers: range, across: int, labels: list[str], title: str = "") -> np.ndarray:
        rows = [slice(first, first + across) for first in range(0, len(numbers), across)]
        cells = [[images[number] for number in numbers[row]] for row in rows]
        return image_grid(cells, side, title=title, labels=[labels[row] for row in rows])

    if count == len(pictures):
        labels = [f"seed {each.seed}: {each.prompt}" if seeds > 1 else each.prompt for each in pictures]
        return block(range(count), seeds if seeds > 1 else count, labels)
    strengths, blocks = len({picture.strength for picture in pictures}), []
    for first, picture in enumerate(pictures[:count]):
        numbers = range(first, len(pictures), count)
        labels = [f"step {pictures[n].checkpoint}, strength {pictures[n].strength:g}" for n in numbers]
        title = f"seed {picture.seed}: {picture.prompt}" if seeds > 1 else picture.prompt
        blocks.append(block(numbers, strengths if strengths > 1 else len(numbers), labels, title))
    return np.concatenate(blocks)
