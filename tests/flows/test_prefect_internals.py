"""Where Safelight leans on more than Prefect's public API. Each test fails if Prefect changes that."""

import contextlib
import os
import sqlite3

import pytest
from prefect import Task, flow, task
from prefect.runtime import flow_run
from prefect.settings import PREFECT_API_URL, temporary_settings
from prefect.states import Completed, State
from project import ask
from servers import wait_for

from safelight import tasks
from safelight.configs import UserError
from safelight.flows import finetune
from safelight.flows.execution import Execution

pytestmark = pytest.mark.slow


@pytest.fixture
def server(prefect_server):
    with temporary_settings({PREFECT_API_URL: prefect_server}):
        yield prefect_server


def last_flow_run(server):
    return ask(server, "flow_runs/filter", {"sort": "START_TIME_DESC", "limit": 1})[0]


def test_a_cached_stage_gives_its_reference_where_a_plain_task_gives_its_state(filled, server):
    recipe = str(filled.write())

    @flow
    def calls():
        plain = task(lambda: Completed(name="Cached", data=1), name="plain")()
        found = [tasks.scan(recipe), tasks.scan(recipe), tasks.scan.with_options(retries=0)(recipe)]
        return isinstance(plain, State), [reference.state for reference in found]

    assert calls() == (True, ["ran", "cached", "cached"])
    assert type(Task.with_options(tasks.scan)) is Task


def test_a_field_of_a_reference_draws_no_arrow(filled, server):
    recipe = str(filled.write())

    @task
    def later(items, word): ...

    @flow
    def calls():
        items = tasks.scan(recipe)
        later(items, items.stage)
        return flow_run.id

    only = {"flow_runs": {"id": {"any_": [calls()]}}, "task_runs": {"name": {"like_": "later"}}}
    (found,) = wait_for(lambda: ask(server, "task_runs/filter", only), 60)
    assert {name: len(edges) for name, edges in found["task_inputs"].items()} == {"items": 1, "word": 0}


def test_a_password_in_a_parameter_does_not_reach_the_server(server):
    with pytest.raises(UserError):
        finetune("s3://name:hunter2@bucket/recipe.toml")
    assert last_flow_run(server)["parameters"]["recipe"] == "***"


def test_ctrl_c_ends_the_flow_as_cancelled_and_reaches_the_caller(filled, server, monkeypatch):
    def interrupted(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Execution, "run", interrupted)
    with pytest.raises(KeyboardInterrupt):
        finetune(str(filled.write()))
    assert last_flow_run(server)["state_type"] == "CANCELLED"


@pytest.mark.thorough
def test_a_commands_own_server_has_the_last_states_and_logs_before_it_ends(filled):
    home = filled.root / "home"
    filled.cli("run", filled.write(), "--until", "bucket", env={**os.environ, "PREFECT_HOME": str(home)})
    with contextlib.closing(sqlite3.connect(home / "prefect.db")) as database:
        assert dict(database.execute("select name, state_type from task_run"))["bucket"] == "COMPLETED"
        assert any(
            message.startswith("bucket ran") for (message,) in database.execute("select message from log")
        )
