"""The process of the Prefect server that a command starts. It imports as little of Safelight as it can."""

from __future__ import annotations

import gc
import math
import os
import socket
import sys
import threading
import time
from typing import Any

from ..trainer.protocol.pipes import take_pipes


class RetrySoon:
    """Prefect answers 503 when two writes meet in SQLite, as they do between tasks, and its client waits 2 s.

    Only the first in a second is hurried, so that the client still outlasts a lock that is held for long.
    """

    def __init__(self, app: Any) -> None:
        self._app, self._last = app, -math.inf

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        async def answer(message: Any) -> None:
            if message.get("status") == 503 and time.monotonic() - self._last > 1:
                self._last = time.monotonic()
                message = {**message, "headers": [*message["headers"], (b"retry-after", b"0.1")]}
            await send(message)

        await self._app(scope, receive, answer)


def _serve(ui_port: int) -> None:
    """Prints its port once it is ready, and ends when standard input closes."""
    parent, ready = take_pipes()

    def end_with_parent() -> None:
        parent.read()
        os._exit(0)  # its database has committed all that it has acknowledged

    threading.Thread(target=end_with_parent, daemon=True).start()

    gc.set_threshold(100_000)  # or a quarter of the start goes on collecting what imports have just made
    import uvicorn
    from prefect.server.api.server import create_app

    listener = socket.create_server(("127.0.0.1", ui_port))
    app = RetrySoon(create_app(ephemeral=not ui_port, final=True))
    server = uvicorn.Server(uvicorn.Config(app, log_level="error", lifespan="on"))

    def announce() -> None:
        while not server.started:
            time.sleep(0.02)
        print(listener.getsockname()[1], file=ready, flush=True)

    threading.Thread(target=announce, daemon=True).start()
    server.run([listener])


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
