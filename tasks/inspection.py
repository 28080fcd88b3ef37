"""What the model will be shown: final captions, buckets, crops and problems."""

from __future__ import annotations

import functools
import os
import re
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from ..configs.errors import UserError
from ..configs.locations import contains
from ..data import images
from ..data.captions import cached_variants, triggered
from ..data.corpus import Example
from ..data.entries import Pixels
from ..data.sheets import sheet
from ..trainer.ahead import ahead
from .bucket import bucket_problems
from .planning import foresee
from .run import Run

_SHEET_ITEMS, _SHEET_COLUMNS, _SHEET_CELL = 120, 6, 192


def inspect(run: Run, previews: Path | None) -> dict[str, Any]:
    """Judges nothing, so that it can list the problems of a dataset that a run would refuse."""
    if run.recipe.prior:
        foresee(run, ["priors"])  # takes in the class images, if they have been drawn
    run.stage = "scan"
    scan, settings = run.scan, run.recipe.captions
    problems = scan.problems.to_pylist() + bucket_problems(run)
    count = functools.cache(run.tokenizers.count)
    items: list[dict[str, Any]] = []
    for example, held_out in zip(run.corpus, run.corpus.held_out.tolist(), strict=True):
        item, geometry = example
        caption = triggered(item.caption, settings, item.is_class)
        described = {
            "dataset": item.dataset,
            "path": item.path,
            "caption": caption,
            "tokens": count(caption),
            "size": [item.original_width, item.original_height],
            "bucket": [geometry.width, geometry.height],
            "cropped": round(
                1 - geometry.width * geometry.height / (geometry.resized_width * geometry.resized_height), 4
            ),
            "enlarged": geometry.resized_width > item.original_width,
            "repeats": item.repeats,
            "split": "class" if item.is_class else "validation" if held_out else "train",
            "preview": None,
        }
        if item.negative:
            described["negative"] = item.negative
        if settings.varies:
            described["variants"] = sorted(cached_variants(item.caption, settings, item.is_class))
        items.append(described)
    problems += _cut_captions(items, run.tokenizers.limit)
    histogram = Counter(tuple(item["bucket"]) for item in items)
    return {
        "layouts": [dataset["layout"] for dataset in scan.summary["datasets"]],
        "items": items,
        "problems": problems,
        "buckets": [{"bucket": list(size), "items": number} for size, number in histogram.most_common()],
        "contact_sheet": _write_previews(run, previews.absolute(), items) if previews and items else None,
    }


def _cut_captions(items: list[dict[str, Any]], limit: int) -> list[dict[str, Any]]:
    cut = {(item["dataset"], item["path"]): item["tokens"] for item in items if item["tokens"] > limit}
    message = "has a caption of {} tokens; the last {} pass captions.max_tokens and are lost"
    return [
        {
            "dataset": dataset,
            "path": path,
            "message": message.format(tokens, tokens - limit),
            "skipped": False,
        }
        for (dataset, path), tokens in cut.items()
    ]


def _write_previews(run: Run, folder: Path, items: list[dict[str, Any]]) -> str:
    """Adds each preview's location to its item, and returns the contact sheet's."""
    for source in run.sources:
        if not source.single and any(contains(root.url, str(folder)) for root in source.roots.values()):
            raise UserError(
                f"--previews: {folder} lies inside a dataset, and would become part of it. Choose another."
            )
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(
            f"--previews: {folder} cannot be made ({error.strerror}). Choose another folder."
        ) from None
    pixels = Pixels(run.recipe, run.sources, run.model.downscale)

    def write(numbered: tuple[int, Example]) -> np.ndarray:
        number, example = numbered
        stem = re.sub(r"[^\w-]+", "_", Path(example.item.path).stem)[:50]
        roles = {"image": True, "control": example.item.control, "mask": example.item.mask}
        for role in filter(roles.get, roles):
            crop = pixels.of(example, role)
            path = folder / f"{number:05d}-{stem}{'' if role == 'image' else f'-{role}'}.png"
            path.write_bytes(
                images.png_bytes((crop[0] * 255).round().astype(np.uint8) if role == "mask" else crop)
            )
            items[number]["preview" if role == "image" else f"{role}_preview"] = str(path)
            if role == "image":
                shown = crop
        return shown

    shown = []
    for number, crop in enumerate(ahead(write, enumerate(run.corpus), min(8, os.cpu_count() or 1))):
        run.progress(number + 1, len(items))
        if number < _SHEET_ITEMS:
            shown.append(crop)
    starts = range(0, len(shown), _SHEET_COLUMNS)
    labels = [
        [item["path"] for item in items[start : min(start + _SHEET_COLUMNS, len(shown))]] for start in starts
    ]
    cell = min(_SHEET_CELL, max(max(crop.shape) for crop in shown))
    path = folder / "contact-sheet.png"
    path.write_bytes(
        images.png_bytes(
            sheet([shown[start : start + _SHEET_COLUMNS] for start in starts], cell, labels=labels)
        )
    )
    return str(path)
