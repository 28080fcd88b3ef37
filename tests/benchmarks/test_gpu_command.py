"""`benchmarks/gpu.py` saves each result as it comes, resumes, and needs no Prefect."""

import os
import subprocess
import sys

import gpu as command
import psutil
import pytest
from results import Results
from servers import wait_for

# A group of three items, of which the second does what the test asks for.
GROUP = """
import os, subprocess, sys, time
from pathlib import Path
from results import Results

results = Results(Path(sys.argv[1]))
for name in results.pending(["a", "b", "c"]):
    fault = sys.argv[2] if name == "b" else ""
    sleeper = fault == "hang" and subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    results.add(name, "started", sleeper=sleeper and sleeper.pid)
    if fault == "crash":
        os._exit(7)
    if sleeper:
        sleeper.wait()
    results.add(name, "passed")
"""


@pytest.fixture
def results(tmp_path):
    return Results(tmp_path / "results.jsonl")


def run_group(results, fault=""):
    """One slice, which ends as soon as an item hangs."""
    known, env = len(results.records()), {**os.environ, "PYTHONPATH": str(command.ROOT / "benchmarks")}
    line = [sys.executable, "-c", GROUP, str(results.path), fault]
    return command.run_group(
        line, env, results, lambda: any(record.get("sleeper") for record in results.records()[known:])
    )


def started(results):
    return [record["name"] for record in results.records() if record["state"] == "started"]


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_the_end_of_a_slice_kills_the_work_and_the_next_slice_resumes_there(results):
    assert not run_group(results, "hang")
    assert results.having("passed") == ["a"]
    wait_for(lambda: has_ended(results.latest()["b"]["sleeper"]), 30)
    with results.path.open("a") as file:
        file.write('{"name": "b", "sta')
    assert run_group(results)
    assert (started(results), results.having("passed")) == (["a", "b", "b", "c"], ["a", "b", "c"])


def test_an_item_that_outlasts_a_whole_slice_fails_and_holds_up_no_other(results):
    assert [run_group(results, "hang") for _ in range(3)] == [False, False, True]
    assert (results.having("failed"), results.having("passed")) == (["b"], ["a", "c"])


def test_a_crash_fails_one_item_and_a_new_process_takes_the_rest(results):
    assert run_group(results, "crash")
    assert (started(results), results.having("passed")) == (["a", "b", "c"], ["a", "c"])
    assert results.latest()["b"]["detail"] == "its process ended with status 7"


def test_a_group_that_cannot_start_is_not_tried_for_ever(results):
    with pytest.raises(SystemExit, match="2"):
        command.run_group([sys.executable, "-c", "import absent"], dict(os.environ), results, lambda: False)


@pytest.mark.slow
@pytest.mark.thorough
def test_a_rehearsal_runs_tests_and_then_rows_without_prefect(results, tmp_path):
    (tmp_path / "prefect.py").write_text("raise ImportError('Prefect is blocked')")
    env = {**os.environ, "PYTHONPATH": str(tmp_path)}
    assert subprocess.run([sys.executable, "-c", "import prefect"], env=env, capture_output=True).returncode
    results.add(earlier := "test_cuda_graphs_agree_with_eager_training[flux in float8]", "passed")
    line = [
        sys.executable,
        command.__file__,
        "flux",
        "tests",
        "-k",
        "with_eager_training and flux and not nf4 and not flux3",
    ]
    line += ["--rehearse", "--steps=4", "--minutes=60", f"--results={results.path}"]
    done = subprocess.run(line, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert started(results) == ["test_cuda_graphs_agree_with_eager_training[flux]", "flux"]
    assert results.having("passed") == [earlier, *started(results)]
    assert "ms a step against" in results.latest()["flux"]["detail"]
