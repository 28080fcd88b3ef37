"""Runs and the commands that rewrite a store, `forget` and merging, exclude each other.

Each side first shows itself and then looks for the other, so of two that start together one sees the other.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from .leases import Lease
from .results import Store
from .run_records import records


def _lease(store: Store) -> Lease:
    return Lease(store.folder, "upkeep")


@contextlib.contextmanager
def without_runs(store: Store) -> Iterator[bool]:
    """Yields whether no run is live. If so, none begins before this ends."""
    with (lease := _lease(store)).held(lambda: None):
        yield not any(record.is_live for _, record in records(store))
    lease.remove()


def wait_for_upkeep(store: Store, waiting: Callable[[], None]) -> None:
    """For a run that has written its record."""
    _lease(store).wait_until_free(waiting)
