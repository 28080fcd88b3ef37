"""Starting the processes of one node that train together."""

from __future__ import annotations

import contextlib
import contextvars
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

from ..configs.errors import SafelightError
from ..trainer.job import Job
from .child import Child, ChildFailed, Listener

_GRACE_SECONDS = 5


def _address(job: Job) -> tuple[str, str]:
    if address := job.recipe.cluster.address:
        host, _, port = address.rpartition(":")
        return host, port
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return "127.0.0.1", str(listener.getsockname()[1])


def _root_cause(failures: list[Exception]) -> Exception:
    """One rank's failure reaches the others as a broken connection, which looks like a fault of the GPU."""

    def is_final(error: Exception) -> bool:
        return isinstance(error, SafelightError) or getattr(error, "out_of_memory", False)

    return min(failures, key=lambda error: (not is_final(error), getattr(error, "maybe_gpu", False)))


def call_together(function: str, job: Job, arguments: dict[str, Any], listener: Listener) -> Any:
    """The answer of this node's first process. Each is new, so no group outlives its work."""
    cluster = job.recipe.cluster
    host, port = _address(job)
    threads = os.environ.get("OMP_NUM_THREADS") or max(1, (os.cpu_count() or 1) // cluster.processes)
    shared = {
        "MASTER_ADDR": host,
        "MASTER_PORT": port,
        "WORLD_SIZE": cluster.size,
        "LOCAL_WORLD_SIZE": cluster.processes,
        "OMP_NUM_THREADS": threads,
    }
    places = [
        {"RANK": cluster.node * cluster.processes + n, "LOCAL_RANK": n} for n in range(cluster.processes)
    ]
    children = [Child({name: str(value) for name, value in (shared | place).items()}) for place in places]
    first, *others = children
    failures: list[Exception] = []
    first_ended, first_killed = threading.Event(), threading.Event()

    def hear_of_graphs(message: dict[str, Any]) -> None:
        if "graphs" in message:
            listener(message)

    def assist(child: Child) -> None:
        try:
            child.call(function, job, arguments, hear_of_graphs)
        except Exception as error:
            failures.append(error)
            if not first_ended.wait(_GRACE_SECONDS):  # if all have failed alike, the first gets to say so
                first_killed.set()
                first.kill()  # or it would wait for this one for good

    with contextlib.ExitStack() as cleanup:
        pool = ThreadPoolExecutor(max(1, len(others)))
        cleanup.callback(pool.shutdown, wait=False)
        for child in children:
            cleanup.callback(child.close)
        cleanup.callback(first_ended.set)
        # Each in a copy of this context, where Prefect keeps the run to log to.
        assisting = [pool.submit(contextvars.copy_context().run, assist, child) for child in others]
        try:
            return first.call(function, job, arguments, listener)
        except ChildFailed as error:
            first_ended.set()
            own: list[Exception] = [] if first_killed.is_set() else [error]
            wait(assisting, _GRACE_SECONDS)
            raise _root_cause(own + failures) from None
