"""Starting the processes of one node that train together."""

from __future__ import annotations

import contextlib
import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ..configs.errors import SafelightError
from ..trainer.job import Job
from .child import Child, ChildFailed, Listener


def _address(job: Job) -> tuple[str, str]:
    if address := job.recipe.cluster.address:
        host, _, port = address.rpartition(":")
        return host, port
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return "127.0.0.1", str(listener.getsockname()[1])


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

    def hear_of_graphs(message: dict[str, Any]) -> None:
        if "graphs" in message:
            listener(message)

    def assist(child: Child) -> None:
        try:
            child.call(function, job, arguments, hear_of_graphs)
        except Exception as error:
            failures.append(error)
            time.sleep(5)  # if all have failed alike, the first gets to say so itself
            first.kill()  # or it would wait for this one for good

    with contextlib.ExitStack() as cleanup:
        pool = ThreadPoolExecutor(max(1, len(others)))
        cleanup.callback(pool.shutdown, wait=False)
        for child in children:
            cleanup.callback(child.close)
        for child in others:
            pool.submit(assist, child)
        try:
            return first.call(function, job, arguments, listener)
        except ChildFailed:
            # One process's damaged pack or lack of memory reaches the others as a broken connection.
            for error in failures:
                if isinstance(error, SafelightError) or getattr(error, "out_of_memory", False):
                    raise error from None
            raise
