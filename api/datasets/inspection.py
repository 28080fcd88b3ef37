"""What the model will be shown: final captions, buckets, crops and problems."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import re
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import pyarrow as pa

from ...configs import Recipe, UserError, load_recipe
from ...configs.data import Captions
from ...configs.loading import Overrides, RecipeSource
from ...configs.locations import absolute, is_url
from ...data.captions import alternatives, cached_variants, mentions, triggered
from ...data.curation.findings import Flag
from ...data.dataset import Example
from ...data.item_captions import TO_GENERATE
from ...data.readers.source import Blob
from ...store.events import Listener, ignore
from ...store.folder import Folder
from ...store.tables import rows_of
from ...tasks.engine.context import StageContext
from ...tasks.engine.planner import plan_stage
from ...tasks.engine.session import Session
from ...tasks.engine.stage import Work
from ...tasks.reporting.problems import all_problems, problems_of_stages
from ...tasks.stages.bucket import BucketStage
from ...tasks.stages.scan import ScanStage
from ..opening import opened
from .caption_files import write_captions
from .items import BucketCount, DatasetProblem, InspectedItem, Inspection, NoItems
from .mask_files import write_masks
from .page import write_page
from .previews import write_previews

_NO_NOUNS = ("", "photos", "images", "img", "pictures", "data", "dataset", "train")
_ARCHIVES = (".zip", ".tar", ".parquet", ".arrow")
_WITHOUT_MODEL = "These are SDXL's buckets, and the tokens are estimated. For a model's own, give --model."


def noun_of(photos: str) -> str:
    """The folder's name, where it may stand for the subject."""
    noun = " ".join(re.findall(r"[^\W\d_]+", Path(photos).stem)).lower()
    return "subject" if noun in _NO_NOUNS else noun


def usual_caption(photos: str, trigger: str = "sks", class_word: str | None = None) -> str:
    """For images without one."""
    noun = class_word or noun_of(photos)
    return f"a photo of a {trigger}" if mentions(trigger, noun) else f"a photo of a {trigger} {noun}"


def scanned(session: Session, *, compare_all: bool = False) -> tuple[ScanStage, StageContext]:
    """Scan and bucket without judging or storing anything. The context sees both, and what the store has of
    the stages between them. Its items end with those that curation drops.
    """
    stage = ScanStage(StageContext.of(session, "scan", [plan_stage(session, "priors")]))
    stage.list_files(compare_all=compare_all)
    items = stage.reference("pending", None, Work(), None)
    for name in ("caption", "curate", "mask"):
        items = plan_stage(session, name, [items])
    if (context := StageContext.of(session, "bucket", [items])).has("curate"):
        everything = pa.concat_tables([context.items(), context.table("curate", "dropped")])
        items = items.model_copy(update={"unsaved": {**items.unsaved, "scan/items": everything}})
    buckets = BucketStage(StageContext.of(session, "bucket", [items])).reference(
        "pending", None, Work(), None
    )
    return stage, StageContext.of(session, "scan", [buckets])


def _is_dataset(source: RecipeSource) -> bool:
    if not isinstance(source, str | os.PathLike):
        return False
    location = absolute(os.fspath(source))
    if location.lower().endswith(_ARCHIVES) or not is_url(location):
        return location.lower().endswith(_ARCHIVES) or os.path.isdir(location)
    return not location.lower().endswith(".toml") and not Folder(location).stat()


@contextlib.contextmanager
def _recipe_for(photos: str, model: str | None, overrides: Overrides) -> Iterator[Recipe]:
    """Without a model nothing is downloaded: the miniature stands in, with the real SDXL's sizes."""
    with tempfile.TemporaryDirectory() as scratch:
        settings = {
            "name": re.sub(r"[^\w -]+", "_", Path(absolute(photos)).stem)[:50].strip() or "dataset",
            "store": f"{scratch}/store",
            "model": {"source": model or "miniature:sdxl"},
            "datasets": [{"path": photos, "caption": usual_caption(absolute(photos))}],
            "buckets": {} if model else {"resolution": 1024, "step": 64},
            "export": {"to": f"{scratch}/out"},
        }
        yield load_recipe(settings, overrides)


def inspect(
    source: RecipeSource,
    *,
    set: Overrides = (),
    model: str | None = None,
    previews: str | os.PathLike[str] | None = None,
    page: str | os.PathLike[str] | None = None,
    save_captions: bool = False,
    save_masks: str | os.PathLike[str] | None = None,
    listener: Listener = ignore,
) -> Inspection:
    """What the model will be shown, even of a dataset that a run would refuse.

    `source` is a recipe, or a dataset without one, for which `model` may be given. `previews` is a folder for
    the crops, and `page` an HTML file. `save_captions` writes generated captions beside their images,
    and `save_masks` is a folder for all the masks, to edit and then to name as a dataset's `mask`.
    """
    is_dataset = _is_dataset(source)
    if model and not is_dataset:
        raise UserError("--model is for a folder. With a recipe, use --set model.source=...")
    given = _recipe_for(os.fspath(source), model, set) if is_dataset else opened(source, set)  # type: ignore[arg-type]
    with given as recipe:
        stage, context = scanned(Session(recipe, listener, planning=True), compare_all=bool(page))
        found = described(
            stage, context, Path(previews) if previews else None, estimates=is_dataset and not model
        )
        if page and found.items:
            write_page(context, found, Path(page).absolute())
            found.page = str(Path(page).absolute())
        if save_captions:
            found.caption_files, notes = write_captions(stage)
            found.notes += notes
        if save_masks:
            found.mask_files, notes = write_masks(context, Path(save_masks).absolute())
            found.notes += notes
        try:
            stage.check_data()
            found.refusal = None if found.items else "No image fits a bucket."
        except UserError as error:
            if not found.items:
                raise NoItems(str(error), found) from None
            found.refusal = str(error).partition("\n")[0]
    return found


