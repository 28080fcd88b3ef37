"""Starting, watching and stopping runs, as real processes."""

import contextlib
import json
import subprocess
import sys
import uuid

import psutil
import pytest
from project import ask, same
from safetensors.torch import load
from servers import wait_for

from safelight.api import plan, runs, start
from safelight.api.maintenance import collect
from safelight.api.running import EVERYTHING, in_turn
from safelight.configs import SafelightError, Stopped, UserError
from safelight.store.events import ignore
from safelight.store.results import Store

pytestmark = pytest.mark.usefixtures("on_flux")

READER = """
import sys
from safelight.api import runs

for event in runs(sys.argv[1])[0].events():
    print(ascii(event))
"""


def reader(recipe, file):
    with file.open("w") as out:
        return subprocess.Popen([sys.executable, "-c", READER, recipe], stdout=out)


def await_event(run, kind, step=0):
    return next(event for event in run.events() if event.kind == kind and event.step >= step)


@pytest.fixture
def started(served):
    """`start`, whose processes do not outlive a test that fails."""
    processes = []

    def tracked(*arguments, **options):
        run = start(*arguments, **options)
        processes.append(psutil.Process(run._stored.record.pid))
        return run

    tracked.processes = processes
    yield tracked
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


@pytest.mark.slow
@pytest.mark.parametrize("where", ["disk", "s3"])
@pytest.mark.thorough
def test_a_stop_and_a_kill_leave_a_file_and_end_at_the_unbroken_weights(
    filled, where, started, served, in_process, request
):
    train = {"steps": 500, "save_every": 25, "keep_checkpoints": 20}
    filled.set(train=train, export={"formats": ["diffusers"], "precision": "float32"})
    filled.run("train", store="unbroken")
    expected, unbroken = filled.weights(), runs(filled.root / "recipe.toml")[0]
    at_25 = filled.root / "unbroken.safetensors"
    unbroken.export(25, at_25)
    if where == "s3":
        request.getfixturevalue("s3")
        filled.set(store=f"s3://tests/{uuid.uuid4().hex}")
    recipe, logs = filled.write(), [filled.root / "early.log", filled.root / "late.log"]

    run = started(recipe)
    assert (run.status, runs(recipe)) == ("queued", [run])
    readers = [reader(recipe, logs[0])]
    await_event(run, "step", 30)
    readers.append(reader(recipe, logs[1]))
    run.stop()
    run.stop()
    assert (run.status, run.steps, run.checkpoints[-1]) == ("stopped", 500, run.step)
    with pytest.raises(Stopped, match=f"Stopped at step {run.step} of 500"):
        run.result()
    assert [process.wait(120) for process in readers] == [0, 0]
    events = list(run.events())
    assert logs[0].read_text() == logs[1].read_text() == "".join(f"{event!a}\n" for event in events)
    assert [event.step for event in events if event.kind == "step"] == list(range(1, run.step + 1))
    assert [event.step for event in events if event.kind == "checkpoint"] == run.checkpoints
    flow_run = run._stored.record.flow_run
    wait_for(lambda: ask(served, f"flow_runs/{flow_run}")["state_type"] == "CANCELLED", 60)
    run.export(25, file := filled.root / "try.safetensors")
    assert same(load(at_25.read_bytes()), load(file.read_bytes()))

    second = started(recipe)
    await_event(second, "checkpoint")
    started.processes[-1].kill()
    wait_for(lambda: second.status == "crashed", 60)
    with pytest.raises(SafelightError, match="was killed"):
        second.result()
    assert second.checkpoints[-1] > run.checkpoints[-1]
    second.export(second.checkpoints[-1], file)
    assert not same(load(at_25.read_bytes()), load(file.read_bytes()))
    assert not (filled.root / "out").exists()

    outcome = started(recipe).result()
    assert (outcome.version, list(outcome.exports)) == (1, ["diffusers"])
    assert [each.status for each in runs(recipe)] == ["done", "crashed", "stopped"]
    assert not filled.run("train").having("ran")
    assert same(expected, filled.weights())


