"""A first recipe for a folder of photos, from a look at them, at the model and at the card."""

from __future__ import annotations

import contextlib
import json
import math
import re
import statistics
import tempfile
from pathlib import Path

from ..configs import load_recipe
from ..data.models.description import BaseModelInfo
from ..trainer.job import Job
from .reports import Observer
from .run import Run
from .scan import check_data

_UNCAPTIONED = "\x7funcaptioned"
_MANY = 60  # from here on, a tenth held out is enough to judge by


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "")


def _resolution(model: BaseModelInfo, sides: list[float]) -> int:
    """Enlarged pictures teach blur, so small ones lower it: to half the model's own at most."""
    step = 64 if model.resolution >= 512 else 32
    return (
        model.resolution
        if model.is_toy
        else max(model.resolution // 2, min(model.resolution, int(statistics.median(sides)) // step * step))
    )


def first_recipe(
    photos: str, source: str, written: tuple[str, str], caption: str | None, observer: Observer
) -> tuple[str, list[str]]:
    """The recipe's text, and what was found. `written` is how the recipe spells `photos` and `source`."""
    with tempfile.TemporaryDirectory() as scratch:
        places = {"store": f"{scratch}/store", "export": {"to": f"{scratch}/out"}}
        dataset = {"path": photos, "caption": _UNCAPTIONED}
        run = Run(
            load_recipe({"model": {"source": source}, "datasets": [dataset], **places}),
            observer,
            planning=True,
        )
        check_data(run)
        with contextlib.closing(run.child):
            card = run.child.call(
                "readiness.describe_device",
                Job(recipe=run.recipe, model=run.model, digests={}),
                {},
                lambda _: None,
            )
    model, items, problems = run.model, run.items.to_pydict(), len(run.scan.problems)
    named_by_folder = run.summary["datasets"][0]["layout"] == "kohya"
    count, bare = len(items["path"]), 0 if named_by_folder else items["caption"].count(_UNCAPTIONED)
    resolution = _resolution(
        model,
        [math.sqrt(w * h) for w, h in zip(items["original_width"], items["original_height"], strict=True)],
    )
    batch = (
        4 if model.is_toy or ((card["gib"] or 0) >= 22 and count >= _MANY and not model.family.has_t5) else 1
    )
    steps = 300 if model.is_toy else min(10_000, max(600, round(40 * count / batch, -2)))
    noun = " ".join(re.findall(r"[^\W\d_]+", Path(photos).stem)).lower()
    noun = (
        "subject" if noun in ("", "photos", "images", "img", "pictures", "data", "dataset", "train") else noun
    )
    caption = caption or f"a photo of a sks {noun}"

    hardware = f"{card['name']}, {card['gib']:.0f} GiB" if card["gib"] else "no GPU"
    found = [f"{count:,} images, {count - bare:,} with captions; {model.family.title}; {hardware}."]
    found += [f"{problems:,} problems in the images; `safelight inspect` lists them."] * bool(problems)
    if not model.is_toy and (card["gib"] or 0) < (
        30 if model.family.has_t5 else 11 if model.resolution > 768 else 5
    ):
        found.append(
            f"This machine is too small to train {model.family.title}. The recipe works as it "
            f"is on a larger one."
        )
    lines = [
        f"# For {found[0]}",
        "",
        "[model]",
        f"source = {_quoted(written[1])}",
        "",
        "[[datasets]]",
        f"path = {_quoted(written[0])}",
    ]
    if bare:
        lines.append(f"caption = {_quoted(caption)}  # for images without a .txt file; prompt with it")
    if resolution != model.resolution:
        lines += [
            "",
            "[buckets]",
            f"resolution = {resolution}  # the images are smaller than the model's {model.resolution}",
        ]
    if count >= _MANY:
        lines += [
            "",
            "[validation]",
            f"share = {min(0.1, round(100 / count, 6))}  # held out, to find the checkpoint "
            f"before overfitting",
        ]
    lines += ["", "[method]", 'kind = "lora"', f"rank = {32 if count >= _MANY else 16}"]
    lines += [
        "",
        "[train]",
        f"steps = {int(steps)}  # raise it later, and the run goes on from where it ended",
        f"batch_size = {batch}",
    ]
    lines.append(
        "learning_rate = 2e-3  # for a toy model; a real one wants about 1e-4"
        if model.is_toy
        else "learning_rate = 1e-4"
    )
    if bare == count:
        lines += ["", "[evaluate]", f"prompts = [{_quoted(caption)}, {_quoted(f'{caption} on a beach')}]"]
    return "\n".join(lines) + "\n", found
