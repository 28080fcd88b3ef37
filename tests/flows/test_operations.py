"""Schedules, several runs, several processes and several machines."""

import json
import os
import subprocess

import psutil
import pytest
import servers
import torch
from project import ask, cached_entries, same
from servers import wait_for

from safelight.configs import UserError
from safelight.configs.errors import SafelightError
from safelight.flows.sweeps import split_values
from safelight.store.folder import Folder

pytestmark = pytest.mark.usefixtures("on_flux")


def start(project, *arguments, **options):
    return subprocess.Popen(
        project.command(*arguments), cwd=project.root, stdout=subprocess.PIPE, text=True, **options
    )


def test_shards_fill_the_cache_as_one_job_does(filled):
    filled.run("text", store="whole")
    filled.run("text", cluster={"shard_items": 3})
    assert len(filled.packs("latents")) == 2
    assert same(cached_entries(filled, "whole"), cached_entries(filled, ".safelight"))


@pytest.mark.slow
def test_a_run_starts_from_the_promoted_model_only_when_something_has_changed(filled):
    filled.set(train={"start_from": "promoted"}, export={"formats": ["kohya"]})
    filled.run()
    first = filled.weights()
    assert not filled.run().having("ran")
    filled.add_image("new.png", 9, "new")
    filled.set(train={"learning_rate": 1e-30})
    assert "starting weights changed" in filled.run()["train"].reason
    assert same(first, filled.weights())
    assert not filled.run().having("ran")
    with pytest.raises(UserError, match="start_from"):
        filled.run(method={"rank": 2})


@pytest.mark.slow
def test_a_full_disk_publishes_no_part_and_the_same_command_goes_on(filled, monkeypatch):
    filled.set(train={"steps": 4, "save_every": 1}, export={"formats": ["kohya"]})
    filled.run("train", store="undisturbed")
    expected, write, budget = filled.weights(), Folder.write, [0]

    def filling(self, name, data):
        budget[0] -= 1
        if budget[0] < 0:
            raise OSError(28, "No space left on device")
        write(self, name, data)

    monkeypatch.setattr(Folder, "write", filling)
    # A full disk cannot release a lease.
    monkeypatch.setattr("safelight.store.leases.has_died", lambda *_: True)
    failures = 0
    for budget[0] in range(3, 200, 7):
        try:
            filled.run()
            break
        except OSError:
            failures += 1
    assert failures > 3
    assert same(expected, filled.weights())
    assert not list(filled.root.rglob("*.partial"))


def test_sweep_values_split_outside_brackets_and_quotes():
    assert split_values('1e-4, [896,1152],"a, b",it\'s,1e-4') == ["1e-4", "[896,1152]", '"a, b"', "it's"]


@pytest.mark.slow
@pytest.mark.thorough
def test_a_sweep_shares_caches_outlives_a_failure_and_ranks(filled, served):
    filled.write(train={"steps": 4}, export={"formats": ["kohya"]})
    runs = filled.json("sweep", "recipe.toml", "--set", "train.learning_rate=1e20,1e-6,3e-3")["runs"]
    assert [run["status"] for run in runs] == ["done", "done", "failed"]
    assert runs[0]["scores"]["validation_loss"] < runs[1]["scores"]["validation_loss"]
    assert [run["states"]["latents"] for run in runs] == ["cached", "cached", "ran"]
    assert [path.name for path in (filled.root / "out").iterdir()] == ["sweep"]


@pytest.mark.slow
@pytest.mark.thorough
def test_two_runs_at_once_do_the_work_once(filled, served):
    filled.write(train={"steps": 10})
    processes = [start(filled, "run", "recipe.toml", "--until", "train", "--json") for _ in range(2)]
    answers = [json.loads(process.communicate()[0]) for process in processes]
    ran = [stage["name"] for answer in answers for stage in answer["stages"] if stage["state"] == "ran"]
    assert [answer["status"] for answer in answers] == ["done", "done"]
    assert sorted(ran) == ["bucket", "latents", "scan", "text", "train"]


def assert_close(first, second):
    # Not weight by weight: where a gradient is nothing, Adam turns its last bit into a whole step.
    a, b = (
        torch.cat([weights[name].flatten() for name in sorted(weights) if "lora_B" in name])
        for weights in (first, second)
    )
    assert (a - b).norm() < 1e-3 * a.norm()


@pytest.fixture
def uneven(filled):
    """Its batches of four leave one short, and one of those a rank with nothing."""
    filled.add_image("long.png", 8, "red " * 80)
    filled.add_image("wide.png", 9, "x", (120, 40))
    filled.set(train={"steps": 6, "batch_size": 4})
    filled.run("train", store="single")
    filled.expected = filled.weights(), filled.metrics()
    filled.set(train={"batch_size": 2})
    return filled


@pytest.mark.slow
@pytest.mark.thorough
def test_two_ranks_match_one_process_at_twice_the_batch(uneven):
    # Each run ends by comparing its ranks' weights bit for bit, and fails if they differ.
    uneven.run("train", cluster={"processes": 2})
    assert_close(uneven.expected[0], uneven.weights())
    assert uneven.metrics() == pytest.approx(uneven.expected[1], rel=1e-4)


DRIFTING = """
import os
if os.environ.get("RANK") == "1":
    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook
    register_optimizer_step_post_hook(lambda own, *_: own.param_groups[0]["params"][0].data.add_(1e-4))
"""


