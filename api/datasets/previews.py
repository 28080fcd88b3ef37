"""Each crop of an inspection as a file, and a contact sheet of the first."""

from __future__ import annotations

import os
import re
from pathlib import Path

import numpy as np

from ...configs.errors import UserError
from ...configs.locations import contains
from ...data.cache_entries import PixelReader
from ...data.dataset import Example
from ...data.grids import image_grid, side_by_side
from ...data.images import png_bytes
from ...tasks.engine.context import StageContext
from ...trainer.loading.prefetch import prefetch
from .items import InspectedItem

_SHEET_ITEMS = 120
_SHEET_COLUMNS = 6
_SHEET_CELL = 192


def make_folder(context: StageContext, folder: Path, flag: str) -> None:
    for source in context.sources():
        if not source.single and any(contains(root.url, str(folder)) for root in source.roots.values()):
            raise UserError(
                f"{flag}: {folder} lies inside a dataset, and would become part of it. Choose another."
            )
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(
            f"{flag}: {folder} cannot be made ({error.strerror}). Choose another folder."
        ) from None


def _contact_sheet(crops: list[np.ndarray], names: list[str]) -> np.ndarray:
    rows = [slice(start, start + _SHEET_COLUMNS) for start in range(0, len(crops), _SHEET_COLUMNS)]
    cell = min(_SHEET_CELL, max(max(crop.shape) for crop in crops))
    return image_grid([crops[row] for row in rows], cell, labels=[names[row] for row in rows])


def write_previews(context: StageContext, folder: Path, items: list[InspectedItem]) -> str:
    """Adds each preview's location to its item, and returns the contact sheet's."""
    make_folder(context, folder, "--previews")
    pixels = PixelReader(context.recipe, context.sources(), context.model.vae_scale_factor)

    def write(numbered: tuple[int, Example]) -> np.ndarray:
        number, example = numbered
        crops = {"image": pixels.of(example)}
        if example.item.control:
            crops["control"] = pixels.of(example, "control")
        if example.item.mask:
            crops["mask"] = (pixels.of(example, "mask")[0] * 255).round().astype(np.uint8)
        stem = re.sub(r"[^\w-]+", "_", Path(example.item.path).stem)[:50]
        for role, crop in crops.items():
            path = folder / f"{number:05d}-{stem}{'' if role == 'image' else f'-{role}'}.png"
            path.write_bytes(png_bytes(crop))
            setattr(items[number], "preview" if role == "image" else f"{role}_preview", str(path))
        references = [pixels.of(each) for each in example.references()]
        paths = [folder / f"{number:05d}-{stem}-reference{n + 1}.png" for n in range(len(references))]
        for path, crop in zip(paths, references, strict=True):
            path.write_bytes(png_bytes(crop))
        items[number].reference_previews = list(map(str, paths)) or None
        return side_by_side([*references, crops["image"]])

    shown = []
    for number, crop in enumerate(prefetch(write, enumerate(context.dataset()), min(8, os.cpu_count() or 1))):
        context.progress(number + 1, len(items))
        if number < _SHEET_ITEMS:
            shown.append(crop)
    path = folder / "contact-sheet.png"
    path.write_bytes(png_bytes(_contact_sheet(shown, [item.path for item in items[:_SHEET_ITEMS]])))
    return str(path)
