"""Giving a frozen model as many items at once as have one shape and fit in memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

from ..device import free_memory, is_out_of_memory

Input = TypeVar("Input")
Output = TypeVar("Output")


def batch_by_shape(
    items: Iterable[Input], kind: Callable[[Input], Hashable], most: Callable[[Input], int]
) -> Iterator[list[Input]]:
    """Groups of one kind, each as soon as it is full."""
    waiting: dict[Hashable, list[Input]] = defaultdict(list)
    for item in items:
        waiting[key := kind(item)].append(item)
        if len(waiting[key]) >= most(item):
            yield waiting.pop(key)
    yield from waiting.values()


class AdaptiveBatcher:
    """Each lack of memory halves the number of items that are taken at once from then on."""

    def __init__(self) -> None:
        self._most: int | None = None

    def map(
        self, work: Callable[[Sequence[Input]], Iterable[Output]], items: Sequence[Input]
    ) -> list[Output]:
        """`work` gives one output for each of its items."""
        done: list[Output] = []
        while batch_items := items[len(done) :][: self._most]:
            try:
                done += list(work(batch_items))
                continue
            except Exception as error:
                if len(batch_items) == 1 or not is_out_of_memory(error):
                    raise
            self._most = len(batch_items) // 2
            free_memory()  # out here, as the error's frames hold the tensors
        return done
