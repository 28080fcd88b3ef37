"""One page with each crop of an inspection and its final caption."""

from __future__ import annotations

import os
from pathlib import Path

import numpy as np
import pyarrow.compute as pc

from ...configs.errors import UserError
from ...data.cache_entries import PixelReader
from ...data.dataset import Example
from ...data.grids import side_by_side
from ...data.images import thumbnail_url
from ...tasks.engine.context import StageContext
from ...tasks.reporting.report import rendered
from ...trainer.loading.prefetch import prefetch
from .items import InspectedItem, Inspection
from .previews import make_folder

_SHOWN = 1000
_MUCH_CROPPED = 0.2
_DIMMEST = 0.2
_FLAGS = {"stranger": "stranger", "mismatch": "wrong caption"}


def marks_of(item: InspectedItem, has_own_crop: bool) -> dict[str, str]:
    scale = max(new / old for new, old in zip(item.bucket, item.size, strict=True))
    marks = {
        **{flag: _FLAGS[flag] for flag in item.flags},
        "duplicate": item.duplicate_group and f"near-duplicate, group {item.duplicate_group}",
        "cropped": item.cropped >= _MUCH_CROPPED and not has_own_crop and f"{item.cropped:.0%} cut off",
        "upscaled": item.enlarged and ("upscaled" if has_own_crop else f"upscaled {scale:.2f}×"),
    }
    return {kind: text for kind, text in marks.items() if text}


def shown_crop(pixels: PixelReader, example: Example, scale: int) -> np.ndarray:
    """After its references, and as dim as its mask makes each part count less. `scale` is the VAE's."""
    crop = pixels.of(example)
    if example.item.mask:
        weights = pixels.of(example, "mask")[0].repeat(scale, 0).repeat(scale, 1)[..., None]
        crop = (crop * (_DIMMEST + (1 - _DIMMEST) * weights)).astype(np.uint8)
    return side_by_side([*map(pixels.of, example.references()), crop])


def write_page(context: StageContext, found: Inspection, path: Path) -> None:
    """The marked items come first, so that a large dataset's page holds those."""
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise UserError(f"--out: the page is HTML. Give a name such as dataset.html, and not {path.name}.")
    make_folder(context, path.parent, "--out")
    own = {(index, name) for index, dataset in enumerate(context.recipe.datasets) for name in dataset.crops}
    items = found.items
    marks = [marks_of(item, (item.dataset, item.path) in own) for item in items]

    def urgency(row: int) -> tuple[bool, int, bool]:
        return not items[row].flags, items[row].duplicate_group or len(items), not marks[row]

    rows = sorted(range(len(items)), key=urgency)[:_SHOWN]
    pixels = PixelReader(context.recipe, context.sources(), context.model.vae_scale_factor)

    def thumbnail(example: Example) -> str:
        return thumbnail_url(shown_crop(pixels, example, context.model.vae_scale_factor))

    in_order = sorted(rows)  # archives are read from front to back
    thumbnails = prefetch(thumbnail, context.dataset().take(in_order), min(8, os.cpu_count() or 1))
    urls = {}
    for done, (row, url) in enumerate(zip(in_order, thumbnails, strict=True), 1):
        urls[row] = url
        context.progress(done, len(rows))
    page = rendered(
        "dataset.html",
        name=context.recipe.name,
        found=found,
        shown=[(items[row], marks[row], urls[row]) for row in rows],
        counts={
            kind: sum(kind in own for own in marks) for kind in (*_FLAGS, "duplicate", "cropped", "upscaled")
        },
        is_curated=context.has("curate"),
        has_masks=bool(pc.any(pc.not_equal(context.items()["mask"], "")).as_py()),
        much=_MUCH_CROPPED,
    )
    path.write_text(page, "utf-8")
