"""Writing generated captions out beside their images, for the user to edit."""

from __future__ import annotations

import contextlib
from collections import Counter

from ...configs.errors import UserError, some
from ...data.readers.folders import caption_suffixes
from ...data.readers.source import Blob, is_image, split_suffix
from ...tasks.engine.context import Pending, StageContext
from ...tasks.engine.stage import Work
from ...tasks.stages.caption import CaptionStage
from ...tasks.stages.scan import ScanStage


def write_captions(scan: ScanStage) -> tuple[list[str], list[str]]:
    """Returns the files written, and notes. They lack trigger and template, so the final captions stay."""
    if not scan.recipe.autocaption:
        raise UserError("--write-captions: the recipe generates none. Add [autocaption], and run it first.")
    context = StageContext.of(
        scan.context.session, "caption", [scan.reference("pending", None, Work(), None)]
    )
    stage, sources = CaptionStage(context), context.sources()
    with contextlib.suppress(Pending):
        stage.prepare()
    generated = stage.generated()
    if lacking := [each.path for each in stage.uncaptioned if each.image not in generated]:
        raise UserError(f"--write-captions: {some(lacking, 3)} has none yet. First run with --until caption.")
    stems = [
        Counter(split_suffix(name)[0] for name in source.files() if is_image(name)) for source in sources
    ]
    written, kept, packed = [], [], []
    for each in stage.uncaptioned:
        source, blob = sources[each.dataset], Blob.decode(each.image_blob)
        if scan.summary["datasets"][each.dataset]["layout"] not in ("folder", "kohya") or source.zip_member(
            blob
        ):
            packed.append(each.path)
            continue
        stem, folder = split_suffix(blob.file)[0], source.roots["data"]
        name = f"{stem if stems[each.dataset][stem] == 1 else blob.file}.{caption_suffixes(source)[0]}"
        if not folder.stat(name) and folder.create(name, f"{generated[each.image]}\n".encode()):
            written.append(folder.location(name))
        else:
            kept.append(name)
    notes = []
    if kept:
        notes.append(f"These are there already, though empty, and are left as they are: {some(kept)}.")
    if packed:
        notes.append(f"These come from a table or an archive, and get no file: {some(packed)}.")
    return written, notes
