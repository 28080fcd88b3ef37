"""Writing generated captions out beside their images, for the user to edit."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Sequence

from ...configs.errors import UserError, some
from ...data.readers.folders import caption_suffixes
from ...data.readers.source import Blob, Source, is_image, split_suffix
from ...tasks.engine.context import Pending, StageContext
from ...tasks.engine.stage import Work
from ...tasks.stages.caption import CaptionStage
from ...tasks.stages.scan import ScanStage


def caption_stage(scan: ScanStage) -> CaptionStage:
    """For a recipe that generates captions. It knows which images lack one, and what the store has."""
    context = StageContext.of(
        scan.context.session, "caption", [scan.reference("pending", None, Work(), None)]
    )
    stage = CaptionStage(context)
    with contextlib.suppress(Pending):
        stage.prepare()
    return stage


class NewCaptionFiles:
    """Where the caption file of an image that has none would lie."""

    def __init__(self, scan: ScanStage, sources: Sequence[Source]) -> None:
        self._sources, self._layouts = sources, [dataset["layout"] for dataset in scan.summary["datasets"]]
        self._stems = [
            Counter(split_suffix(name)[0] for name in source.files() if is_image(name)) for source in sources
        ]

    def name(self, dataset: int, image: Blob) -> str | None:
        """None for an image from a table or an archive."""
        source = self._sources[dataset]
        if self._layouts[dataset] not in ("folder", "kohya") or source.zip_member(image):
            return None
        stem = split_suffix(image.file)[0]
        return f"{stem if self._stems[dataset][stem] == 1 else image.file}.{caption_suffixes(source)[0]}"


def write_captions(scan: ScanStage) -> tuple[list[str], list[str]]:
    """Returns the files written, and notes. They lack trigger and template, so the final captions stay."""
    if not scan.recipe.autocaption:
        raise UserError("--write-captions: the recipe generates none. Add [autocaption], and run it first.")
    stage, sources = caption_stage(scan), scan.context.sources()
    generated = stage.generated()
    if lacking := [each.path for each in stage.uncaptioned if each.image not in generated]:
        raise UserError(f"--write-captions: {some(lacking, 3)} has none yet. First run with --until caption.")
    files, written, kept, packed = NewCaptionFiles(scan, sources), [], [], []
    for each in stage.uncaptioned:
        folder, name = (
            sources[each.dataset].roots["data"],
            files.name(each.dataset, Blob.decode(each.image_blob)),
        )
        if not name:
            packed.append(each.path)
        elif not folder.stat(name) and folder.create(name, f"{generated[each.image]}\n".encode()):
            written.append(folder.location(name))
        else:
            kept.append(name)
    notes = []
    if kept:
        notes.append(f"These are there already, though empty, and are left as they are: {some(kept)}.")
    if packed:
        notes.append(f"These come from a table or an archive, and get no file: {some(packed)}.")
    return written, notes