@pytest.mark.slow
def test_a_rank_whose_weights_differ_fails_the_run_and_leaves_no_checkpoint(filled, monkeypatch):
    (filled.root / "sitecustomize.py").write_text(DRIFTING)
    monkeypatch.setenv("PYTHONPATH", str(filled.root))
    with pytest.raises(SafelightError, match="different weights at step 2"):
        filled.run("train", model={"source": "miniature:flux"}, cluster={"processes": 2})
    assert not list(filled.store.glob("results/checkpoint-*/*/*.json"))


SLOW_DISK = """
import os
if os.environ.get("RANK") == "0":
    import time, safetensors.torch
    save = safetensors.torch.save_file
    safetensors.torch.save_file = lambda *given: (time.sleep(4), save(*given))
"""


@pytest.mark.slow
@pytest.mark.thorough
def test_a_stop_waits_for_the_first_ranks_save_however_long_it_takes(filled, monkeypatch):
    (filled.root / "sitecustomize.py").write_text(SLOW_DISK)
    monkeypatch.setenv("PYTHONPATH", str(filled.root))
    assert filled.stop_at(1, train={"steps": 1000}, cluster={"processes": 2}).checkpoints


@pytest.mark.slow
@pytest.mark.thorough
def test_a_second_node_waits_for_the_caches_and_joins(uneven, served):
    uneven.set(cluster={"nodes": 2, "address": f"127.0.0.1:{servers.free_port()}"})
    uneven.write()
    with start(uneven, "run", "recipe.toml", "--set", "cluster.node=1", "--json") as second:
        uneven.run("train")
        assert json.loads(second.communicate()[0])["stages"][-1]["reason"] == "as node 1"
    assert_close(uneven.expected[0], uneven.weights())


@pytest.mark.slow
@pytest.mark.thorough
def test_a_served_recipe_runs_on_schedule_and_by_stage_and_a_cancel_saves(filled):
    filled.write(evaluate={"prompts": ["a star"]}, export={"formats": ["kohya"]})
    port = servers.free_port()
    url, env = f"http://127.0.0.1:{port}/api", {**os.environ, "PREFECT_RUNNER_POLL_FREQUENCY": "1"}
    env |= {
        "PREFECT_HOME": str(filled.root / "home"),
        "PREFECT_SERVER_SERVICES_SCHEDULER_RECENT_DEPLOYMENTS_LOOP_SECONDS": "1",
    }

    def states(run):
        return {
            t["name"]: t["state_name"]
            for t in ask(url, "task_runs/filter", {"flow_runs": {"id": {"any_": [run["id"]]}}})
        }

    def request(flow, **parameters):
        return ask(
            url,
            f"deployments/{ask(url, f'deployments/name/{flow}/test')['id']}/create_flow_run",
            {"parameters": parameters},
        )

    def ended(run):
        state = ask(url, f"flow_runs/{run['id']}")["state_type"]
        return state in ("COMPLETED", "FAILED", "CRASHED", "CANCELLED") and state

    with start(filled, "serve", "recipe.toml", "--cron", "* * * * *", "--port", port, env=env) as serving:
        try:
            wait_for(lambda: servers.answers(f"{url}/health"))
            (first,) = wait_for(
                lambda: ask(url, "flow_runs/filter", {"sort": "EXPECTED_START_TIME_ASC", "limit": 1})
            )
            assert (wait_for(lambda: ended(first)), first["auto_scheduled"]) == ("COMPLETED", True)
            ask(url, f"deployments/{first['deployment_id']}/pause_deployment", {})
            assert ask(url, f"flow_runs/{first['id']}")["name"].startswith("test 20")
            artifacts = {a["key"]: a["data"] for a in ask(url, "artifacts/filter", {})}
            assert "| step-2 |" in artifacts["test-result"]
            assert artifacts["test-result"].count("(data:image/") == 2
            assert "| 64×64 | 4 |" in artifacts["test-dataset"]
            assert any("train: 2 of 2 loss" in log["message"] for log in ask(url, "logs/filter", {}))
            published = (filled.root / "out/test.safetensors").stat().st_mtime_ns

            second = request("finetune")
            assert wait_for(lambda: ended(second)) == "COMPLETED"
            wait_for(lambda: sorted(states(second).values()) == ["Cached"] * 7 + ["Skipped"] * 4)
            assert (filled.root / "out/test.safetensors").stat().st_mtime_ns == published

            filled.write(train={"steps": 100_000, "save_every": 5})  # each run reads the recipe anew
            third = request("stage", stage="train")
            wait_for(lambda: len(list(filled.store.glob("results/checkpoint-*/*/*.json"))) > 2)
            ask(url, f"flow_runs/{third['id']}/set_state", {"state": {"type": "CANCELLING"}})
            assert wait_for(lambda: ended(third)) == "CANCELLED"
            wait_for(
                lambda: any(
                    "and saved" in log["message"]
                    for log in ask(url, "logs/filter", {"sort": "TIMESTAMP_DESC"})
                ),
                60,
            )
        finally:
            children = psutil.Process(serving.pid).children(recursive=True)
            serving.terminate()
            psutil.wait_procs([psutil.Process(serving.pid), *children], 30)
            serving.kill()
