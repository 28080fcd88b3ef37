"""The command line and the flow, as real processes against real Prefect servers."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest
from project import ask, same
from servers import free_port, wait_for

pytestmark = pytest.mark.slow
STAGES = ["scan", "bucket", "latents", "text", "train", "evaluate", "export"]


def last_flow_run(url):
    return ask(url, "flow_runs/filter", {"sort": "START_TIME_DESC", "limit": 1})[0]


def last_task_runs(url, count):
    def final():
        flow_run = last_flow_run(url)
        runs = ask(url, "task_runs/filter", {"flow_runs": {"id": {"any_": [flow_run["id"]]}}})
        runs = [run for run in runs if run["name"] not in ("shard", "priors", "caption", "curate", "mask")]
        done = len(runs) == count and all(run["state_type"] in ("COMPLETED", "FAILED") for run in runs)
        return done and {run["name"]: run for run in runs}

    return wait_for(final)


def saved_steps(project):
    return [int(path.parent.name[:10]) for path in project.store.glob("results/checkpoint-*/*/*.json")]


def heed_interrupts():
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell has its background jobs ignore them


def start(project):
    command = project.command("run", "recipe.toml", "--until", "train", "--json")
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    return subprocess.Popen(command, cwd=project.root, preexec_fn=heed_interrupts, **options)


def imported(stderr):
    return {line.rpartition("|")[2].strip() for line in stderr.splitlines() if line.startswith("import time")}


@pytest.mark.thorough
def test_without_a_server_a_second_run_is_cached_and_imports_no_torch(filled):
    filled.write(evaluate={"prompts": ["a star"]})
    done = filled.cli("run", "recipe.toml")
    speakers = {line.partition(":")[0] for line in done.stderr.splitlines()}
    assert speakers <= {"starting", *STAGES}  # no library's noise
    assert str(filled.root / "out/test.safetensors") in done.stdout
    done = filled.cli("run", "recipe.toml", "--json", env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1"})
    answer = json.loads(done.stdout)
    assert [(stage["name"], stage["state"]) for stage in answer["stages"]] == [
        (name, "cached") for name in STAGES
    ]
    assert (answer["version"], answer["published"]) == (1, False)
    assert set(answer["exports"]) == {"kohya", "diffusers"}
    assert "prefect" in imported(done.stderr)
    assert "torch" not in imported(done.stderr)


@pytest.mark.parametrize("arguments", [["--help"], ["plan", "recipe.toml"], ["inspect", "recipe.toml"]])
def test_light_commands_load_neither_torch_nor_prefect(filled, arguments):
    filled.write()
    modules = imported(filled.cli(*arguments, env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1"}).stderr)
    assert "typer" in modules
    assert not modules & {"torch", "prefect"}


def test_a_server_sees_the_graph_and_cached_states(filled, served):
    filled.run("text")
    filled.cli("run", "recipe.toml", "--until", "train")
    runs = last_task_runs(served, 5)
    assert {name: run["state_name"] for name, run in runs.items()} == {
        **dict.fromkeys(STAGES[:4], "Cached"),
        "train": "Completed",
    }
    assert not any(run["task_inputs"]["recipe"] for run in runs.values())
    for stage, parameter, source in (
        ("latents", "buckets", "bucket"),
        ("train", "latents", "latents"),
        ("train", "text", "text"),
    ):
        assert [edge["id"] for edge in runs[stage]["task_inputs"][parameter]] == [runs[source]["id"]]
    assert [runs[name]["tags"] for name in STAGES[:5]] == [["cpu"]] * 2 + [["gpu"]] * 3
    assert last_flow_run(served)["name"].startswith("test 20")


def test_the_flow_from_python(filled, served):
    filled.write()
    code = (
        "from safelight.flows import finetune; "
        "print([s.state for s in finetune('recipe.toml', until='bucket').stages][:3])"
    )
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=filled.root, capture_output=True, text=True, check=True
    )
    assert done.stdout.strip() == "['ran', 'ran', 'skipped']"


@pytest.mark.parametrize(
    ("override", "status", "message"),
    [
        ("train.stesp=3", 2, "Did you mean train.steps?"),
        ("model.source=nowhere", 2, "there is no model at"),
        ("datasets.0.path=empty", 2, "is empty"),
        ("train.learning_rate=1e20", 1, "The loss became NaN"),
    ],
)
def test_a_failure_gives_one_message_and_its_status_and_is_not_retried(
    filled, served, override, status, message
):
    filled.write(train={"steps": 9})
    (filled.root / "empty").mkdir()
    done = filled.cli("run", "recipe.toml", "--set", override, "--json", status=status)
    answer = json.loads(done.stdout)
    assert (answer["status"], answer["exports"]) == ("failed", {})
    assert message in answer["error"]
    assert done.stderr.count(message) == 1
    assert "attempt failed" not in done.stderr
    assert not (filled.root / "out").exists()


def test_a_wrong_flag_and_a_dead_server_answer_in_json_too(filled, monkeypatch):
    filled.write()
    assert "--untl" in filled.json("run", "recipe.toml", "--untl", "x", status=2)["error"]
    monkeypatch.setenv("PREFECT_API_URL", f"http://name:hunter2@127.0.0.1:{free_port()}/api")
    done = filled.cli("run", "recipe.toml", "--json", status=2)
    assert "no Prefect server answers" in json.loads(done.stdout)["error"]
    assert "hunter2" not in done.stdout + done.stderr


@pytest.mark.thorough
def test_ctrl_c_a_termination_and_a_killed_trainer_all_end_at_the_unbroken_weights(filled, served):
    filled.set(train={"steps": 90, "save_every": 10, "accumulation": 2})
    filled.run("train", store="unbroken")
    expected = filled.weights()
    filled.write()
    for number in (signal.SIGINT, signal.SIGTERM):
        reached, process = max(saved_steps(filled), default=0), start(filled)
        wait_for(lambda reached=reached: max(saved_steps(filled), default=0) > reached)
        os.killpg(process.pid, number)
        stdout, stderr = process.communicate()
        assert process.returncode == 1
        assert json.loads(stdout)["status"] == "stopped"
        assert f"Stopped at step {max(saved_steps(filled))} of 90, and saved" in stderr
        assert "Traceback" not in stderr
        assert last_flow_run(served)["state_type"] == ("CANCELLED" if number == signal.SIGINT else "CRASHED")
    reached, process = max(saved_steps(filled)), start(filled)
    wait_for(lambda: max(saved_steps(filled)) > reached)
    (trainer,) = psutil.Process(process.pid).children()
    trainer.kill()
    stdout, stderr = process.communicate()
    assert (process.returncode, json.loads(stdout)["status"]) == (0, "done")
    assert "attempt failed" in stderr
    assert last_task_runs(served, 5)["train"]["run_count"] == 2
    assert not filled.run("train").having("ran")
    assert same(expected, filled.weights())


@pytest.mark.thorough
def test_a_killed_run_leaves_no_process_behind(filled):
    filled.write(train={"steps": 100_000, "save_every": 5})
    with start(filled) as process:
        wait_for(lambda: saved_steps(filled))
        children = psutil.Process(process.pid).children(recursive=True)
        process.kill()

    def is_gone(child):
        try:
            return child.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert len(children) == 2  # the trainer, and the temporary server
    wait_for(lambda: all(map(is_gone, children)), 30)


def test_markup_stays_text_in_the_terminal(project):
    caption = "<script> [red]x[/red] {x} \\| =1+1 :smile: \x1b[2J"
    project.add_image("[bold]{x}.png", 0, caption)
    project.add_image("[red]broken.png", 1, "x").write_bytes(b"")
    project.write(scan={"max_skipped": 0.5})
    wide = {**os.environ, "COLUMNS": "200"}
    shown = project.cli("inspect", "recipe.toml", "--previews", "p", env=wide).stdout
    assert caption.replace("\x1b", "\\x1b") in shown
    assert "[bold]{x}.png" in shown
    assert "[red]broken.png is empty" in shown
    assert project.json("inspect", "recipe.toml")["items"][0]["caption"] == caption
    assert (project.root / "p/contact-sheet.png").exists()
