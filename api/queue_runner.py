"""The process that works through a queue, and ends when that is empty."""

from __future__ import annotations

import contextlib
import signal
import sys
from typing import Any

from filelock import Timeout
from prefect import get_client
from prefect.client.schemas.objects import FlowRun, StateType
from prefect.flow_engine import run_flow
from prefect.states import Cancelled, Crashed, Failed, Pending, State

from ..configs.errors import is_stop
from ..configs.shell import Invocation
from ..flows._finetune import finetune
from ..store.failures import message_of
from ..store.journal import Journal
from ..store.results import Store
from ..store.run_records import read_record
from .opening import opened, quiet_prefect
from .proxy import bypass_proxy_for_loopback
from .run_queue import BEGUN, flow_runs, runner_lock
from .running import Selection, run_here


def _set_state(flow_run: FlowRun, state: State[Any]) -> None:
    """Unless it has ended already."""
    with get_client(sync_client=True) as client:
        if not (now := client.read_flow_run(flow_run.id).state) or not now.is_final():
            client.set_flow_run_state(flow_run.id, state, force=True)


def _run(flow_run: FlowRun) -> None:
    parameters, order = flow_run.parameters, flow_run.context

    def flow() -> Any:
        return run_flow(finetune, flow_run)

    with opened(parameters["recipe"]) as recipe:
        record = read_record(store := Store(recipe.store), order["file"])
        if not record or record.ended:
            _set_state(flow_run, Cancelled(message="It was stopped before its turn."))
            return
        journal = Journal(store, order["history"], recipe, order["file"])
        journal.record.until = parameters["until"]
        selection = Selection(parameters["until"], None, parameters["force"])
        with journal.recording():
            invocation = Invocation(order["location"])
            if error := run_here(recipe, selection, queued=journal, invocation=invocation, flow=flow).error:
                raise error


def work_through(queue: str) -> None:
    for flow_run in flow_runs(queue, *BEGUN):
        _set_state(flow_run, Crashed(message="The queue's process was killed."))
    while waiting := flow_runs(queue, StateType.SCHEDULED):
        _set_state(flow_run := waiting[0], Pending())  # so that one which kills this process is not retried
        try:
            _run(flow_run)
        except Exception as error:  # it may have come before the flow began
            _set_state(flow_run, (Cancelled if is_stop(error) else Failed)(message=message_of(error)))


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    bypass_proxy_for_loopback()
    queue = sys.argv[1]
    with (
        contextlib.suppress(Timeout, KeyboardInterrupt),
        runner_lock(queue).acquire(timeout=5),
        quiet_prefect(locked=True),  # not the app's server, which ends with it, but one on the same database
    ):
        work_through(queue)


if __name__ == "__main__":
    main()
