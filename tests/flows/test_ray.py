"""Runs on Ray: a real cluster of several nodes, or the one that a run starts for itself."""

import contextlib
import importlib.util
import os
import shutil
from pathlib import Path

import pytest
from captioners import save_captioner
from project import cached_entries, same
from ray_nodes import RayCluster, ray_environment, runs_a_model
from safetensors.torch import load_file
from servers import free_port, wait_for

from safelight.api import start
from safelight.configs import UserError
from safelight.tasks.workers.ray_cluster import check_inputs_are_here
from safelight.trainer.protocol.requests import TagImages

pytestmark = pytest.mark.usefixtures("on_flux")
SHARDED = {"processes": 2, "sharding": "fsdp"}

# The second rank waits in its 25th step, once, so that its training cannot end before a node is lost.
STALLING = """
import os
if os.environ.get("RANK") == "1" and not os.path.exists(os.environ["STALLED"]):
    import itertools, time
    from torch.optim.optimizer import register_optimizer_step_post_hook

    def stall(*_, steps=itertools.count(1)):
        if next(steps) == 25:
            open(os.environ["STALLED"], "w").close()
            time.sleep(600)

    register_optimizer_step_post_hook(stall)
"""


@pytest.fixture
def ray_home(served, tmp_path_factory, monkeypatch):
    for name, value in ray_environment(tmp_path_factory.mktemp("ray")).items():
        monkeypatch.setenv(name, value)
    pytest.importorskip("prefect_ray")  # which reads some of them


@pytest.fixture
def cluster(s3, ray_home, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(STALLING)
    (tmp_path / "stalled").touch()
    monkeypatch.setenv("STALLED", str(tmp_path / "stalled"))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with contextlib.closing(RayCluster()) as cluster:
        cluster.add_node()
        cluster.add_node()
        yield cluster


@pytest.mark.slow
@pytest.mark.thorough
def test_a_run_that_loses_a_node_in_caching_and_one_in_training_ends_as_an_unbroken_one(filled, s3, cluster):
    filled.add_images(24)
    train, export = {"steps": 60, "save_every": 20}, {"formats": ["checkpoint"]}
    filled.set(method={"kind": "full", "ema": 0.9}, train=train, export=export, cluster=SHARDED)
    expected = load_file(filled.run(store="unbroken", export={"to": "unbroken-out"}).exports["checkpoint"])

    (stalled := filled.root / "stalled").unlink()
    on_ray = {"launcher": "ray", "ray": cluster.address, "processes": 1, "nodes": 2, "shard_items": 6}
    run, lost = start(filled.write(store="s3://tests/ray", cluster=on_ray, export={"snapshots": True})), []
    events = []
    for event in run.events():
        events.append(event)
        is_caching = event.kind == "stage" and event.stage == "latents" and not lost
        is_training = event.kind == "checkpoint" and event.step == 20 and wait_for(stalled.exists)
        if is_caching:  # the first model is that of the check before the stage, and the next two are shards'
            wait_for(lambda: all(map(runs_a_model, cluster.nodes)), 900)  # a minute, on idle cores
        if is_caching or is_training:
            cluster.replace(cluster.nodes[0])
            lost.append(event.stage)

    assert same(load_file(run.result().exports["checkpoint"]), expected)
    assert lost == ["latents", "train"]
    notes = [event.message for event in events if event.kind == "note"]
    assert any("Restart 1 resumes from the last checkpoint" in note for note in notes)
    assert not any("An attempt failed" in note for note in notes), "a whole stage was run again"
    steps = [event.step for event in events if event.kind == "step"]
    assert (steps.count(1), steps[-1]) == (1, 60)
    snapshots = [event.snapshot for event in events if event.kind == "checkpoint"]
    assert same(load_file(snapshots[-1]), expected)


@pytest.mark.slow
@pytest.mark.thorough
def test_every_stage_that_works_image_by_image_gives_on_a_cluster_what_it_gives_here(
    filled, cluster, lookers
):
    for number in range(5):
        filled.add_image(f"bare{number}.png", 10 + number)
    save_captioner(filled.root / "captioner")
    filled.set(autocaption={"model": "captioner", "batch_size": 1}, **lookers)
    here = filled.run("text", store="here")
    filled.write(cluster={"ray": cluster.address, "shard_items": 4})
    stages = filled.json("run", "recipe.toml", "--until", "text")["stages"]
    assert {stage["name"]: stage["key"] for stage in stages} == {
        name: stage.key for name, stage in here.items()
    }
    assert same(cached_entries(filled, "here"), cached_entries(filled, ".safelight"))
    assert len(filled.packs("latents")) == 3


@pytest.mark.slow
@pytest.mark.thorough
def test_without_an_address_a_run_starts_its_own_ray_and_can_be_stopped(filled, ray_home):
    filled.set(train={"steps": 100_000}, cluster=SHARDED | {"launcher": "ray"}, export={"snapshots": True})
    run = start(filled.write())
    events = []
    for event in run.events():
        events.append(event)
        if event.kind == "step":
            run.stop()
    assert run.status == "stopped"
    (saved,) = (event for event in events if event.kind == "checkpoint")
    assert run.checkpoints == [saved.step] == [max(event.step for event in events if event.kind == "step")]
    run.export(saved.step, file := filled.root / "try.safetensors")
    assert same(load_file(file), load_file(Path(saved.snapshot)))


@pytest.mark.slow
@pytest.mark.thorough
def test_a_cluster_that_does_not_answer_is_named(filled, ray_home):
    with pytest.raises(UserError, match=r"cluster\.ray: no Ray cluster answers at 127"):
        filled.run(cluster={"launcher": "ray", "ray": f"127.0.0.1:{free_port()}"})


def test_without_ray_the_launcher_is_refused_before_any_work(fake, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "ray" else find(name))
    assert fake.plan(cluster={"launcher": "ray"})["train"].state == "pending"
    with pytest.raises(UserError, match=r'cluster.launcher = "ray" needs: .*\[ray\]'):
        fake.run(cluster={"launcher": "ray"})
    assert not fake.store.exists()


def test_a_machine_that_lacks_the_store_the_images_or_a_model_says_so(fake):
    fake.run("scan")
    job = fake.last.job()
    check_inputs_are_here(job.recipe, job, None)
    with pytest.raises(UserError, match="cannot reach /nowhere"):
        check_inputs_are_here(job.recipe, job, TagImages("", {}, "/nowhere"))
    for folder, message in ((fake.store, r"\.safelight\. Every"), (fake.data, "data does not exist")):
        shutil.rmtree(folder)
        with pytest.raises(UserError, match=f"cannot reach .*{message}"):
            check_inputs_are_here(job.recipe, None, None)
