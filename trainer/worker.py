"""The child process. It takes jobs as lines of JSON, and ends when its parent's pipe closes."""

from __future__ import annotations

import gc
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


class _Server:
    def __init__(self, send: Callable[[dict[str, Any]], None], stop: threading.Event) -> None:
        self._send, self._stop = send, stop
        self._last: tuple[str, Workspace] | None = None

    def _workspace(self, function: str, job: Job) -> Workspace:
        """Shards follow one another with one job, and keep its models loaded. Anything else frees them."""
        from .runtime import free_memory

        is_same = self._last and (self._last[0], self._last[1].job) == (function, job)
        if not (self._last and is_same and function.startswith("caching.")):
            self._last = None
            free_memory()
            self._last = function, Workspace(job, self._send, self._stop)
        return self._last[1]

    def serve(self, request: dict[str, Any]) -> None:
        from .runtime import is_out_of_memory

        try:
            module, _, name = request["function"].partition(".")
            function = getattr(importlib.import_module(f".{module}", __package__), name)
            if not gc.get_freeze_count():
                gc.freeze()  # the libraries' million objects would make each later collection slow
            workspace = self._workspace(request["function"], Job.model_validate(request["job"]))
            workspace.end_if_stopped()
            answer = function(workspace, **request["arguments"])
            workspace.store.digests.save()
            self._send({"done": answer})
        except SafelightError as error:
            self._send({"refusal": type(error).__name__, "arguments": error.args})
        except Exception as error:
            traceback.print_exc()
            failure = f"{type(error).__name__}: {error}"
            self._send({"failure": failure, "out_of_memory": is_out_of_memory(error)})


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
    server = _Server(send, stop)
    while True:
        server.serve(requests.get())


if __name__ == "__main__":
    main()