def _estimated_tokens(caption: str) -> int:
    """CLIP has a token for most words, one for each digit and mark, and two around them all."""
    return 2 + len(re.findall(r"[^\W\d]+|\S", caption))


def described(
    scan: ScanStage, context: StageContext, previews: Path | None, *, estimates: bool = False
) -> Inspection:
    """Of a `scanned` dataset. With `estimates`, its model only stands in for a real one."""
    spec = context.model.family.text(context.model, context.recipe)
    count = _estimated_tokens if estimates else functools.cache(spec.count)
    examples = zip(context.dataset(), context.dataset().held_out.tolist(), strict=True)
    items = [_item(example, held_out, context.recipe.captions, count) for example, held_out in examples]
    _mark_near_duplicates(items, [example.item.origin for example in context.dataset()], scan)
    _mark_flags(items, context)
    histogram = Counter(item.bucket for item in items if item.split != "dropped")
    problems = problems_of_stages(context) if estimates else all_problems(context)
    return Inspection(
        layouts=[dataset["layout"] for dataset in context.summary["datasets"]],
        notes=[*scan.findings(), *([_WITHOUT_MODEL] if estimates else _notes_of_looks(context))],
        items=items,
        problems=[DatasetProblem(p["dataset"], p["path"], p["message"], p["skipped"]) for p in problems],
        buckets=[BucketCount(size, number) for size, number in histogram.most_common()],
        contact_sheet=write_previews(context, previews.absolute(), items) if previews and items else None,
    )


def _notes_of_looks(context: StageContext) -> list[str]:
    notes = context.result("curate").info["sets"] if context.has("curate") else []
    lacking = [
        name for name in ("curate", "mask") if name in context.upstream.lineage and not context.has(name)
    ]
    if lacking:
        what = " and ".join({"curate": "flags", "mask": "masks"}[name] for name in lacking)
        return [
            *notes,
            f"To see the {what} of these images, first use `safelight run` with --until {lacking[-1]}.",
        ]
    return notes


def _mark_flags(items: list[InspectedItem], context: StageContext) -> None:
    if not context.has("curate"):
        return
    flags = defaultdict(list)
    for flag in itertools.starmap(Flag, rows_of(context.table("curate", "flags"), Flag._fields)):
        flags[flag.dataset, flag.path].append(flag)
    # Rows of a table can share a path, so the dropped ones go by their place.
    kept = len(context.items()) - len(context.table("curate", "dropped"))
    for item, row in zip(items, context.dataset().column("item").tolist(), strict=True):
        item.flags = [flag.flag for flag in flags.get((item.dataset, item.path), ())]
        item.reasons = [flag.reason for flag in flags.get((item.dataset, item.path), ())]
        item.split = item.split if row < kept else "dropped"


def _mark_near_duplicates(items: list[InspectedItem], digests: list[str], scan: ScanStage) -> None:
    """Copies of one picture, exact ones too, get one number."""
    leaders = {image: group[0] for group in scan.scan().near_duplicates for image in group}
    groups = defaultdict(list)
    for item, image in zip(items, digests, strict=True):
        groups[leaders.get(image, image)].append(item)
    copies = (group for group in groups.values() if len({(i.dataset, i.path) for i in group}) > 1)
    for number, group in enumerate(copies, 1):
        for item in group:
            item.duplicate_group = number


def _item(example: Example, held_out: bool, settings: Captions, count: Callable[[str], int]) -> InspectedItem:
    item, geometry = example
    texts = alternatives(item.caption.replace(TO_GENERATE, "(to be generated)"))
    caption = triggered(texts[0], settings, item.is_class)
    kept = geometry.width * geometry.height / (geometry.resized_width * geometry.resized_height)
    found = InspectedItem(
        dataset=item.dataset,
        path=item.path,
        caption=caption,
        tokens=count(caption),
        size=(item.original_width, item.original_height),
        bucket=(geometry.width, geometry.height),
        cropped=round(1 - kept, 4),
        enlarged=geometry.resized_width > item.original_width,
        repeats=item.repeats,
        split="class" if item.is_class else "validation" if held_out else "train",
        negative=item.negative or None,
        references=[Blob.decode(each.image_blob).file for each in item.reference_items()] or None,
    )
    if len(texts) > 1:
        found.alternatives = [triggered(text, settings, item.is_class) for text in texts]
    if settings.varies:
        found.variants = sorted(cached_variants("\n".join(texts), settings, item.is_class))
    return found
