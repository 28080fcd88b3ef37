"""Working on other threads, while the caller goes on with its work."""

from __future__ import annotations

import contextlib
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

Task = TypeVar("Task")
Answer = TypeVar("Answer")


class AsyncWriter:
    """One write at a time, which bounds the memory that waits. Its error is raised by the next call."""

    def __init__(self) -> None:
        self._running: Future[None] | None = None

    def start(self, write: Callable[[], None]) -> None:
        self.finish()
        thread = ThreadPoolExecutor(1)
        self._running = thread.submit(write)
        thread.shutdown(wait=False)

    def finish(self) -> None:
        running, self._running = self._running, None
        if running:
            running.result()


@contextlib.contextmanager
def heartbeat(write: Callable[[], None], seconds: float) -> Iterator[None]:
    """Show that this process is alive. A write that fails is left to the next one."""
    over = threading.Event()

    def repeat() -> None:
        while not over.wait(seconds):
            with contextlib.suppress(Exception):  # an outage, of whatever kind the backend raises
                write()

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join(5)


@contextlib.contextmanager
def in_threads(
    work: Callable[[Task], Answer],
    tasks: Sequence[Task],
    threads: int,
    idle: Callable[[], None] = lambda: None,
) -> Iterator[Iterator[tuple[Task, Answer]]]:
    """Yields each task with its answer, as they finish. `idle` is called while none does, and may raise.

    Leaving does not wait for those under way, which Python's executors do, even at exit: a server that hangs
    would hold up Ctrl-C. So the work must write nothing.
    """
    waiting, over = iter(tasks), threading.Event()
    turns = threading.Semaphore(threads)  # so that they do not run on ahead of what is done with the answers
    finished: queue.SimpleQueue[tuple[Task, Any, BaseException | None]] = queue.SimpleQueue()

    def serve() -> None:
        while turns.acquire() and not over.is_set() and (task := next(waiting, None)) is not None:
            try:
                finished.put((task, work(task), None))
            except BaseException as error:
                finished.put((task, None, error))

    def answers() -> Iterator[tuple[Task, Answer]]:
        left = len(tasks)
        while left:
            try:
                task, answer, error = finished.get(timeout=0.5)  # Windows cannot interrupt an endless wait
            except queue.Empty:
                idle()
                continue
            if error:
                raise error
            left -= 1
            yield task, answer
            turns.release()

    for _ in range(min(threads, len(tasks))):
        threading.Thread(target=serve, daemon=True).start()
    try:
        yield answers()
    finally:
        over.set()
        turns.release(threads)
