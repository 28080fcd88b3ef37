"""A Prefect server for the length of one command, when none is configured.

Prefect can start one itself, but that one dies of the terminal's Ctrl-C before the run has recorded its
end, outlives a killed run, and fails when two runs first use a Prefect home at once.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import socket
import subprocess
import tempfile
import threading
import urllib.parse
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from ..configs.errors import SafelightError, UserError
from ..tasks.workers.process import end_process, start_python, tail
from .proxy import bypass_proxy_for_loopback

_PRIVATE = {
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
}
_PROCESS = "safelight.api.server_process"
_START_SECONDS = 180


def has_prefect_server() -> bool:
    """Whether one is configured, or this process has started one."""
    from prefect.settings import get_current_settings

    return bool(get_current_settings().api.url)


@contextlib.contextmanager
def prefect_api(ui_port: int = 0, *, locked: bool = False) -> Iterator[str | None]:
    """Within this, Prefect has a server to talk to: the configured one, or else one whose URL is yielded.

    With `ui_port` that is a whole server, with its scheduler and its UI. A `locked` one, for a process that
    lasts, has a password that only this process knows.
    """
    for name, value in _PRIVATE.items():
        os.environ.setdefault(name, value)
    from prefect.settings import (
        PREFECT_API_AUTH_STRING,
        PREFECT_API_URL,
        get_current_settings,
        temporary_settings,
    )

    settings = get_current_settings()
    bypass_proxy_for_loopback(settings.api.url)
    if settings.api.url:
        _check_reachable(settings.api.url)
        yield None
        return
    password = f"safelight:{secrets.token_urlsafe()}" if locked else None
    login: dict[Any, str] = {PREFECT_API_AUTH_STRING: password} if password else {}
    with (
        _own_server(Path(settings.home), ui_port, password) as url,
        temporary_settings({PREFECT_API_URL: url, **login}),
    ):
        from ..flows._finetune import temporary_servers

        temporary_servers.add(url)
        try:
            yield url
        finally:
            _flush()


def _check_reachable(url: str) -> None:
    from prefect import get_client

    with get_client(sync_client=True) as client:
        if client.api_healthcheck() is not None:
            host = urllib.parse.urlsplit(url).netloc.rpartition("@")[2]
            raise UserError(
                f"PREFECT_API_URL: no Prefect server answers at {host}. "
                "Start one with `prefect server start`, or unset it to run without."
            )


def _flush() -> None:
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    for worker in (EventsWorker, APILogWorker):
        worker.drain_all(timeout=5)


@contextlib.contextmanager
def _own_server(home: Path, ui_port: int, password: str | None) -> Iterator[str]:
    from filelock import FileLock

    if ui_port:
        try:
            socket.create_server(("127.0.0.1", ui_port)).close()
        except OSError:
            raise UserError(
                f"--port: {ui_port} is in use. "
                "Choose another, or set PREFECT_API_URL if that is a Prefect server."
            ) from None
    ui = {"PREFECT_UI_ENABLED": str(bool(ui_port)), "PREFECT_SERVER_UI_API_URL": "/api"}
    env = {**os.environ, **ui, "PREFECT_SERVER_LOGGING_LEVEL": "CRITICAL"}
    if password:
        env["PREFECT_SERVER_API_AUTH_STRING"] = password
    home.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile() as log, contextlib.ExitStack() as cleanup:
        with FileLock(home / "safelight-start.lock"):  # two starts must not migrate the database at once
            process = start_python(_PROCESS, str(ui_port), env=env, stdout=subprocess.PIPE, stderr=log)
            cleanup.callback(end_process, process)
            # Meanwhile, what the flow needs: together they take seconds.
            __import__("prefect.flow_engine")
            __import__("safelight.flows._finetune")
            __import__("fastapi")  # by which Prefect writes a flow's parameters
            port = _port(process, log)
        yield f"http://127.0.0.1:{port}/api"


def _port(process: subprocess.Popen[bytes], log: IO[bytes]) -> int:
    assert process.stdout
    patience = threading.Timer(_START_SECONDS, process.kill)
    patience.daemon = True
    patience.start()
    try:
        with process.stdout:
            return int(process.stdout.readline())
    except ValueError:
        cause = tail(log).strip().rpartition("\n")[2]
        raise SafelightError(
            f"Prefect's server did not start ({cause}). "
            "Set PREFECT_HOME to a new folder, or PREFECT_API_URL to a running server."
        ) from None
    finally:
        patience.cancel()
