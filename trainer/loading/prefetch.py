"""Work done on other threads, a little ahead of where it is needed."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Input = TypeVar("Input")
Output = TypeVar("Output")


def prefetch(function: Callable[[Input], Output], inputs: Iterable[Input], threads: int) -> Generator[Output]:
    """Like `map`, in order, with at most twice `threads` results waiting. No threads means no lookahead."""
    if not threads:
        yield from map(function, inputs)
        return
    pool = ThreadPoolExecutor(threads)
    waiting: deque[Future[Output]] = deque()
    try:
        for item in inputs:
            waiting.append(pool.submit(function, item))
            if len(waiting) > 2 * threads:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
