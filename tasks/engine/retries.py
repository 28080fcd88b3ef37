"""Which failures of a Prefect task are retried."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from ...configs.errors import SafelightError
from ...configs.redaction import redacted
from ...store.disk import full_disk_message

_DELAYS = [2.0, 8.0, 30.0]


def is_transient(error: object) -> bool:
    is_disk_full = isinstance(error, BaseException) and full_disk_message(error)
    return not (is_disk_full or isinstance(error, SafelightError | PermissionError))


def _should_retry(task: Any, task_run: Any, state: Any) -> bool:
    return is_transient(state.data)


def retry_options(retries: int) -> dict[str, Any]:
    options = {"retries": retries, "retry_delay_seconds": _DELAYS[:retries]}
    return {**options, "retry_condition_fn": _should_retry, "persist_result": False}


@contextlib.contextmanager
def noting_failure(note: Callable[[str], None]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_transient(error):
            note(f"An attempt failed: {redacted(str(error) or type(error).__name__).splitlines()[0]}")
        raise
