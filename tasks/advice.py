"""A first recipe for a folder of photos, from a look at them, at the model and at the card."""

from __future__ import annotations

import contextlib
import json
import math
import re
import statistics
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ..configs import load_recipe
from ..data.models.description import BaseModelInfo
from ..trainer.job import Job
from .outcomes import Observer
from .run import Run
from .scan import check_data

_UNCAPTIONED = "\ue000uncaptioned"  # a private-use character, which no real caption starts with
_NO_NOUNS = ("", "photos", "images", "img", "pictures", "data", "dataset", "train")
_MANY = 60  # from here on, a tenth held out is enough to judge by
_FLUX_FULL_GIB = 18  # in float8 at 1024², its live tensors alone peak above 14 GiB
_FLUX_SMALL_SIDE = 768


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "")


def _resolution(model: BaseModelInfo, sides: list[float]) -> int:
    """Enlarged pictures teach blur, so small ones lower it: to half the model's own at most."""
    if model.is_toy:
        return model.resolution
    step = 64 if model.resolution >= 512 else 32
    return max(model.resolution // 2, min(model.resolution, int(statistics.median(sides)) // step * step))


def _needs(model: BaseModelInfo) -> tuple[int, int]:
    """The GiB that a LoRA takes in float8, and without it. Estimates, from `benchmarks/operators.py`."""
    if model.is_toy:
        return 0, 0
    return (15, 30) if model.family.has_t5 else (6, 9) if model.resolution > 768 else (4, 4)


def _noun(photos: str) -> str:
    noun = " ".join(re.findall(r"[^\W\d_]+", Path(photos).stem)).lower()
    return "subject" if noun in _NO_NOUNS else noun


def _look(photos: str, model: Mapping[str, Any], observer: Observer) -> tuple[Run, dict[str, Any]]:
    """A run that has scanned the photos, and the card's name and size."""
    with tempfile.TemporaryDirectory() as scratch:
        settings = {
            "model": dict(model),
            "datasets": [{"path": photos, "caption": _UNCAPTIONED}],
            "store": f"{scratch}/store",
            "export": {"to": f"{scratch}/out"},
        }
        run = Run(load_recipe(settings), observer, planning=True)
        check_data(run)
        job = Job(recipe=run.recipe, model=run.model, digests={})
        with contextlib.closing(run.child):
            return run, run.child.call("readiness.describe_device", job, {}, lambda _: None)


def _training(model: BaseModelInfo, count: int, gib: float) -> list[str]:
    batch = 4 if model.is_toy or (gib >= 22 and count >= _MANY and not model.family.has_t5) else 1
    steps = 300 if model.is_toy else min(10_000, max(600, round(40 * count / batch, -2)))
    rate = "2e-3  # for a toy model; a real one wants about 1e-4" if model.is_toy else "1e-4"
    least, ample = _needs(model)
    return [
        f"steps = {int(steps)}  # raise it later, and the run goes on from where it ended",
        f"batch_size = {batch}",
        f"learning_rate = {rate}",
        *["float8 = true  # halves the frozen weights, to fit this card"] * (least <= gib < ample),
    ]


def first_recipe(
    photos: str,
    files: Mapping[str, Any],
    spell: Callable[[str], str],
    caption: str | None,
    observer: Observer,
) -> tuple[str, list[str]]:
    """The recipe's text, and what was found. `files` is its `[model]`; `spell` writes a location for it."""
    run, card = _look(photos, files, observer)
    model, items, gib = run.model, run.items.to_pydict(), card["gib"] or 0
    count, named_by_folder = len(items["path"]), run.summary["datasets"][0]["layout"] == "kohya"
    bare = 0 if named_by_folder else items["caption"].count(_UNCAPTIONED)
    sizes = zip(items["original_width"], items["original_height"], strict=True)
    resolution = _resolution(model, [math.sqrt(width * height) for width, height in sizes])
    why = f"the images are smaller than the model's {model.resolution}"
    if model.family.has_t5 and resolution > _FLUX_SMALL_SIDE and _needs(model)[0] <= gib < _FLUX_FULL_GIB:
        resolution, why = _FLUX_SMALL_SIDE, f"{model.resolution} would not fit this GPU"
    caption = caption or f"a photo of a sks {_noun(photos)}"

    hardware = f"{card['name']}, {gib:.0f} GiB" if gib else "no usable GPU" if card["problem"] else "no GPU"
    found = [f"{count:,} images, {count - bare:,} with captions; {model.family.title}; {hardware}."]
    if problems := len(run.scan.problems):
        found.append(f"{problems:,} problems in the images; `safelight inspect` lists them.")
    if card["problem"]:
        found.append(f"{card['problem']} Until then training runs on the CPU. Afterwards, run init again.")
    elif gib < _needs(model)[0]:
        lack = "This GPU is too small to train" if gib else "Without a GPU it takes days to train"
        found.append(f"{lack} {model.family.title}. The recipe works as it is on another machine.")

    if model.distillation_warning:
        found.append(model.distillation_warning)

    def spelled(value: str | list[str]) -> str:
        return _quoted(spell(value)) if isinstance(value, str) else f"[{', '.join(map(spelled, value))}]"

    dataset = [f"path = {spelled(photos)}"]
    if bare:
        dataset.append(f"caption = {_quoted(caption)}  # for images without a .txt file; prompt with it")
    tables = {
        "[model]": [f"{name} = {spelled(value)}" for name, value in files.items()],
        "[[datasets]]": dataset,
    }
    if resolution != model.resolution:
        tables["[buckets]"] = [f"resolution = {resolution}  # {why}"]
    if count >= _MANY:
        share = min(0.1, round(100 / count, 6))
        tables["[validation]"] = [f"share = {share}  # held out, to find the checkpoint before overfitting"]
    tables["[method]"] = ['kind = "lora"', f"rank = {32 if count >= _MANY else 16}"]
    tables["[train]"] = _training(model, count, gib)
    if bare == count:
        tables["[evaluate]"] = [f"prompts = [{_quoted(caption)}, {_quoted(f'{caption} on a beach')}]"]
    parts = (f"# For {found[0]}", *("\n".join([name, *lines]) for name, lines in tables.items()))
    return "\n\n".join(parts) + "\n", found
