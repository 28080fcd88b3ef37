"""A first recipe for a folder of photos, from a look at them, at the model and at the GPU."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import statistics
import tempfile
import tomllib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.items import AoT, InlineTable, Table

from ...configs import load_recipe
from ...configs.data import Autocaption, Captions
from ...configs.errors import UserError, counted
from ...configs.loading import apply_overrides, checked_recipe
from ...data.captions import triggered
from ...data.curation.classes import class_of_names
from ...data.readers.folders import REPEATS
from ...models.info import BaseModelInfo
from ...store.events import Listener, ignore
from ...tasks.engine.context import StageContext
from ...tasks.engine.preflight import check_destinations
from ...tasks.engine.session import Session
from ...tasks.reporting.problems import all_problems
from ...tasks.stages.scan import ScanStage
from ...trainer.checkpoint_manager import usual_save_every
from ...trainer.protocol.requests import DeviceInfo
from ..datasets.inspection import noun_of, scanned, usual_caption
from ..gpu_fit import describe_gpu, mildest_quantization, vram_on
from .first_look import FirstLook, first_look, keep_vectors, plain_prompt, prompts_in_new_places

_UNCAPTIONED = "\ue001uncaptioned"  # a private-use character, which no real caption starts with
_FEWEST_PAIRS = 12
_MANY = 60  # from here on, a tenth held out is enough to judge by


def _resolution(model: BaseModelInfo, sides: list[float]) -> int:
    """Enlarged images teach blur, so small ones lower the resolution: to half the model's own at most."""
    if model.is_toy:
        return model.resolution
    step = 64 if model.resolution >= 512 else 32
    return max(model.resolution // 2, min(model.resolution, int(statistics.median(sides)) // step * step))


def _precision(gpu: DeviceInfo) -> str | None:
    """Where "auto" would be float32 though there is bfloat16, as on a Mac."""
    return "bfloat16" if gpu.has_bfloat16 and gpu.precision == "float32" else None


def _judging_steps(steps: int) -> int | None:
    """Three fifths of the model's sampling steps, unless it has few already."""
    return round(0.6 * steps) if steps >= 20 else None


def _scanned(settings: Mapping[str, Any], scratch: str, listener: Listener) -> tuple[ScanStage, StageContext]:
    places = {"store": f"{scratch}/store", "export": {"to": f"{scratch}/out"}}
    session = Session(load_recipe({**settings, **places}), listener, planning=True)
    session.store.create()  # so that a further look opens no file again
    return scanned(session)


def _look(
    photos: str,
    model: Mapping[str, Any],
    references: Sequence[str],
    scan: Callable[[Mapping[str, Any]], tuple[ScanStage, StageContext]],
) -> tuple[ScanStage, StageContext]:
    """Scan the photos, with the captions, references and masks that they seem to have."""
    dataset = {"path": photos, "caption": _UNCAPTIONED, "references": list(references)}

    def look(**given: Any) -> tuple[ScanStage, StageContext]:
        return scan({"model": dict(model), "datasets": [dataset | given]})

    stage, context = look()
    offers = stage.summary["datasets"][0]["offers"]
    columns = {"caption": offers["columns"][0]} if len(offers.get("columns", ())) == 1 else {}
    if "references" in offers and "references" in context.model.family.conditioning:
        columns["references"] = offers["references"]
    if columns:
        stage, context = look(columns=columns)
    elif "mask folder" in offers:
        masked = look(mask=f"{photos}/{offers['mask folder']}")
        if masked[0].summary["items"] == stage.summary["items"]:  # every image has one that fits
            stage, context = masked
    stage.check_data()
    return stage, context


def _table(**settings: Any) -> Table:
    """A setting is a value, a value with its comment, or None to be left out."""
    table = tomlkit.table()
    for name, given in settings.items():
        value, comment = given if isinstance(given, tuple) else (given, "")
        if value is not None:
            table[name] = tomlkit.item(value).comment(comment) if comment else value
    return table


def _spelled(value: Any, spell: Callable[[str], str]) -> Any:
    if isinstance(value, list):
        return [_spelled(item, spell) for item in value]
    return spell(value) if isinstance(value, str) else value


def _inline(settings: Mapping[str, Any]) -> InlineTable:
    (table := tomlkit.inline_table()).update(settings)
    return table


def _commented_out(why: str, tables: Mapping[str, Any]) -> str:
    lines = [f"{why}, uncomment:", *filter(None, tomlkit.dumps(tables).split("\n"))]
    return "\n" + "".join(f"# {line}\n" for line in lines)


@dataclass(frozen=True)
class Wishes:
    """What the user has said of the recipe."""

    file: Path = Path("recipe.toml")
    caption: str | None = None
    autocaption: bool = False
    name: str | None = None
    trigger: str | None = None
    export_to: str | None = None
    overrides: Sequence[str] = ()
    curate: bool | None = None
    """Whether a vision model looks at the photos. None: unless the model is a miniature."""
    references: Sequence[str] = ()


def first_recipe(
    photos: str,
    files: Mapping[str, Any],
    spell: Callable[[str], str],
    wishes: Wishes,
    listener: Listener = ignore,
) -> tuple[str, list[str]]:
    """The recipe's text, and what was found. `files` is its `[model]`; `spell` writes a location for it."""
    with tempfile.TemporaryDirectory() as scratch:
        scan = functools.partial(_scanned, scratch=scratch, listener=listener)
        stage, context = _look(photos, files, wishes.references, scan)
        with contextlib.closing(context.session.worker):
            gpu = describe_gpu(context.session)
            edits = bool(context.recipe.reference_count)  # whose photos show no one subject
            curates = not (context.model.is_toy or edits) if wishes.curate is None else wishes.curate
            seen = first_look(context, wishes.trigger, wishes.overrides) if curates else FirstLook()
        text, found = _written(stage, context, gpu, seen, photos, files, wishes, spell)
        recipe = checked_recipe(tomllib.loads(text), "init", str(wishes.file.absolute().parent))
        check_destinations(recipe)
        if seen.model:
            keep_vectors(context.store, recipe)
        elif wishes.curate is None and not (curates or edits):
            found.append("For a miniature, the photos are not checked for strangers. --curate does that.")
        # Counted as the recipe stands, since its captions, masks and resolution decide what is one.
        settings = recipe.model_dump(mode="json", exclude_unset=True, exclude={"curate", "automask"})
        settings["model"] = dict(files)  # without a training adapter, which would be asked of the hub
        if problems := len(all_problems(scan(settings)[1])):
            count = "1 problem" if problems == 1 else f"{problems:,} problems"
            found.append(f"{count} in the images; see `safelight inspect`.")
    return text, found


def _override(recipe: dict[str, Any], overrides: Sequence[str], saves_every: int) -> None:
    """Saves and previews follow an overridden length, and previews the saves, unless they are set too."""
    given: dict[str, Any] = tomllib.loads(tomlkit.dumps(recipe))
    apply_overrides(given, overrides)
    steps, named = given["train"].get("steps"), {override.partition("=")[0].strip() for override in overrides}
    if "train.save_every" in named:
        saves_every = given["train"]["save_every"]
    elif type(steps) is int:
        saves_every = usual_save_every(steps)
    apply_overrides(recipe, {"train.save_every": saves_every, "train.sample_every": saves_every})
    apply_overrides(recipe, overrides)


def _written(
    scan: ScanStage,
    context: StageContext,
    gpu: DeviceInfo,
    seen: FirstLook,
    photos: str,
    files: Mapping[str, Any],
    wishes: Wishes,
    spell: Callable[[str], str],
) -> tuple[str, list[str]]:
    caption, autocaption = wishes.caption, wishes.autocaption
    model, items, gib = context.model, context.items().to_pydict(), gpu.gib or 0
    count, named_by_folder = len(items["path"]), context.summary["datasets"][0]["layout"] == "kohya"
    dataset, looked_at = scan.summary["datasets"][0], context.recipe.datasets[0]
    has_kohya_names = named_by_folder and not (autocaption or caption)

    def from_folder(path: str) -> str | None:
        """The caption that a folder such as `10_sks dog` gives."""
        folders = map(REPEATS.fullmatch, [Path(photos).name, *path.split("/")[:-1]])
        return next((found[2] for found in folders if found), None) if has_kohya_names else None

    pairs = zip(items["caption"], items["path"], strict=True)
    bare = sum(text == _UNCAPTIONED and from_folder(path) is None for text, path in pairs)
    offers, generates = dataset["offers"], autocaption and bare > 0
    edits = scan.summary.get("most references", 0)
    if edits and bare and not caption:
        raise UserError(
            f"{counted(bare, 'image')} of this edit would have no instruction. "
            'Give one for all, as in --caption "make it a sketch", or put a .txt file beside each.'
        )
    sizes = zip(items["original_width"], items["original_height"], strict=True)
    resolution = _resolution(model, [math.sqrt(width * height) for width, height in sizes])
    why = f"the images are smaller than the model's {model.resolution}"
    largest, max_batch_size = model.family.starting_limits(model, gib)
    vram, precision = vram_on(model, gpu, edits), None if model.is_toy else _precision(gpu)
    quantize = mildest_quantization(vram, gpu)
    largest = model.resolution // 2 if vram.least <= gib < vram.nf4 else largest
    if resolution > largest:
        resolution, why = largest, f"{model.resolution} would not fit this GPU"
    is_unused = bool(caption) and not bare
    class_word = seen.class_word or class_of_names().get(noun_of(photos))
    caption, is_large = (
        caption or usual_caption(photos, wishes.trigger or "sks", seen.class_word),
        count >= _MANY,
    )
    batch_size = 4 if model.is_toy else max_batch_size if is_large else 1
    steps = 300 if model.is_toy else int(min(10_000, max(600, round(40 * count / batch_size, -2))))

    hardware = f"{gpu.name}, {gib:.0f} GiB" if gib else "no usable GPU" if gpu.problem else "no GPU"
    found = [f"{count:,} images, {count - bare:,} with captions; {model.family.title}; {hardware}."]
    applied = {"trigger", "unescape", "keep_separator", *(["masks"] if "mask" in offers else [])}
    found += [note for topic, note in dataset["notes"].items() if topic not in applied]
    found += scan.summary["notes"] + seen.notes
    if "mask" in offers:
        found.append("The -masklabel files are used as loss masks. Remove mask to train on whole images.")
    if column := looked_at.columns.caption:
        found.append(f"The captions are taken from the column {column}, the only one with text.")
    if looked_at.mask:
        found.append(f"{spell(looked_at.mask)} is used as loss masks. Remove mask to train on whole images.")
    if is_unused:
        found.append("Every image has a caption, so the one of --caption is only for images that you add.")
    if bare and not (generates or edits):
        found.append(f"To have a model write the {bare:,} missing captions, run init with --autocaption.")
    if gpu.problem:
        found.append(f"{gpu.problem} Until then training runs on the CPU. Afterwards, run init again.")
    elif gib < vram.least:
        lack = "This GPU is too small to train" if gib else "Without a GPU it takes days to train"
        found.append(f"{lack} {model.family.title}. The recipe works as it is on another machine.")
    if model.is_distilled and model.family.training_adapter and not model.is_toy:
        files = {**files, "training_adapter": model.family.training_adapter}
        found.append(f"{model.label} is distilled, so it trains with an adapter that keeps it so.")
    elif remark := model.distillation_warning or model.distillation_doubt:
        found.append(remark)

    recipe = tomlkit.document().add(tomlkit.comment(f"For {found[0]}")).add(tomlkit.nl())
    recipe["name"] = tomlkit.item(wishes.file.stem if wishes.name is None else wishes.name).comment(
        "names the files"
    )
    recipe["model"] = {name: _spelled(value, spell) for name, value in files.items()}
    first = _table(
        path=spell(photos),
        caption=(
            caption if is_unused or (bare and not generates) else None,
            "for images without a .txt file; prompt with it",
        ),
        references=[spell(folder) for folder in looked_at.references] or None,
        columns=_inline(columns) if (columns := looked_at.columns.keyed()) else None,
        mask=spell(looked_at.mask)
        if looked_at.mask
        else (spell(photos) if "mask" in offers else None, "the -masklabel files"),
        unescape=(offers.get("unescape"), "the backslashes before brackets are not trained"),
    )
    held_out = (
        [_table(path=spell(photos), split=offers["held_out"], held_out=True)] if "held_out" in offers else []
    )
    recipe["datasets"] = AoT([first])
    trigger = wishes.trigger or ("sks" if generates or "trigger" in offers else None)
    separator = "|||" if "keep_separator" in offers else None
    if trigger or separator:
        recipe["captions"] = _table(
            trigger=(trigger, "in every caption; prompt with it"), keep_separator=separator
        )
    if generates:
        recipe["autocaption"] = _table(
            model=(Autocaption().local_model, "for images without a .txt file"),
            rewrite=(True, 'without openings such as "In this image"'),
            class_word=(class_word, "the trigger goes where a caption names this"),
        )
    if seen.model:
        recipe["curate"] = _table(drop=([], 'it only reports; ["stranger", "mismatch"] leaves those out'))
    why = "the model's own" if resolution == model.resolution else why
    recipe["buckets"] = _table(resolution=(resolution, why))
    cache: dict[str, Any] = {"precision": precision}
    if vram.least <= gib and model.family.large_encoders and (gib < vram.text) != (quantize == "nf4"):
        fits = "the text encoder in 8 bits, to fit this GPU" if gib < vram.text else "it fits as it is"
        cache["quantize_text"] = gib < vram.text, fits
    if any(cache.values()):
        recipe["cache"] = _table(**cache)
    share = min(0.1, round(100 / count, 6)) if is_large else None
    if edits and not is_large and count >= _FEWEST_PAIRS:  # only unseen references show a learned edit
        share = 0.2
    recipe["validation"] = _table(
        share=(share, "held out, to find the checkpoint before overfitting"),
        group_duplicates=is_large or None,
        repeats=(2, "noise levels for each image of the learning check"),
    )
    recipe["method"] = _table(
        kind="lora", rank=(32 if is_large else 16, "higher holds more detail, in a larger file")
    )
    toy_rate = tomlkit.value("2e-3"), "for a toy model; a real one wants about 1e-4"
    recipe["train"] = _table(
        steps=(steps, "raise it later, and the run resumes from where it ended"),
        save_every=(usual_save_every(steps), "steps between checkpoints"),
        sample_every=(
            usual_save_every(steps),
            "steps between previews; at a checkpoint they serve its evaluation too",
        ),
        batch_size=batch_size,
        learning_rate=toy_rate if model.is_toy else tomlkit.value("1e-4"),
        shift=(1 if model.family.is_flow else None, "half the steps at low noise, where likeness is learned"),
        precision=(precision, "half the memory of this GPU's default"),
        quantize=(quantize, "shrinks the frozen weights, to fit this GPU"),
    )
    rows = itertools.islice(zip(items["caption"], items["path"], strict=True), 1000)
    fallback = "" if generates else caption
    captions = [text if text != _UNCAPTIONED else from_folder(path) or fallback for text, path in rows]
    plain = None
    if bare == count and not (generates or edits):
        plain = triggered(caption, Captions(trigger=trigger), False)
    elif seen.class_word and not edits:
        plain = plain_prompt(captions, trigger, seen.class_word)
    prompts = tomlkit.item(prompts_in_new_places(plain, captions)).multiline(True) if plain else None
    recipe["evaluate"] = _table(
        prompts=prompts,
        prompt_model=(seen.model and _spelled(seen.model, spell), "scores how well samples follow them"),
        steps=(_judging_steps(context.recipe.evaluate.steps or 0), "enough to choose a checkpoint by"),
        adaptive=(True, "fewer samples of checkpoints that fall behind"),
    )
    recipe["export"] = _table(
        to=(wishes.export_to or "out", "such as a folder in ComfyUI's models/loras"),
        checkpoint=("best", "chosen by its samples"),
        snapshots=(True, "a file to try at each checkpoint, in snapshots/"),
    )
    if wishes.overrides:
        _override(recipe, wishes.overrides, usual_save_every(steps))
    offered: list[tuple[str, dict[str, Any]]] = (
        [("To measure the validation loss on that split", {"datasets": AoT(held_out)})] if held_out else []
    )
    if prior := offers.get("prior"):
        table = {"path": spell(f"{photos}/{prior['path']}"), "prompt": prior["prompt"]}
        offered.append(("To train on the class images too", {"prior": table}))
    if seen.class_word and not looked_at.mask and "automask" not in recipe:
        offered.append(("To learn less of the photos' backgrounds", {"automask": {}}))
    if bare and not (generates or edits):
        offered.append(
            ("To have the missing captions written (then set captions.trigger)", {"autocaption": {}})
        )
    return tomlkit.dumps(recipe) + "".join(_commented_out(*offer) for offer in offered), found
