"""The dataset: its grid, its captions, and adding to it."""

from __future__ import annotations

import contextlib
from dataclasses import asdict, dataclass
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Response

from ...api.datasets.browsing import FILTERS, Card, DatasetView
from ...api.datasets.caption_editing import Caption, CaptionFile, Replacement
from ...api.edited_files import Changed
from ...api.recipes import editing
from ...api.running import Selection
from ...api.values import message_of
from ...configs import SafelightError, UserError
from ...configs.errors import counted, some
from ..rendering import go_to, notice, render
from ..site import Form, Site, TheSite, keep, text, uploads

router = APIRouter()
_FOR_GOOD = {"Cache-Control": "private, max-age=31536000, immutable"}
_NO_PICTURE = '<svg xmlns="http://www.w3.org/2000/svg"/>'


@dataclass
class Choice:
    """What the grid shows."""

    recipe: str
    show: str = "all"
    search: str = ""
    page: int = 1
    masks: int = 1


Chosen = Annotated[Choice, Depends()]


def _view(site: Site, recipe: str) -> DatasetView:
    return site.workspace.last_view(recipe) or site.workspace.view(recipe)


def _caption(view: DatasetView, card: Card) -> Caption | str | None:
    """A string says why its file cannot be read."""
    try:
        return card.caption_file.read(view.places.checked) if card.caption_file else None
    except (UserError, OSError) as error:
        return message_of(error)


def _grid(site: Site, view: DatasetView, choice: Choice) -> dict[str, Any]:
    page = view.page(choice.show, choice.search, choice.page)
    return {
        "file": choice.recipe,
        "choice": asdict(choice),
        "view": view,
        "page": page,
        "filters": FILTERS,
        "captions": {card.id: _caption(view, card) for card in page.cards},
        "left_out": editing.left_out(site.workspace.recipe(choice.recipe)),
    }


@router.get("/dataset")
def dataset(site: TheSite, choice: Chosen) -> Response:
    """At once, from the last scan. The page then asks whether that still holds."""
    recipe, view = site.workspace.recipe(choice.recipe), site.workspace.last_view(choice.recipe)
    values = _grid(site, view, choice) if view else {"file": choice.recipe, "choice": asdict(choice)}
    return render("dataset.html", recipe=recipe, **values)


@router.get("/dataset/grid")
def grid(site: TheSite, choice: Chosen) -> Response:
    return site.later(
        "Looking at the images",
        lambda listener: site.workspace.view(choice.recipe, listener),
        lambda view: render("parts/grid.html", **_grid(site, view, choice)),
    )


@router.get("/dataset/check")
def check(site: TheSite, choice: Chosen, seen: str) -> Response:
    newest = next(iter(site.workspace.entry(choice.recipe).runs), None)  # first, as it may be just ending
    is_stale = True
    with contextlib.suppress(SafelightError):  # the grid then says what is wrong
        is_stale = (
            site.workspace.view(choice.recipe).page(choice.show, choice.search, choice.page).digest != seen
        )
    helping = None
    if newest and newest.record.until:
        is_wanted = editing.is_on(newest.recipe, newest.record.until)
        helping = newest if newest.is_live or (newest.record.status == "failed" and is_wanted) else None
    return render(
        "parts/check.html", "stale" if is_stale else "", choice=asdict(choice), seen=seen, run=helping
    )


def _picture(jpeg: bytes | None, headers: dict[str, str]) -> Response:
    return (
        Response(jpeg, 200, headers, "image/jpeg")
        if jpeg
        else Response(_NO_PICTURE, media_type="image/svg+xml")
    )


@router.get("/dataset/picture")
def picture(site: TheSite, recipe: str, card: str, masks: bool = True) -> Response:
    jpeg = None
    with contextlib.suppress(SafelightError):  # it has changed since the scan, which the page is finding out
        jpeg = _view(site, recipe).thumbnail(card, masks)
    return _picture(jpeg, _FOR_GOOD)


