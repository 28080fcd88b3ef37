"""Users' flows of the public tasks, the manual's two among them, against a real Prefect server."""

import contextlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from project import ask
from servers import wait_for

pytestmark = pytest.mark.slow
FILTER, TWO_POOLS = re.findall(
    r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/own-flow.md").read_text("utf-8"), re.DOTALL
)
# The worker's requests are served in the flow's process, which spares five starts of torch.
IN_PROCESS = f"""
import json, sys
sys.path.append({str(Path(__file__).parents[1] / "support")!r})
import project, safelight.tasks.engine.session
safelight.tasks.engine.session.WorkerProcess = project.InProcess
"""
THROUGH_JSON = """
from prefect import flow
from safelight import tasks as t
from safelight.flows import finetune

made = {}
def sent(reference):
    made[reference.stage] = reference
    return json.loads(reference.model_dump_json())

@flow
def own(recipe):
    items = sent(t.caption(recipe, sent(t.scan(recipe, sent(t.priors(recipe))))))
    latents = sent(t.cache_latents(recipe, sent(t.bucket(recipe, items))))
    model = sent(t.train(recipe, latents, sent(t.cache_text(recipe, items))))
    return sent(t.export(recipe, model, sent(t.evaluate(recipe, model))))

exported = own("recipe.toml")
outcome = finetune("recipe.toml")
again = t.scan.with_options(retries=0)("recipe.toml", made["priors"])
print(json.dumps({
    "own": {name: [each.state, each.key] for name, each in made.items()},
    "finetune": {each.name: [each.state, each.key] for each in outcome.stages},
    "versions": [[exported["version"], exported["published"]], [outcome.version, outcome.published]],
    "exports": [exported["exports"], outcome.exports],
    "report": exported["files"]["report"],
    "again": [type(again).__name__, again.state],
}))
"""
# The image changes between scan and latents, behind a fingerprint that stays the same.
CHANGING = """
import pathlib
from safelight.store import folder
folder._local_stat = lambda path, now, stat=folder._local_stat: (
    stat(path, now)._replace(fingerprint="same") if "/data/" in path else stat(path, now)
)
attempts = []
def bucket(recipe, items, bucket=bucket):
    if not attempts:
        project.picture(50, (96, 96)).save("data/large.png")
    attempts.append(items.key)
    return bucket(recipe, items)

exported = filtered("recipe.toml", 90)
print(json.dumps({"attempts": attempts, "published": exported.published}))
"""


def run_script(project, *parts):
    (project.root / "script.py").write_text("\n".join([IN_PROCESS, *parts]), "utf-8")
    done = subprocess.run([sys.executable, "script.py"], cwd=project.root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout), done.stderr


def events(url, name, recipe):
    wanted = {"event": {"name": [name]}, "resource": {"id": [f"safelight.recipe.{recipe}"]}}
    return ask(url, "events/filter", {"filter": wanted})["events"]


@pytest.mark.thorough
def test_a_flow_through_json_has_the_keys_of_finetune_which_then_finds_all_cached(filled, served):
    prior = {"prompt": "a star", "images": 2, "steps": 1}
    filled.write(name="through-json", model={"source": "miniature:flux"}, prior=prior)
    found, _ = run_script(filled, THROUGH_JSON)
    assert found["own"].pop("caption") == ["skipped", found["own"]["scan"][1]]
    assert len(found["own"]) == 8
    assert {state for state, _ in found["own"].values()} == {"ran"}
    assert found["finetune"] == {name: ["cached", key] for name, (_, key) in found["own"].items()}
    assert found["versions"] == [[1, True], [1, False]]
    assert found["exports"][0] == found["exports"][1]
    assert "<h1>through-json" in Path(found["report"]).read_text("utf-8")
    assert found["again"] == ["Reference", "cached"]
    (event,) = wait_for(lambda: events(served, "safelight.model.published", "through-json"), 30)
    assert (event["payload"]["version"], event["payload"]["exports"]) == (1, found["exports"][0])

    gate = 'gates=[{score="validation_loss", max=0}]'
    assert not filled.json("run", "recipe.toml", "--set", gate, status=3)["published"]
    (event,) = wait_for(lambda: events(served, "safelight.gate.failed", "through-json"), 30)
    assert event["payload"]["gates"][0]["name"] == "validation_loss"


@pytest.mark.thorough
def test_the_manuals_filter_and_a_file_that_changes_meanwhile(filled, served):
    filled.add_image("large.png", 8, "a large star", (96, 96))
    filled.set(model={"source": "miniature:flux"})
    filled.write()
    found, log = run_script(filled, FILTER, CHANGING)
    assert "large.png has changed since it was scanned" in log
    assert len(set(found["attempts"])) == len(found["attempts"]) == 2
    assert found["published"]
    assert filled.run(dataset={"include": ["large.png"]}).having("ran") == ["scan"]


@contextlib.contextmanager
def pool_worker(project, pool):
    prefect = [sys.executable, "-m", "prefect"]
    subprocess.run([*prefect, "work-pool", "create", pool, "--type", "process"], check=True)
    env = {**os.environ, "PREFECT_WORKER_QUERY_SECONDS": "1"}
    with subprocess.Popen([*prefect, "worker", "start", "--pool", pool], cwd=project.root, env=env) as worker:
        try:
            yield
        finally:
            for process in [*psutil.Process(worker.pid).children(recursive=True), worker]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()


@pytest.mark.thorough
def test_the_manuals_two_pools(filled, served):
    recipe = filled.write(model={"source": "miniature:flux"})
    (filled.root / "two_pools.py").write_text(TWO_POOLS, "utf-8")
    with pool_worker(filled, "cpu"), pool_worker(filled, "gpu"):
        subprocess.run([sys.executable, "two_pools.py"], cwd=filled.root, check=True)
        deployment = ask(served, "deployments/name/prepare/cpu")["id"]
        run = ask(
            served, f"deployments/{deployment}/create_flow_run", {"parameters": {"recipe": str(recipe)}}
        )
        wait_for(lambda: ask(served, f"flow_runs/{run['id']}")["end_time"], 400)
    assert ask(served, f"flow_runs/{run['id']}")["state_type"] == "COMPLETED"
    # The server's own filter of task runs by work pool lets those of every pool through.
    pools = {each["work_pool_name"]: each["id"] for each in ask(served, "flow_runs/filter", {})}
    for pool, stages in {"cpu": "bucket scan", "gpu": "evaluate export latents text train"}.items():
        runs = ask(served, "task_runs/filter", {"flow_runs": {"id": {"any_": [pools[pool]]}}})
        found = sorted((task["name"], task["tags"]) for task in runs if task["tags"])
        assert found == [(stage, [pool]) for stage in stages.split()]
    assert not filled.run(model={"source": "miniature:flux"}).having("ran")
