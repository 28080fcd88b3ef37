"""The parent's end of the child process in which torch runs. Consecutive stages share one."""

from __future__ import annotations

import contextlib
import json
import os
import queue
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from typing import IO, Any

from ..configs import errors
from ..store.nearby import cache_home
from ..trainer.job import Job

_QUIET = {
    "DIFFUSERS_VERBOSITY": "error",
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "TOKENIZERS_PARALLELISM": "false",
}
_RANKS = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
_STOPPING = "Stopping, once the work so far is saved. Press Ctrl-C again to stop at once."
Listener = Callable[[dict[str, Any]], None]


class ChildFailed(RuntimeError):
    """It crashed or raised. A new process may do better."""

    def __init__(self, message: str, log: str = "", *, out_of_memory: bool = False) -> None:
        super().__init__(message)
        self.log, self.out_of_memory = log, out_of_memory


def _torch_settings() -> dict[str, str]:
    settings = {"TORCHINDUCTOR_CACHE_DIR": str(cache_home() / "compiled")}  # its own is lost at a reboot
    # Segments that grow leave no holes between weights and buckets. Windows' driver, also in WSL, has none.
    if sys.platform == "linux" and not {"WSL_DISTRO_NAME", "PYTORCH_ALLOC_CONF"} & os.environ.keys():
        settings["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    return settings


def start_python(
    module: str, *arguments: str, env: dict[str, str], **options: Any
) -> subprocess.Popen[bytes]:
    """A process that must end when its standard input closes. Ctrl-C reaches it only by way of this one."""
    if sys.platform == "win32":
        options["creationflags"] = subprocess.CREATE_NEW_PROCESS_GROUP
    else:
        options["start_new_session"] = True
    # -P: a user's folder named like a library must not shadow it.
    command = [sys.executable, "-P", "-m", module, *arguments]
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
    log.seek(max(0, log.seek(0, os.SEEK_END) - 8000))
    return log.read().decode(errors="replace")


class Child:
    def __init__(self, env: dict[str, str] | None = None) -> None:
        self._env = env or {}
        self._process: subprocess.Popen[bytes] | None = None

    def _start(self) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        # Whatever launched this process, the child is a rank only if it is told so here.
        env = {
            **_QUIET,
            **_torch_settings(),
            **{name: value for name, value in os.environ.items() if name not in _RANKS},
            **self._env,
        }
        process = self._process = start_python(
            "safelight.trainer.worker", env=env, stdout=subprocess.PIPE, stderr=self._log
        )
        messages: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
        self._messages = messages

        def read() -> None:  # on a thread of its own, so that an interrupt cannot cut a message in two
            assert process.stdout
            with process.stdout:
                for line in process.stdout:
                    with contextlib.suppress(ValueError):
                        messages.put(json.loads(line))
            messages.put(None)

        threading.Thread(target=read, daemon=True).start()

    def _send(self, request: object) -> None:
        assert self._process and self._process.stdin
        with contextlib.suppress(OSError):  # it has died, and the next read says so
            self._process.stdin.write(json.dumps(request).encode() + b"\n")
            self._process.stdin.flush()

    def call(self, function: str, job: Job, arguments: dict[str, Any], listener: Listener) -> Any:
        """Run `trainer.MODULE.NAME(workspace, **arguments)`. If interrupted, it gets to save first."""
        if self._process is None:
            self._start()
        self._send({"function": function, "job": job.model_dump(mode="json"), "arguments": arguments})
        try:
            return self._answer(listener)
        except ChildFailed:
            self.close()
            raise
        except Exception:
            raise
        except BaseException:
            try:
                listener({"note": _STOPPING})
                self._send("stop")
                self._answer(listener)
            except errors.Stopped as stopped:
                listener({"note": str(stopped)})
            except (errors.SafelightError, ChildFailed):
                pass
            finally:
                self.close()
            raise

    def _answer(self, listener: Listener) -> Any:
        while True:
            try:
                message = self._messages.get(timeout=0.5)  # Windows delivers no interrupt to an endless wait
            except queue.Empty:
                continue
            if message is None:
                raise self._death()
            if "done" in message:
                return message["done"]
            if "refusal" in message:
                raise getattr(errors, message["refusal"])(*message["arguments"])
            if "failure" in message:
                raise ChildFailed(message["failure"], tail(self._log), out_of_memory=message["out_of_memory"])
            listener(message)

    def _death(self) -> ChildFailed:
        status, log = (self._process.wait(), tail(self._log)) if self._process else (0, "")
        cause = "was killed, perhaps for lack of memory" if status == -9 else f"ended with status {status}"
        return ChildFailed(f"the process that runs the models {cause}", log)

    def kill(self) -> None:
        if process := self._process:
            process.kill()

    def close(self) -> None:
        process, self._process = self._process, None
        if process:
            end_process(process)
            self._log.close()
