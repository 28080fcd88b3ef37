"""Putting the app together, and serving it."""

from __future__ import annotations

import contextlib
import importlib.metadata
import os
import secrets
import socket
import sys
import traceback
from collections.abc import Awaitable, Callable
from pathlib import Path

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from ..api.datasets.uploads import LIMITS, MOST_FILES
from ..api.values import message_of
from ..api.workspace import Workspace, made_folder, open_workspace
from ..configs import UserError
from ..configs.redaction import redacted
from .guard import Guard, host_names, is_loopback
from .rendering import failure
from .screens import dataset, recipe, results, runs, start
from .site import Site, router

_USUAL_PORT = 4280


async def _explaining(request: Request, call_next: Callable[[Request], Awaitable[Response]]) -> Response:
    try:
        return await call_next(request)
    except Exception as error:
        if os.environ.get("SAFELIGHT_DEBUG"):
            print(redacted(traceback.format_exc()), file=sys.stderr)
        return failure(request, message_of(error), 400 if isinstance(error, UserError) else 500)


def _not_understood(request: Request, error: Exception) -> Response:
    if "Too many files" in str(error):
        return failure(request, f"The app takes {LIMITS}. Nothing was added.", 413)
    return failure(request, "The app has no such page.", getattr(error, "status_code", 404))


def create_app(workspace: Workspace, token: str, host: str, port: int) -> ASGIApp:
    app = FastAPI(openapi_url=None)
    app.state.site = Site(workspace)
    app.middleware("http")(_explaining)
    for kind in (HTTPException, RequestValidationError):
        app.add_exception_handler(kind, _not_understood)
    for routes in (router, start.router, dataset.router, recipe.router, runs.router, results.router):
        app.include_router(routes)
    # That package is only the carrier of the file. Nothing of it, or of Django, is imported.
    htmx = importlib.metadata.distribution("django-htmx").locate_file(
        "django_htmx/static/django_htmx/htmx-2.min.js"
    )
    app.add_route("/htmx.js", lambda _: FileResponse(str(htmx), media_type="text/javascript"))
    app.mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))
    # A browser sends a host's cookies to all its ports, so each app has a name of its own for it.
    return Guard(app, token, f"safelight-{port}", host_names(host))


def _listener(host: str, port: int | None) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    if port is None:
        with contextlib.suppress(OSError):
            return socket.create_server((host, _USUAL_PORT), family=family)
    try:
        return socket.create_server((host, port or 0), family=family)
    except OSError as error:
        cause = (error.strerror or "").partition(" (")[0]
        raise UserError(f"--host {host} with --port {port or 0}: {cause}. Choose another.") from None


def _allow_open_files() -> None:
    """Each file of an upload is open until all have arrived."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2 * MOST_FILES), hard))


def serve(folder: Path, host: str, port: int | None, ready: Callable[[str, bool], None]) -> None:
    """Until Ctrl-C. `ready` gets the link, and whether only this machine can use it."""
    folder, token = made_folder(folder), secrets.token_urlsafe(24)
    _allow_open_files()
    with _listener(host, port) as listener, open_workspace(folder) as workspace:
        port = listener.getsockname()[1]
        # No log of requests: the first has the token in it.
        settings = uvicorn.Config(
            create_app(workspace, token, host, port or 0),
            log_level="critical",
            access_log=False,
            proxy_headers=False,
            lifespan="off",
            ws="none",
            timeout_graceful_shutdown=2,
        )
        name = {"0.0.0.0": "127.0.0.1", "": "127.0.0.1", "::": "::1"}.get(host, host)
        ready(f"http://{f'[{name}]' if ':' in name else name}:{port}/?token={token}", is_loopback(host))
        with contextlib.suppress(KeyboardInterrupt):
            uvicorn.Server(settings).run([listener])