@pytest.mark.slow
@pytest.mark.thorough
def test_a_run_in_a_terminal_is_seen_used_and_stopped_from_another(filled, served):
    name = f"live-{uuid.uuid4().hex}"
    train = {"steps": 100_000, "save_every": 20, "sample_every": 20, "keep_checkpoints": 5000}
    recipe = filled.write(
        name=name, train=train, evaluate={"prompts": ["a star"]}, export={"snapshots": True}
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": (log := (filled.root / "log").open("w"))}
    with log, subprocess.Popen(filled.command("run", recipe, "--json"), **pipes) as process:
        try:
            (run,) = wait_for(lambda: runs(recipe))
            await_event(run, "preview", 40)
            (listed,) = filled.json("runs", recipe)["runs"]
            assert (listed["id"], listed["status"], listed["steps"]) == (run.id, "running", 100_000)
            assert listed["checkpoints"][0] == 20 < listed["step"]
            (artifact,) = ask(
                served, "artifacts/filter", {"artifacts": {"key": {"any_": [f"{name}-training"]}}}
            )
            assert artifact["data"].count("(data:image/") == 2
            assert not filled.json("export", recipe, "--checkpoint", 20, "--out", "a.safetensors")["checked"]
            filled.cli("report", recipe, "--out", "report.html")
            assert "data:image/jpeg" in (filled.root / "report.html").read_text("utf-8")
            told = filled.cli("stop", recipe).stdout
            assert json.loads(process.communicate(timeout=120)[0])["status"] == "stopped"
        finally:
            process.kill()
    for text in (told, (filled.root / "log").read_text("utf-8")):
        assert f"--checkpoint {run.step} --out" in text and "safelight run" in text
    files = [filled.root / "a.safetensors", filled.root / f"out/snapshots/{name}-000020.safetensors"]
    assert same(*(load(file.read_bytes()) for file in files))
    assert "nothing to stop" in filled.cli("stop", recipe).stdout


@pytest.mark.slow
def test_a_started_run_that_fails_has_a_record_and_raises_its_own_error(filled, started):
    with pytest.raises(UserError, match=r"Did you mean train\.steps"):
        start(filled.write(), set={"train.stesp": 3})
    run = started(filled.write(), set={"model.source": "nowhere"})
    with pytest.raises(UserError, match="there is no model at"):
        run.result()
    assert (run.status, run.checkpoints) == ("failed", [])
    assert "no model" in filled.json("runs", "recipe.toml")["runs"][0]["error"]


@pytest.mark.slow
def test_a_failure_of_the_first_recipe_does_not_cancel_the_second(filled, served):
    filled.write(name="a", dataset={"path": "absent"}).rename(filled.root / "a.toml")
    filled.write(name="b").rename(filled.root / "b.toml")
    answer = filled.json("run", "a.toml", "b.toml", "--until", "bucket", status=2)
    assert [run["status"] for run in answer["runs"]] == ["failed", "done"]
    assert "absent" in answer["runs"][0]["error"]
    assert [stage["state"] for stage in answer["runs"][1]["stages"]][:3] == ["ran", "ran", "skipped"]
    assert [run.status for run in runs(filled.root / "b.toml")] == ["done"]


def test_a_queued_recipe_says_what_it_waits_for_and_can_be_stopped(filled):
    first, second = filled.write(name="a").rename(filled.root / "a.toml"), filled.write()
    with contextlib.closing(in_turn([str(first), str(second)], ())) as turns:
        next(turns)
        (run,) = runs(second)
        assert (run.status, run._stored.record.waiting_for) == ("queued", f"It follows {first}.")
        run.stop()
        assert run.status == "stopped"
        assert isinstance(next(turns).run(EVERYTHING, ignore).error, Stopped)
    assert (run.status, list(run.events())) == ("stopped", [])


def test_gc_takes_a_log_only_with_its_record(fake):
    for seed in range(3):
        fake.run(seed=seed)
    collect(Store(str(fake.store)), 1, 0)
    kept = runs(fake.write())
    assert 0 < len(kept) < 3
    assert {path.name for path in fake.store.glob("events/*/*") if any(path.iterdir())} == {
        r.id for r in kept
    }
    assert [event.step for event in kept[0].events() if event.kind == "step"] == [1, 2]


def test_the_plan_names_the_file_that_a_run_would_replace(fake):
    fake.run()
    assert "replaces" not in " ".join(plan(fake.write()).notes)
    notes = " ".join(plan(fake.write(), set={"seed": 1}).notes)
    assert "test.safetensors" in notes and "--to 1`" in notes
    assert "replaces" not in " ".join(plan(fake.write(), set={"seed": 1, "name": "other"}).notes)
