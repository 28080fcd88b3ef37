"""The child process. It takes jobs as lines of JSON, and ends when its parent's pipe closes."""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import queue
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any

from ..configs.errors import SafelightError
from .job import Job, Workspace


def _serve(request: dict[str, Any], send: Callable[[dict[str, Any]], None], stop: threading.Event) -> None:
    from . import runtime

    try:
        module, _, name = request["function"].partition(".")
        function = getattr(importlib.import_module(f".{module}", __package__), name)
        workspace = Workspace(Job.model_validate(request["job"]), send, stop)
        workspace.end_if_stopped()
        try:
            answer = function(workspace, **request["arguments"])
        finally:
            with contextlib.suppress(OSError):
                workspace.store.digests.save()
        runtime.free_memory()
        send({"done": answer})
    except SafelightError as error:
        send({"refusal": type(error).__name__, "arguments": error.args})
    except Exception as error:
        traceback.print_exc()
        send(
            {"failure": f"{type(error).__name__}: {error}", "out_of_memory": runtime.is_out_of_memory(error)}
        )


def main() -> None:
    # Libraries print, so the real standard output is kept for messages and theirs goes to the log.
    messages = os.fdopen(os.dup(1), "w", encoding="ascii")
    os.dup2(2, 1)
    requests: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
    stop, sending = threading.Event(), threading.Lock()

    def send(message: dict[str, Any]) -> None:
        with sending:
            print(json.dumps(message), file=messages, flush=True)

    def listen() -> None:
        for line in sys.stdin:
            if not line.endswith("\n"):
                break
            if (request := json.loads(line)) == "stop":
                stop.set()
            else:
                requests.put(request)
        os._exit(0)  # every write to the store is whole or absent, so there is nothing to tidy

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    threading.Thread(target=listen, daemon=True).start()
    while True:
        _serve(requests.get(), send, stop)


if __name__ == "__main__":
    main()
