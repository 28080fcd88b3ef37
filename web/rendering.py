"""Templates, in which every value stays text and shows no credential."""

from __future__ import annotations

import re
from collections.abc import Iterable
from contextvars import ContextVar
from datetime import datetime
from pathlib import Path, PureWindowsPath
from typing import Any
from urllib.parse import urlencode

import jinja2
from fastapi import Request, Response
from markupsafe import Markup, escape

from ..api.datasets import uploads
from ..api.recipes.editing import stage_at_fault
from ..configs.errors import counted
from ..configs.redaction import known_secrets, redacted, without
from ..configs.text import inert
from ..configs.units import size_text, time_text
from .charts import chart

_secrets: ContextVar[list[str]] = ContextVar("secrets")
_FOR_THE_TERMINAL = re.compile(r"`safelight |(^| )--[a-z]|\binit\b|^The last run has")


def url(path: str, /, **parameters: object) -> str:
    given = {name: value for name, value in parameters.items() if value not in (None, "")}
    return f"{path}?{urlencode(given, doseq=True, errors='replace')}" if given else path


def file_name(location: str) -> str:
    return PureWindowsPath(location).name


def _editable(text: str) -> Markup:
    """For a field, whose text has to come back as it is."""
    return escape(without(_secrets.get(), text))


def _shown(value: object) -> object:
    if value is None:
        return ""
    return inert(without(_secrets.get(), value)) if type(value) is str else value  # a subclass is markup


def _prose(text: str) -> Markup:
    """One of Safelight's own sentences, which may have `code` in it."""
    parts = inert(redacted(text)).split("`")
    marked = (Markup("<code>{}</code>").format(part) if n % 2 else part for n, part in enumerate(parts))
    return Markup().join(marked) if len(parts) % 2 else escape("`".join(parts))


def _help(text: str) -> Markup:
    """The schema's, without its links into the manual."""
    return _prose(re.sub(r"\[([^]`]+)\]\([\w.#-]+\)", r"\1", text))


def _without_commands(notes: Iterable[str]) -> list[str]:
    """Less the sentences that send the user to the terminal for what a button here does."""
    sentences = (re.split(r"(?<=\.) (?=[A-Z`-])", note) for note in notes)
    kept = (" ".join(each for each in own if not _FOR_THE_TERMINAL.search(each)) for own in sentences)
    return list(filter(None, kept))


def _roughly(seconds: float) -> str:
    if seconds < 55:
        return f"{max(5, 5 * round(seconds / 5))} s"
    return time_text(60 * round(seconds / 60)).removesuffix(" 00 s")


def _when(moment: datetime | str) -> str:
    moment = (datetime.fromisoformat(moment) if isinstance(moment, str) else moment).astimezone()
    return f"{moment:%Y-%m-%d %H:%M}"


_templates = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    finalize=_shown,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.globals |= {
    "url": url,
    "chart": chart,
    "counted": counted,
    "uploads": uploads,
    "stage_at_fault": stage_at_fault,
}
_templates.filters |= {
    "editable": _editable,
    "prose": _prose,
    "help": _help,
    "without_commands": _without_commands,
    "file_name": file_name,
    "when": _when,
    "size": size_text,
    "duration": time_text,
    "roughly": _roughly,
    "number": "{:,}".format,
}


def render(template: str, events: str = "", **values: Any) -> Response:
    """`events` are sent to the page's script, once the answer is in its place."""
    _secrets.set(known_secrets())
    page = _templates.get_template(template).render(values).encode(errors="replace")
    return Response(page, 200, {"HX-Trigger-After-Settle": events} if events else {}, "text/html")


def go_to(path: str, /, **parameters: object) -> Response:
    return Response(headers={"HX-Redirect": url(path, **parameters)})


def notice(template: str, events: str = "", **values: Any) -> Response:
    """An answer that goes to the foot of the window, wherever it was asked for."""
    response = render(template, events, **values)
    response.headers.update({"HX-Retarget": "#notice", "HX-Reswap": "innerHTML", "HX-Reselect": ".message"})
    return response


def failure(request: Request, message: str, status: int) -> Response:
    if "hx-request" in request.headers:
        return notice("parts/message.html", kind="error", message=message)
    response = render("error.html", message=message)
    response.status_code = status
    return response
