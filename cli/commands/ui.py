"""The `ui` command."""

from __future__ import annotations

import threading
import webbrowser
from pathlib import Path

from ..output.terminal import err, say


def ui(folder: Path, host: str, port: int | None, opens_browser: bool) -> None:
    def announce(url: str, is_private: bool) -> None:
        if not is_private:
            say(
                "Other machines can reach it, without encryption. Whoever has the link can use your files.",
                "yellow",
                err,
            )
        say("Safelight is at this link. Ctrl-C closes it; runs and the queue go on.", console=err)
        print(url, flush=True)
        if opens_browser:  # a terminal's browser would not return
            threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()

    say("Starting Safelight and Prefect's server...", "dim", err)
    from ...web.serving import serve

    serve(folder, host, port, announce)
