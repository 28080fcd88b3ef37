"""The worker process. It takes requests as lines of JSON, and ends when its parent's pipe closes."""

from __future__ import annotations

import _thread
import faulthandler
import functools
import gc
import importlib
import json
import os
import queue
import signal
import threading
import traceback
import warnings
from pathlib import Path
from typing import Any

from ...configs.errors import RESUMES, SafelightError, Stopped
from ...configs.installing import reinstall_torch
from ...store.disk import full_disk_message
from ...store.events import Note
from ..context import WorkerContext
from ..imports import hidden
from ..loaded import LoadedModels
from ..protocol import messages, requests
from ..protocol.messages import Message, Receiver
from ..protocol.pipes import take_pipes
from ..protocol.requests import Job, Request

# Where torch warns that the driver is too old, or that this build has no kernels for the GPU.
_TORCH_START_UP = ("/torch/__init__.py", "/torch/cuda/__init__.py")
_IDLE_SECONDS = 5  # longer than the pause between two stages


def _import_torch() -> None:
    try:
        import torch  # noqa: F401
    except (ImportError, OSError) as error:
        raise SafelightError(
            f"torch cannot be imported ({error}). Install it again: {reinstall_torch()}"
        ) from None


@functools.cache
def import_libraries() -> None:
    """diffusers and PEFT would spend a second on importing bitsandbytes, for layers that are not used."""
    gc.disable()  # imports leave no garbage
    try:
        with hidden("bitsandbytes"):
            _import_torch()
            importlib.import_module(".handlers", __package__)
            importlib.import_module("peft.import_utils").is_bnb_available()  # it keeps its first answer
        gc.freeze()  # the libraries' million objects would make each later collection slow
    finally:
        gc.enable()


def _failure(error: Exception) -> Message:
    from ..device import is_allocator_failure, is_out_of_memory, may_come_from_gpu

    if message := full_disk_message(error):
        return messages.Refusal(SafelightError.__name__, [message])
    kinds = is_out_of_memory(error), may_come_from_gpu(error), is_allocator_failure(error)
    return messages.Failure(
        f"{type(error).__name__}: {error}", "".join(traceback.format_exception(error)), *kinds
    )


class _Interrupted(BaseException):
    """No `Exception`, which a fallback for a failed optimization would take for its own."""


class _Server:
    def __init__(self, send: Receiver, stop: threading.Event) -> None:
        self._send, self._stop = send, stop
        self._last: tuple[type, WorkerContext] | None = None
        self._loaded = LoadedModels()
        self._serving: WorkerContext | None = None

    def interrupt(self, *_: object) -> None:
        """A signal's handler. Caches commit what is finished as they unwind; only training has to save."""
        self._stop.set()
        context, self._serving = self._serving, None
        if context and not context.saves_on_stop:
            raise _Interrupted

    def _context(self, request: Request[Any], job: Job) -> WorkerContext:
        """Shards follow one another with one job, and share its open datasets."""
        is_same = self._last and (self._last[0], self._last[1].job) == (type(request), job)
        if not (self._last and is_same and isinstance(request, requests.CacheLatents | requests.CacheText)):
            self._last = type(request), WorkerContext(job, self._send, self._stop, self._loaded)
        self._last[1].end_if_stopped()
        return self._last[1]

    def idle(self) -> None:
        """Give way to a run that waits for the GPU. This one may be waiting for a lease of that one's."""
        if self._last and self._loaded.gpu.is_wanted:
            from .handlers import unload

            self._last = None  # it holds the encoders of the last request
            unload(self._loaded)

    def serve(self, message: dict[str, Any]) -> None:
        try:
            import_libraries()
            from .handlers import handle

            request = requests.REQUESTS.load(message["request"])
            context = self._context(request, Job.model_validate(message["job"])) if message["job"] else None
            try:
                self._serving = context
                reply = handle(context, request)
            finally:
                self._serving = None
            if context:
                context.store.digests.save()
            self._send(messages.Done(request.reply_adapter.dump_python(reply, mode="json")))
        except _Interrupted:
            self._send(messages.Refusal(Stopped.__name__, [RESUMES]))
        except SafelightError as error:
            self._send(messages.Refusal(type(error).__name__, list(error.args)))
        except Exception as error:
            self._send(_failure(error))


def main() -> None:
    incoming, outgoing = take_pipes()
    faulthandler.enable()  # a crash in a kernel or a driver then leaves a traceback in the log
    queued: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
    stop, sending = threading.Event(), threading.RLock()

    def send(event: Message) -> None:
        with sending:
            print(
                f"{json.dumps(messages.MESSAGES.dump(event))}\n", end="", file=outgoing, flush=True
            )  # one write, uncut

    def forward(message: Warning | str, category: type[Warning], filename: str, lineno: int, *_: Any) -> None:
        if category is UserWarning and Path(filename).as_posix().endswith(_TORCH_START_UP):
            send(Note(f"torch warns: {' '.join(str(message).split())}"))
        else:
            send(messages.LibraryWarning(f"{filename}:{lineno}: {category.__name__}: {message}"))

    def listen() -> None:
        for line in incoming:
            if not line.endswith("\n"):
                break
            if (request := json.loads(line)) == "stop":
                stop.set()
                _thread.interrupt_main()
            else:
                queued.put(request)
        os._exit(0)  # every write to the store is intact or absent, so there is nothing to tidy

    warnings.showwarning = forward  # type: ignore[assignment]
    warnings.filterwarnings("ignore", module=r"PIL\.")  # about odd metadata, with no file name to go by
    server = _Server(send, stop)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, server.interrupt)
    threading.Thread(target=listen, daemon=True).start()
    while True:
        try:
            server.serve(queued.get(timeout=_IDLE_SECONDS))
        except queue.Empty:
            server.idle()


if __name__ == "__main__":
    main()
