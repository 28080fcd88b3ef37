"""The worker process. It takes jobs as lines of JSON, and ends when its parent's pipe closes."""

from __future__ import annotations

import faulthandler
import gc
import importlib
import json
import os
import queue
import signal
import threading
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..configs.errors import SafelightError
from ..store.disk import full_disk_message
from .job import Job, Workspace
from .pipes import take_pipes

# Where torch warns that the driver is too old, or that this build has no kernels for the GPU.
_TORCH_START_UP = ("/torch/__init__.py", "/torch/cuda/__init__.py")


def _import_torch() -> None:
    try:
        import torch  # noqa: F401
    except (ImportError, OSError) as error:
        raise SafelightError(
            f"torch cannot be imported ({error}). Install it again: "
            "uv pip install --reinstall-package torch torch --torch-backend auto"
        ) from None


def _report(error: Exception) -> dict[str, Any]:
    """The message for an unexpected error. It is classified here, where its type is known."""
    from .runtime import is_allocator_failure, is_out_of_memory, may_come_from_gpu

    if message := full_disk_message(error):
        return {"refusal": SafelightError.__name__, "arguments": [message]}
    return {
        "failure": f"{type(error).__name__}: {error}",
        "traceback": "".join(traceback.format_exception(error)),
        "out_of_memory": is_out_of_memory(error),
        "maybe_gpu": may_come_from_gpu(error),
        "in_allocator": is_allocator_failure(error),
    }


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
        try:
            _import_torch()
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
            self._send(_report(error))


def main() -> None:
    incoming, messages = take_pipes()
    faulthandler.enable()  # a crash in a kernel or a driver then leaves a traceback in the log
    requests: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
    stop, sending = threading.Event(), threading.RLock()

    def send(message: dict[str, Any]) -> None:
        with sending:
            print(json.dumps(message), file=messages, flush=True)

    def forward(message: Warning | str, category: type[Warning], filename: str, lineno: int, *_: Any) -> None:
        if category is UserWarning and Path(filename).as_posix().endswith(_TORCH_START_UP):
            send({"note": f"torch warns: {' '.join(str(message).split())}"})
        else:
            send({"warning": f"{filename}:{lineno}: {category.__name__}: {message}"})

    def listen() -> None:
        for line in incoming:
            if not line.endswith("\n"):
                break
            if (request := json.loads(line)) == "stop":
                stop.set()
            else:
                requests.put(request)
        os._exit(0)  # every write to the store is whole or absent, so there is nothing to tidy

    warnings.showwarning = forward  # type: ignore[assignment]
    warnings.filterwarnings("ignore", module=r"PIL\.")  # about odd metadata, with no file name to go by
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    threading.Thread(target=listen, daemon=True).start()
    server = _Server(send, stop)
    while True:
        server.serve(requests.get())


if __name__ == "__main__":
    main()
