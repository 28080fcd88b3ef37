"""The `inspect` command."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ...configs import Recipe, UserError
from ...tasks.engine.session import Session
from ...tasks.stages.scan import ScanStage, problem_line
from ...tasks.tools.caption_files import write_captions
from ...tasks.tools.dataset_page import write_page
from ...tasks.tools.inspection import inspect, scanned
from ..output.terminal import Display, out, say, table

_SHOWN_ITEMS = 50
_SHOWN_CAPTION = 160
_BAR = 30


def inspect_recipe(
    recipe: Recipe,
    previews: Path | None,
    answer: dict[str, Any],
    *,
    quiet: bool,
    page: Path | None = None,
    captions: bool = False,
) -> None:
    with Display() as display:
        display.working("reading")
        stage, context = scanned(Session(recipe, display, planning=True), compare_all=bool(page))
        answer.update(inspect(stage, context, previews), status="done")
        if page and answer["items"]:
            write_page(context, answer, page.absolute())
            answer["page"] = str(page.absolute())
        if captions:
            answer["caption_files"], notes = write_captions(stage)
            answer["notes"] += notes
    if not quiet:
        _show(answer)
    if refusal := _refusal(stage, has_items=bool(answer["items"])):
        answer["refusal"] = refusal
        say(f"A run would be refused. {refusal}", "red")


def _refusal(stage: ScanStage, *, has_items: bool) -> str | None:
    """Why a run would be refused. With no item to show, a fault in the data fails this command too."""
    try:
        stage.check_data()
    except UserError as error:
        if not has_items:
            raise
        return str(error).partition("\n")[0]
    return None if has_items else "No image fits a bucket."


def _size(size: list[int]) -> str:
    return "×".join(map(str, size))


def _show(found: dict[str, Any]) -> None:
    items = found["items"]
    if items:
        rows = [
            (
                item["path"] + ("" if item["split"] == "train" else f" ({item['split']})"),
                _size(item["bucket"]),
                f"{item['cropped']:.0%}",
                item["tokens"],
                item["caption"][:_SHOWN_CAPTION] + "…" * (len(item["caption"]) > _SHOWN_CAPTION),
            )
            for item in items[:_SHOWN_ITEMS]
        ]
        out.print(table(("Image", "Bucket", "Cropped", "Tokens", "Caption"), rows, ("Cropped", "Tokens")))
        if len(items) > _SHOWN_ITEMS:
            say(f"and {len(items) - _SHOWN_ITEMS:,} more; --json lists them all", "dim")
        most = found["buckets"][0]["items"]
        bars = [
            (_size(b["bucket"]), f"{b['items']:,}", "█" * max(1, _BAR * b["items"] // most))
            for b in found["buckets"]
        ]
        say()
        out.print(table(("Bucket", "Images", ""), bars, ["Images"]))
        cropped = [item["cropped"] for item in items]
        say(
            f"\n{len(items):,} examples (layout: {', '.join(found['layouts'])}). Cropping takes "
            f"{sum(cropped) / len(items):.1%} on average and {max(cropped):.0%} at most; "
            f"{sum(item['enlarged'] for item in items):,} are enlarged."
        )
    for note in found["notes"]:
        say(note, "yellow")
    if items or found["problems"]:
        say(f"\nProblems: {len(found['problems']):,}" if found["problems"] else "No problems.", "bold")
    for problem in found["problems"]:
        say(problem_line(problem), "yellow")
    if found["contact_sheet"]:
        say(f"\nContact sheet: {found['contact_sheet']}")
    if "page" in found:
        say(f"\nPage: {found['page']}")
    if "caption_files" in found:
        say(f"\nWrote {len(found['caption_files']):,} caption files beside their images.")
