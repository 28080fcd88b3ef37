"""The `inspect` command."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from ...api.datasets import inspection
from ...api.datasets.items import InspectedItem, Inspection, NoItems
from ..output.answers import Answer
from ..output.display import Display
from ..output.terminal import out, say, table

_SHOWN_ITEMS = 50
_SHOWN_CAPTION = 160
_BAR = 30


def inspect(
    source: str,
    overrides: Sequence[str],
    model: str | None,
    previews: Path | None,
    page: Path | None,
    captions: bool,
    masks: Path | None,
    answer: Answer,
) -> None:
    def show(found: Inspection) -> None:
        answer.give(found)
        if not answer.is_json:
            _show(found)

    try:
        with Display("reading") as display:
            found = inspection.inspect(
                source,
                set=overrides,
                model=model,
                previews=previews,
                page=page,
                save_captions=captions,
                save_masks=masks,
                listener=display,
            )
    except NoItems as error:
        show(error.inspection)
        raise
    show(found)
    if found.refusal:
        say(f"A run would be refused. {found.refusal}", "red")


def _shortened(caption: str) -> str:
    return caption if len(caption) <= _SHOWN_CAPTION else f"{caption[:_SHOWN_CAPTION]}…"


def _size(size: tuple[int, int]) -> str:
    return "×".join(map(str, size))


def _split(item: InspectedItem) -> str:
    return "" if item.split == "train" else f" ({item.split})"


def _show(found: Inspection) -> None:
    items = found.items
    if found.buckets:
        rows = [
            (
                item.path + _split(item),
                _size(item.bucket),
                f"{item.cropped:.0%}",
                item.tokens,
                _shortened(item.caption),
            )
            for item in items[:_SHOWN_ITEMS]
        ]
        out.print(table(("Image", "Bucket", "Cropped", "Tokens", "Caption"), rows, ("Cropped", "Tokens")))
        if len(items) > _SHOWN_ITEMS:
            say(f"and {len(items) - _SHOWN_ITEMS:,} more; --json lists them all", "dim")
        most = found.buckets[0].items
        bars = [
            (_size(b.bucket), f"{b.items:,}", "█" * max(1, _BAR * b.items // most)) for b in found.buckets
        ]
        say()
        out.print(table(("Bucket", "Images", ""), bars, ["Images"]))
        items = [item for item in items if item.split != "dropped"]
        cropped = [item.cropped for item in items]
        say(
            f"\n{len(items):,} examples (layout: {', '.join(found.layouts)}). Cropping takes "
            f"{sum(cropped) / len(items):.1%} on average and {max(cropped):.0%} at most; "
            f"{sum(item.enlarged for item in items):,} are enlarged."
        )
    for note in found.notes:
        say(note, "yellow")
    flagged = {f"{i.path} {reason}{_split(i)}": None for i in found.items for reason in i.reasons}
    if flagged:
        say(f"\nFlags: {len(flagged):,}", "bold")
        for line in flagged:
            say(line, "yellow")
    if found.problems or (items and not flagged):
        say(f"\nProblems: {len(found.problems):,}" if found.problems else "No problems.", "bold")
    for problem in found.problems:
        say(problem, "yellow")
    if found.contact_sheet:
        say(f"\nContact sheet: {found.contact_sheet}")
    if found.page:
        say(f"\nPage: {found.page}")
    if found.caption_files is not None:
        say(f"\nWrote {len(found.caption_files):,} caption files beside their images.")
    if found.mask_files is not None:
        say(f"\nWrote {len(found.mask_files):,} masks.")
