"""Writing on other threads, while the caller goes on with its work."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor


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
