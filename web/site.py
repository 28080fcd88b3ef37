"""What the screens share: the workspace, slow work, and the files that pages link to."""

from __future__ import annotations

import contextvars
import secrets
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future, wait
from typing import Annotated, Any, TypeVar
from urllib.parse import quote

from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import StreamingResponse
from starlette.datastructures import FormData, UploadFile

from ..api.datasets.caption_editing import Replacement
from ..api.datasets.uploads import MOST_FILES, Upload
from ..api.values import Event, Listener, Note, Progress, message_of
from ..api.workspace import Workspace
from ..configs import UserError
from .rendering import file_name, render

Answer = TypeVar("Answer")
_KEPT = 50
router = APIRouter()


class Work:
    """It runs on a thread of its own, while a page asks how it stands."""

    def __init__(
        self, title: str, do: Callable[[Listener], Answer], show: Callable[[Answer], Response]
    ) -> None:
        self.id, self.title, self._show = secrets.token_hex(8), title, show
        self.progress: Progress | None = None
        self.waiting: str | None = None
        self.future: Future[Any] = Future()

        def run() -> None:
            try:
                self.future.set_result(do(self._hear))
            except Exception as error:
                self.future.set_exception(error)

        # A daemon, unlike a pool's threads, which would hold up Ctrl-C.
        threading.Thread(target=contextvars.copy_context().run, args=[run], daemon=True).start()

    def _hear(self, event: Event) -> None:
        self.waiting = event.message if isinstance(event, Note) and event.level == "waiting" else None
        self.progress = event if isinstance(event, Progress) else self.progress

    def answer(self, seconds: float) -> Response:
        if not wait([self.future], seconds).done:
            return render("parts/working.html", work=self)
        if error := self.future.exception():
            return render("parts/message.html", kind="error", message=message_of(error))
        return self._show(self.future.result())


class Site:
    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.works: dict[str, Work] = {}
        self.doctor: Work | None = None
        self.replacements: dict[str, Replacement] = {}
        self.files: dict[str, tuple[str, str]] = {}
        """The recipe and the location of each. A request names no path, only one of these."""
        self._names: dict[tuple[str, str], str] = {}

    def later(
        self, title: str, do: Callable[[Listener], Answer], show: Callable[[Answer], Response]
    ) -> Response:
        """The answer if it comes at once, and else an element that waits for it."""
        work = Work(title, do, show)
        keep(self.works, work.id, work)
        return work.answer(0.4)

    def link(self, recipe: str, location: str) -> str:
        name = self._names.setdefault((recipe, location), secrets.token_hex(8))
        self.files[name] = recipe, location
        return f"/files/{name}"


def keep(kept: dict[str, Answer], name: str, value: Answer) -> None:
    kept[name] = value
    for oldest in list(kept)[:-_KEPT]:
        kept.pop(oldest, None)


async def _site(request: Request) -> Site:
    return request.app.state.site


async def _form(request: Request) -> AsyncIterator[FormData]:
    async with request.form(max_files=MOST_FILES, max_fields=5000, max_part_size=8 * 2**20) as form:
        yield form


TheSite = Annotated[Site, Depends(_site)]
Form = Annotated[FormData, Depends(_form)]


def text(form: FormData, name: str) -> str:
    return value.replace("\r\n", "\n") if isinstance(value := form.get(name), str) else ""


def uploads(form: FormData, *names: str) -> list[Upload]:
    files = (value for name in names for value in form.getlist(name))
    return [
        Upload(each.filename, each.file) for each in files if isinstance(each, UploadFile) and each.filename
    ]


@router.get("/work/{name}")
def work(site: TheSite, name: str) -> Response:
    if not (
        found := site.works.get(name) or (site.doctor if site.doctor and site.doctor.id == name else None)
    ):
        return render("parts/message.html", kind="error", message="That has been forgotten. Reload the page.")
    return found.answer(1)


@router.get("/files/{name}")
def file(site: TheSite, name: str) -> Response:
    if name not in site.files:
        raise UserError("That link is from before the app was started. Reload its page.")
    size, chunks = site.workspace.chunks(*site.files[name])
    own = file_name(site.files[name][1])
    is_picture = own.endswith(".png")
    headers = {
        "Content-Length": str(size),
        "Content-Disposition": f"{'inline' if is_picture else 'attachment'}; filename*=UTF-8''{quote(own)}",
    }
    if is_picture:  # none is ever written again under the same name
        headers["Cache-Control"] = "private, max-age=86400"
    return StreamingResponse(chunks, 200, headers, "image/png" if is_picture else "application/octet-stream")
