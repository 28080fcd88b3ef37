"""Starting the processes that train together: those of one node, or all of them through Ray."""

from __future__ import annotations

import contextlib
import contextvars
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor, wait

from ...configs.errors import SafelightError, Stopped
from ...trainer.protocol.messages import Message, Receiver, UsingGraphs
from ...trainer.protocol.requests import Job, Reply, Request
from .process import WorkerFailed, WorkerProcess

GRACE_SECONDS = 5


def _address(job: Job) -> tuple[str, str]:
    if address := job.recipe.cluster.address:
        host, _, port = address.rpartition(":")
        return host, port
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return "127.0.0.1", str(listener.getsockname()[1])


def rank_environment(
    address: tuple[str, object], rank: int, size: int, local_rank: int, local_size: int
) -> dict[str, str]:
    """The variables that torchrun would set."""
    variables = {
        "MASTER_ADDR": address[0],
        "MASTER_PORT": address[1],
        "RANK": rank,
        "WORLD_SIZE": size,
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": local_size,
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or max(1, (os.cpu_count() or 1) // local_size),
    }
    return {name: str(value) for name, value in variables.items()}


def is_final(error: Exception) -> bool:
    """Whether new ranks would end the same way."""
    return isinstance(error, SafelightError) or getattr(error, "out_of_memory", False)


def _root_cause(failures: list[Exception]) -> Exception:
    """One rank's failure reaches the others as a broken connection, which looks like a fault of the GPU."""
    return min(failures, key=lambda error: (not is_final(error), getattr(error, "maybe_gpu", False)))


def call_on_all_ranks(worker: WorkerProcess, request: Request[Reply], job: Job, listener: Receiver) -> Reply:
    """The reply of this node's first rank. Several ranks are new processes, so no group outlives its work."""
    cluster = job.recipe.cluster
    if cluster.size == 1 and cluster.launcher == "local":
        return worker.call(request, job, listener)
    worker.close()
    if cluster.launcher == "ray":
        from .ray_train import call_on_ray

        return call_on_ray(request, job, cluster.size, listener, worker.stop)
    address, here = _address(job), cluster.processes
    ranks = [
        WorkerProcess(rank_environment(address, cluster.node * here + n, cluster.size, n, here))
        for n in range(here)
    ]
    first, *others = ranks
    first.stop = worker.stop  # the others hear of it from the first
    failures: list[Exception] = []
    first_ended, first_killed = threading.Event(), threading.Event()

    def hear_of_graphs(event: Message) -> None:
        if isinstance(event, UsingGraphs):
            listener(event)

    def assist(rank: WorkerProcess) -> None:
        try:
            rank.call(request, job, hear_of_graphs)
        except Stopped:  # the first is stopping too, and may take long to save
            pass
        except Exception as error:
            failures.append(error)
            if not first_ended.wait(GRACE_SECONDS):  # if all have failed alike, the first gets to say so
                first_killed.set()
                first.kill()  # or it would wait for this one for good

    with contextlib.ExitStack() as cleanup:
        pool = ThreadPoolExecutor(max(1, len(others)))
        cleanup.callback(pool.shutdown, wait=False)
        for rank in ranks:
            cleanup.callback(rank.close)
        cleanup.callback(first_ended.set)
        # Each in a copy of this context, where Prefect keeps the run to log to.
        assisting = [pool.submit(contextvars.copy_context().run, assist, rank) for rank in others]
        try:
            reply = first.call(request, job, listener)
        except WorkerFailed as error:
            first_ended.set()
            own: list[Exception] = [] if first_killed.is_set() else [error]
            wait(assisting, GRACE_SECONDS)
            raise _root_cause(own + failures) from None
        first_ended.set()
        wait(assisting, GRACE_SECONDS)
        if failures:
            raise _root_cause(failures)
        return reply
