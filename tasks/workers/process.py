"""The parent's end of the worker process, in which torch runs. Consecutive stages share one."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import platform
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from typing import IO, Any

from ...configs import errors
from ...configs.redaction import redacted
from ...store.events import Note
from ...store.local_cache import cache_home
from ...trainer.protocol import messages, requests
from ...trainer.protocol.messages import Message, Receiver
from ...trainer.protocol.requests import Job, Reply, Request
from ...trainer.timeline import START_UP, reassign, timed

_QUIET = {
    "DIFFUSERS_VERBOSITY": "error",
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "TOKENIZERS_PARALLELISM": "false",
}
_RANKS = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
STOPPING = "Stopping, once the work so far is saved. Press Ctrl-C again to stop at once."
_ALLOCATOR_SETTINGS = {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"}
_NO_MEMORY = (0xC0000017, 0xC000012D)  # Windows' STATUS_NO_MEMORY and STATUS_COMMITMENT_LIMIT
_ABORTED = 3  # how Windows' C runtime ends a process after abort() or a fatal signal
_WORKER = "the process that runs the models"
_CRASHES = ("SIGSEGV", "SIGABRT", "SIGBUS", "SIGILL", "SIGFPE")
worker_log = logging.getLogger("safelight.worker")
"""The worker's warnings and tracebacks, without credentials. A flow passes them on to Prefect's log."""
worker_log.addHandler(logging.NullHandler())
worker_log.propagate = False

_expandable_segments_failed = threading.Event()  # a fact about this machine, so it holds for every worker


class WorkerFailed(RuntimeError):
    """The worker crashed or raised. A new process may do better."""

    def __init__(
        self, message: str, log: str = "", *, out_of_memory: bool = False, maybe_gpu: bool = True
    ) -> None:
        super().__init__(redacted(message))
        self.log, self.out_of_memory = redacted(log), out_of_memory
        self.maybe_gpu = maybe_gpu
        """False if the cause is known to lie elsewhere, as an outage of the store does."""


class _SegmentsFailed(WorkerFailed):
    """The driver refused the expandable segments that this module asked for."""


def _wants_expandable_segments() -> bool:
    """They leave no holes between weights and buckets, but Windows' driver cannot be relied on for them."""
    is_wsl = "microsoft" in platform.release().lower()  # the kernel's name, which Docker Desktop shows too
    is_ruled_out = is_wsl or _expandable_segments_failed.is_set()
    return sys.platform == "linux" and not is_ruled_out and not _ALLOCATOR_SETTINGS & os.environ.keys()


def _death(status: int, log: str) -> WorkerFailed:
    """Explain a worker's exit status: a signal's negated number, or on Windows an NTSTATUS."""
    name = {-number.value: number.name for number in signal.Signals}.get(status, "")
    has_crashed = name in _CRASHES or status == _ABORTED or status >= 0xC0000000
    if status in _NO_MEMORY:
        return WorkerFailed(f"{_WORKER} ran out of memory", log, out_of_memory=True, maybe_gpu=False)
    if has_crashed:
        cause = f"crashed ({name or f'status 0x{status:X}'})"
    elif name == "SIGKILL":
        cause = "was killed, perhaps for lack of memory"
    else:
        cause = f"ended with status {status}"
    return WorkerFailed(f"{_WORKER} {cause}", log, maybe_gpu=has_crashed)


def start_python(
    module: str, *arguments: str, env: dict[str, str], **options: Any
) -> subprocess.Popen[bytes]:
    """A process with a pipe as its standard input. Ctrl-C reaches it only by way of this one."""
    if sys.platform == "win32":
        # A hidden console of its own: Ctrl-Break reaches every process on the user's, in whatever group.
        options["creationflags"] = subprocess.CREATE_NEW_PROCESS_GROUP | subprocess.CREATE_NO_WINDOW
    else:
        options["start_new_session"] = True
    # -P: a user's folder named like a library must not shadow it.
    command = [sys.executable, "-P", "-m", module, *arguments]
    env = {**env, "PYTHONIOENCODING": "utf-8"}  # as `tail` reads its log
    return subprocess.Popen(command, stdin=subprocess.PIPE, env=env, **options)


def end_process(process: subprocess.Popen[bytes], seconds: float = 10) -> None:
    with contextlib.suppress(OSError):
        if process.stdin:
            process.stdin.close()
    try:
        process.wait(seconds)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def tail(log: IO[bytes]) -> str:
    """The log's last lines. A line that is cut could hold half a secret, which no redaction would find."""
    start = log.seek(max(0, log.seek(0, os.SEEK_END) - 8000))
    text = log.read().decode(errors="replace")
    return text.partition("\n")[2] if start else text


