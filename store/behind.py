"""Writing on another thread, while the caller goes on with its work."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor


class Behind:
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
