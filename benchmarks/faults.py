"""Faults of every kind, each of which must end at the weights of an undisturbed run. POSIX only.

    SAFELIGHT_TEST_WEED=/path/to/weed python benchmarks/faults.py [--kills 50] [CASE...]

The outage needs SeaweedFS, since moto forgets its data when it stops.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import _support  # noqa: F401
import psutil
import servers
from safetensors.numpy import load_file

from safelight.demo import subject
from safelight.store import gc
from safelight.store.results import Store
from safelight.store.run_records import records
from safelight.store.verify import verify

RECIPE = """
model.source = "miniature:sdxl"
datasets = [{ path = "data" }]
buckets = { resolution = 64, flip = true }
method.rank = 4
train = { steps = STEPS, learning_rate = 1e-3, save_every = 5, keep_checkpoints = 2 }
check = { items = 2, gate = false }
evaluate = { prompts = ["a sks star"], steps = 8, subject_model = "", prompt_model = "" }
"""
# The longest that a kill waits once a stage has begun: about as long as the stage takes.
STAGES = {"scan": 0.15, "bucket": 0.1, "latents": 7, "text": 1, "train": 6, "evaluate": 3, "export": 3}


class Trial:
    def __init__(self, root: Path, name: str, prefect: servers.Server, store: str | None = None) -> None:
        self.root, self.prefect, self.out = root, prefect, root / f"{name}-out"
        self.store = store or str(root / name)
        self.processes: list[psutil.Process] = []

    def start(self, limit: int | None = None) -> subprocess.Popen[str]:
        command = [sys.executable, "-m", "safelight.cli", "run", "recipe.toml", "--json"]
        command += ["--set", f"store={self.store}", "--set", f"export.to={self.out}"]
        if limit:  # no file can grow past this many blocks: writes fail part-way, as on a full disk
            command = ["sh", "-c", f'ulimit -f {limit}; exec "$@"', "sh", *command]
        return subprocess.Popen(
            command, cwd=self.root, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
        )

    def finish(self, process: subprocess.Popen[str] | None = None) -> str:
        process = process or self.start()
        answer = json.loads(process.communicate()[0])
        if answer["status"] == "done":
            return "it ended by itself"
        if json.loads(self.start().communicate()[0])["status"] != "done":
            raise SystemExit(f"the same command failed again, after: {answer['error']}")
        return f"the same command again finished it, after: {answer['error'][:70]}"

    def stage(self, min_generation: float) -> str | None:
        """The latest that a run which began after `since` has reached."""
        reached = [
            name
            for _, record in records(Store(self.store))
            if record.heartbeat > min_generation
            for name in record.stages
        ]
        return max(reached, key=list(STAGES).index, default=None)

    def await_checkpoint(self) -> None:
        folder = Store(self.store).folder
        servers.wait_for(lambda: any("checkpoint-" in name for name in folder.walk("results")))

    def weights(self) -> dict[str, bytes]:
        return {name: array.tobytes() for name, array in load_file(self.out / "recipe.safetensors").items()}

    def audit(self, expected: dict[str, bytes]) -> None:
        problems = verify(Store(self.store)).problems
        if self.weights() != expected:
            problems.append("the weights differ")
        problems += [f"{path} is left" for path in self.out.rglob("*.partial")]
        alive = [p for p in self.processes if p.is_running() and p.status() != "zombie"]
        problems += [f"process {p.pid} is left" for p in alive]
        if problems:
            raise SystemExit(f"{self.store}: {problems}")


def kills(root: Path, prefect: servers.Server, expected: dict[str, bytes], count: int) -> str:
    rng, hits, number = random.Random(0), Counter[str](), 0
    while hits.total() < count:
        trial = Trial(root, f"killed-{(number := number + 1)}", prefect)
        for target, seconds in list(STAGES.items())[: count - hits.total()]:
            began, process = time.time(), trial.start()
            from_target = list(STAGES)[list(STAGES).index(target) :]
            while process.poll() is None and trial.stage(began) not in from_target:
                time.sleep(0.01)
            time.sleep(rng.uniform(0, seconds))
            if process.poll() is None:
                trial.processes += psutil.Process(process.pid).children(recursive=True)
                process.kill()
                hits[trial.stage(began) or "start"] += 1
            process.communicate()
            if (trial.out / "recipe.safetensors").exists() and trial.weights() != expected:
                raise SystemExit("a wrong file was published")
        trial.finish()
        trial.audit(expected)
    return f"{hits.total()} over {number} runs, in " + ", ".join(f"{name} {hits[name]}" for name in STAGES)


def outage(trial: Trial) -> str:
    with servers.s3_server(trial.root / "s3") as s3:
        os.environ.update(servers.s3_environment(s3))
        servers.make_bucket("faults")
        trial.store = "s3://faults/store"
        process = trial.start()
        trial.await_checkpoint()
        s3.stop()
        time.sleep(20)
        s3.start()
        told = trial.finish(process)
        problems = verify(Store(trial.store)).problems
    trial.store = str(trial.root / "undisturbed")  # the server has gone, and its store was verified above
    return f"{told}; {len(problems)} problems in the store"


def full_disk(trial: Trial) -> str:
    return trial.finish(trial.start(limit=200))


def restarted_prefect(trial: Trial) -> str:
    process = trial.start()
    trial.await_checkpoint()
    trial.prefect.stop()
    trial.prefect.start()
    return trial.finish(process)


def two_at_once(trial: Trial) -> str:
    answers = [json.loads(process.communicate()[0]) for process in [trial.start(), trial.start()]]
    stages = [stage for answer in answers for stage in answer["stages"]]
    ran = Counter(stage["name"] for stage in stages if stage["state"] == "ran")
    return f"{[answer['status'] for answer in answers]}; each stage ran at most {max(ran.values())} time"


def gc_beside(trial: Trial) -> str:
    process, rounds = trial.start(), 0
    while process.poll() is None:
        store = Store(trial.store)
        gc.delete(store, gc.garbage(store, keep=1, grace_seconds=0))
        rounds += 1
        time.sleep(0.3)
    return f"{rounds} collections with no grace period; {trial.finish(process)}"


CASES = {case.__name__: case for case in (two_at_once, gc_beside, restarted_prefect, full_disk, outage)}


@contextlib.contextmanager
def prepared(steps: int) -> Iterator[tuple[Path, servers.Server]]:
    with (
        tempfile.TemporaryDirectory() as scratch,
        servers.prefect_server(Path(scratch, "prefect")) as prefect,
    ):
        os.environ.update(PREFECT_API_URL=prefect.url, PREFECT_HOME=f"{scratch}/home", OMP_NUM_THREADS="1")
        os.environ.update(XDG_CACHE_HOME=f"{scratch}/cache", AWS_EC2_METADATA_DISABLED="true")
        subject.write_pictures(Path(scratch, "data"))
        Path(scratch, "recipe.toml").write_text(RECIPE.replace("STEPS", str(steps)))
        yield Path(scratch), prefect


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", default=[*CASES, "kills"])
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--steps", type=int, default=60)
    args = parser.parse_args()
    with prepared(args.steps) as (root, prefect):
        undisturbed = Trial(root, "undisturbed", prefect)
        undisturbed.finish()
        expected = undisturbed.weights()
        for name in args.cases:
            if name == "kills":
                told = kills(root, prefect, expected, args.kills)
            else:
                told = CASES[name](trial := Trial(root, name, prefect))
                trial.audit(expected)
            print(f"{name}: the same weights; {told}", flush=True)


if __name__ == "__main__":
    main()