class WorkerProcess:
    def __init__(self, env: dict[str, str] | None = None) -> None:
        self.stop = threading.Event()
        """Once it is set, the worker is told to stop, and a call raises `Stopped`."""
        self._env = env or {}
        self._process: subprocess.Popen[bytes] | None = None
        self._is_starting = False

    def start(self) -> None:
        """Have it import its libraries from now on. A call starts it if nothing has."""
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._expands = _wants_expandable_segments()
        # Whatever launched this process, the worker is a rank only if it is told so here.
        env = {
            **_QUIET,
            "TORCHINDUCTOR_CACHE_DIR": str(cache_home() / "compiled"),  # its own is lost at a reboot
            "TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL": "1",  # or some Radeons get no fused attention
            **({"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"} if self._expands else {}),
            **{name: value for name, value in os.environ.items() if name not in _RANKS},
            **self._env,
        }
        process = self._process = start_python(
            "safelight.trainer.worker.server", env=env, stdout=subprocess.PIPE, stderr=self._log
        )
        received: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        self._messages, self._was_told_to_stop = received, False

        def read() -> None:  # on a thread of its own, so that an interrupt cannot cut a message in two
            assert process.stdout
            with process.stdout:
                for line in process.stdout:
                    with contextlib.suppress(ValueError):
                        received.put(messages.MESSAGES.load(json.loads(line)))
            received.put(None)

        threading.Thread(target=read, daemon=True).start()
        self._send({"request": requests.REQUESTS.dump(requests.Ping()), "job": None})
        self._is_starting = True

    def _send(self, request: object) -> None:
        assert self._process and self._process.stdin
        with contextlib.suppress(OSError):  # it has died, and the next read says so
            self._process.stdin.write(json.dumps(request).encode() + b"\n")
            self._process.stdin.flush()

    def call(self, request: Request[Reply], job: Job | None, listener: Receiver) -> Reply:
        """Have the worker serve a request. If this is interrupted, the worker gets to save first."""
        try:
            return self._call(request, job, listener)
        except _SegmentsFailed:
            _expandable_segments_failed.set()
            listener(Note("This GPU's driver fails with expandable segments, so they are turned off."))
            if "RANK" in self._env:  # ranks can only start again together
                raise
        return self._call(request, job, listener)

    def _call(self, request: Request[Reply], job: Job | None, listener: Receiver) -> Reply:
        if self._process is None:
            self.start()
        if self._is_starting:
            self._wait_for_start(listener)
        self._send({"request": requests.REQUESTS.dump(request), "job": job and job.model_dump(mode="json")})
        try:
            return request.reply_adapter.validate_python(self._answer(listener))
        except WorkerFailed as error:
            worker_log.error("The worker failed in %s: %s\n%s", type(request).__name__, error, error.log)
            self.close()
            raise
        except Exception:
            raise
        except BaseException:
            try:
                listener(Note(STOPPING))
                self._send("stop")
                self._answer(listener)
            except errors.Stopped as stopped:
                listener(Note(str(stopped)))
            except (errors.SafelightError, WorkerFailed):
                pass
            finally:
                self.close()
            raise

    @timed(START_UP)
    def _wait_for_start(self, listener: Receiver) -> None:
        self._is_starting = False
        try:
            self._answer(listener)
        except BaseException as error:
            if isinstance(error, WorkerFailed):
                worker_log.error("The worker failed to start: %s\n%s", error, error.log)
            self.close()
            raise

    def _answer(self, listener: Receiver) -> Any:
        while True:
            if self.stop.is_set() and not self._was_told_to_stop:
                self._was_told_to_stop = True
                self._send("stop")
            try:
                event = self._messages.get(timeout=0.1)  # Windows delivers no interrupt to an endless wait
            except queue.Empty:
                continue
            match event:
                case None:
                    assert self._process
                    raise _death(self._process.wait(), tail(self._log))
                case messages.Done(reply):
                    return reply
                case messages.Refusal(kind, arguments):
                    raise getattr(errors, kind)(*arguments)
                case messages.Failure():
                    raise self._failure(event)
                case messages.LibraryWarning(message):
                    worker_log.warning("%s", redacted(message))
                case messages.Spent(seconds):
                    reassign(seconds)
                case _:
                    listener(event)

    def _failure(self, event: messages.Failure) -> WorkerFailed:
        log = tail(self._log) + event.traceback
        if self._expands and event.in_allocator:
            return _SegmentsFailed(event.message, log, maybe_gpu=False)
        return WorkerFailed(event.message, log, out_of_memory=event.out_of_memory, maybe_gpu=event.maybe_gpu)

    def kill(self) -> None:
        if process := self._process:
            process.kill()

    def close(self) -> None:
        process, self._process = self._process, None
        if process:
            end_process(process)
            self._log.close()