@router.get("/dataset/left-out")
def left_out_picture(site: TheSite, recipe: str, dataset: int, path: str) -> Response:
    return _picture(_view(site, recipe).left_out_thumbnail(dataset, path), {})


def _caption_file(view: DatasetView, card: str) -> CaptionFile:
    if not (file := view.card(card).caption_file):
        raise UserError("That caption lies in a table or an archive. Edit it there.")
    return file


@router.post("/dataset/caption")
def save_caption(site: TheSite, recipe: str, card: str, form: Form) -> Response:
    view, mine = _view(site, recipe), text(form, "caption")
    file, version = _caption_file(view, card), text(form, "replacing") or text(form, "version")
    try:
        return render(
            "parts/caption_state.html", version=file.save(mine, version, view.places.checked).version
        )
    except Changed:
        theirs = file.read(view.places.checked)
        if theirs.text == mine.strip():
            return render("parts/caption_state.html", version=theirs.version)
        return render("parts/caption_state.html", version=text(form, "version"), theirs=theirs)
    except (UserError, OSError) as error:
        return render("parts/caption_state.html", version=text(form, "version"), error=message_of(error))


@router.post("/dataset/leave-out")
def leave_out(site: TheSite, recipe: str, dataset: int, path: str, out: bool, card: str) -> Response:
    editing.leave_out(site.workspace.path(recipe), dataset, path, is_out=out)
    return render("parts/leave_out.html", file=recipe, dataset=dataset, path=path, is_out=out, name=card)


@router.post("/dataset/add")
def add(site: TheSite, recipe: str, form: Form) -> Response:
    added = site.workspace.add_photos(
        recipe, int(text(form, "dataset") or 0), uploads(form, "files", "folder")
    )
    lines = [f"Added {counted(added.images, 'image')} and {counted(added.captions, 'caption')}."]
    if added.there_already:
        lines.append(f"There already: {counted(added.there_already, 'file')}.")
    if added.renamed:
        lines.append(f"Renamed, as their names were taken: {some(added.renamed, 3)}.")
    if added.passed_over:
        lines.append(
            f"Not added, as they are no images or would replace a caption: {some(added.passed_over, 3)}."
        )
    kind = "good" if added.images or added.captions else "doubt"
    return notice("parts/message.html", "rescan", kind=kind, message=" ".join(lines))


@router.post("/dataset/help")
def have_a_model_help(site: TheSite, recipe: str, stage: str) -> Response:
    editing.turn_on(site.workspace.path(recipe), stage)
    site.workspace.enqueue(recipe, selection=Selection(until=stage))
    return Response(status_code=204, headers={"HX-Trigger": "rescan"})


@router.post("/dataset/do-without")
def do_without(site: TheSite, recipe: str, stage: str) -> Response:
    editing.turn_off(site.workspace.path(recipe), stage)
    return go_to("/dataset", recipe=recipe)


@router.post("/dataset/find")
def find(site: TheSite, recipe: str, form: Form) -> Response:
    wish, whole_words = (text(form, "find"), text(form, "replace")), "whole_words" in form

    def show(found: Replacement) -> Response:
        keep(site.replacements, found.id, found)
        return render("parts/replacement.html", file=recipe, found=found)

    return site.later(
        "Reading the captions",
        lambda listener: site.workspace.view(recipe, listener).replacement(*wish, whole_words=whole_words),
        show,
    )


def _replacement(site: Site, name: str) -> Replacement:
    if name not in site.replacements:
        raise UserError("The app no longer has that replacement. Preview it again.")
    return site.replacements[name]


@router.post("/dataset/replace")
def replace(site: TheSite, recipe: str, id: str) -> Response:
    (found := _replacement(site, id)).apply()
    return render("parts/replacement.html", "rescan", file=recipe, found=found, is_done=True)


@router.post("/dataset/undo")
def undo(site: TheSite, id: str) -> Response:
    message = "The captions are as they were."
    if kept := _replacement(site, id).undo():
        message = f"Undone, but for those that have been edited since: {some(kept)}."
    return render("parts/message.html", "rescan", kind="doubt" if kept else "good", message=message)
