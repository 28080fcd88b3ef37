"""Writing generated masks out as files, for the user to edit."""

from __future__ import annotations

import io
from collections import Counter
from pathlib import Path, PurePosixPath

from PIL import Image

from ...configs.errors import UserError, some
from ...data.curation.masks import GENERATED, loss_weights
from ...data.items import Item
from ...data.readers.source import split_suffix
from ...data.scan import items_of
from ...store.folder import Folder
from ...tasks.engine.context import StageContext
from .previews import make_folder


def _png(item: Item) -> bytes:
    """At the image's size. One that has no mask gets a white one, to paint on."""
    mask = Image.fromarray(loss_weights(item.mask_blob)) if item.mask else Image.new("L", (1, 1), 255)
    size = item.original_width, item.original_height
    mask.resize(size, Image.Resampling.BILINEAR).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def write_masks(context: StageContext, place: Path) -> tuple[list[str], list[str]]:
    """Returns the files written, and notes. A file that is there may have been edited, and so stays."""
    if not context.recipe.automask:
        raise UserError("--write-masks: the recipe generates none. Add [automask], and run it first.")
    if not context.has("mask"):
        raise UserError("--write-masks: the masks are not up to date. First run with --until mask.")
    if not any(Path(each.mask or "") == place != Path(each.path) for each in context.recipe.datasets):
        make_folder(context, place, "--write-masks")  # but a dataset's own folder of masks is the right place
    items = [item for item in items_of(context.items()) if not item.is_class]
    with_own = {item.dataset for item in items if item.mask and not item.mask_blob.startswith(GENERATED)}
    stems = Counter((item.dataset, split_suffix(item.path)[0]) for item in items)
    is_alone, folder = len(context.recipe.datasets) == 1, Folder(str(place))
    written, kept, unnamed, folders = [], [], [], {}
    for item in items:
        if item.mask and not item.mask_blob.startswith(GENERATED):
            continue
        path, stem = PurePosixPath(item.path.replace("\\", "/")), split_suffix(item.path)[0]
        if path.is_absolute() or ".." in path.parts or ":" in item.path:
            unnamed.append(item.path)
            continue
        own = folders[item.dataset] = "" if is_alone else f"{item.dataset}/"
        name = f"{own}{stem if stems[item.dataset, stem] == 1 else item.path}.png"
        if not folder.stat(name) and folder.create(name, _png(item)):
            written.append(folder.location(name))
        else:
            kept.append(name)
    notes = [
        f"Edit the masks in {place / own}, where white is trained. Then "
        + (
            f"put them with the others of datasets.{index}."
            if index in with_own
            else f"set datasets.{index}.mask to it."
        )
        for index, own in folders.items()
        if Path(context.recipe.datasets[index].mask or "") != place / own
    ]
    if kept:
        notes.append(f"These are there already, and are left as they are: {some(kept)}.")
    if unnamed:
        notes.append(f"These lie outside their dataset, and get no file: {some(unnamed)}.")
    return written, notes
