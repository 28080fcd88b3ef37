"""A folder with a dataset and a recipe, and ways to run it."""

import copy
import importlib
import json
import shutil
import subprocess
import sys
import threading
import urllib.request

import numpy as np
from PIL import Image

from safelight.configs import load_recipe
from safelight.data.models.sources import MINIATURES
from safelight.tasks.inspection import inspect
from safelight.tasks.outcomes import Observer
from safelight.tasks.pipeline import execute
from safelight.tasks.planning import plan
from safelight.tasks.run import Run
from safelight.trainer.job import Job, Workspace


def ask(url, path, body=None):
    """Of a Prefect server's API."""
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(f"{url}/{path}", data, {"Content-Type": "application/json"})
    with urllib.request.urlopen(request) as response:
        return json.loads(response.read() or "null")


def picture(seed, size=(64, 64)):
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def merged(base, changes):
    result = copy.deepcopy(base)
    for name, value in changes.items():
        both_tables = isinstance(value, dict) and isinstance(result.get(name), dict)
        result[name] = merged(result[name], value) if both_tables else value
    return {name: value for name, value in result.items() if value is not None}


def toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name} = {toml(item)}" for name, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(toml, value)) + "]"
    return json.dumps(value, ensure_ascii=False, default=str)


class InProcess:
    """Runs the child's jobs here, which spares each test the seconds that importing torch takes."""

    def __init__(self, stop_at=None):
        self.stop_at = stop_at

    def call(self, function, job, arguments, listener):
        module, name = function.split(".")
        stop = threading.Event()

        def send(message):
            if function == "loop.train" and "progress" in message and message["progress"][0] == self.stop_at:
                stop.set()
            listener(message)

        workspace = Workspace(Job.model_validate_json(job.model_dump_json()), send, stop)
        answer = getattr(importlib.import_module(f"safelight.trainer.{module}"), name)(workspace, **arguments)
        return json.loads(json.dumps(answer))

    def close(self):
        pass


class Stages(dict):
    """The reports of a run, by stage."""

    def __init__(self, outcome):
        super().__init__((report.name, report) for report in outcome.stages)
        self.outcome, self.exports, self.notes = outcome, outcome.exports, "\n".join(outcome.notes)

    def having(self, state):
        return [name for name, report in self.items() if report.state == state]

    def counts(self, name):
        return self[name].computed, self[name].reused


class Project:
    def __init__(self, root):
        self.root, self.data, self.store = root, root / "data", root / ".safelight"
        self.data.mkdir(parents=True)
        self.settings = {
            "name": "test",
            "model": {"source": "miniature:sdxl"},
            "datasets": [{"path": "data"}],
            "buckets": {"resolution": 64, "step": 32},
            "train": {"steps": 2, "learning_rate": 1e-3, "device": "cpu"},
            "evaluate": {"prompts": [], "steps": 2, "seeds": [0], "subject_model": "", "prompt_model": ""},
            "validation": {"repeats": 1},
            "check": {"items": 2, "gate": False},
        }

    def add_image(self, name, seed, caption=None, size=(64, 64)):
        path = self.data / name
        path.parent.mkdir(parents=True, exist_ok=True)
        picture(seed, size).save(path)
        if caption is not None:
            path.with_suffix(".txt").write_text(caption, "utf-8")
        return path

    def add_images(self, count):
        for index in range(count):
            self.add_image(f"{index:02d}.png", index, f"a red star, number {index}")

    def add_controls(self, seed=100):
        for index, path in enumerate(sorted(self.data.glob("*.png"))):
            self.add_image(f"../control/{path.name}", seed + index, size=Image.open(path).size)
        self.set(dataset={"control": "control"})

    def own_model(self, name=None):
        name = name or self.settings["model"]["source"].removeprefix("miniature:")
        folder = shutil.copytree(MINIATURES / name, self.root / "model")
        self.set(model={"source": "model"})
        return folder

    def _with(self, changes):
        changes = dict(changes)
        if dataset := changes.pop("dataset", None):
            changes["datasets"] = [merged(self.settings["datasets"][0], dataset)]
        return merged(self.settings, changes)

    def set(self, **changes):
        self.settings = self._with(changes)

    def write(self, **changes):
        path = self.root / "recipe.toml"
        lines = [f"{name} = {toml(value)}\n" for name, value in self._with(changes).items()]
        path.write_text("".join(lines), "utf-8")
        return path

    def open(self, planning=False, observer=None, stop_at=None, **changes):
        self.last = Run(load_recipe(self.write(**changes)), observer or Observer(), planning=planning)
        self.last.child = InProcess(stop_at)
        return self.last

    def run(self, until=None, only=None, force=(), **changes):
        return Stages(execute(self.open(**changes), until=until, only=only, force=force))

    def plan(self, **changes):
        return Stages(plan(self.open(planning=True, **changes)))

    def inspect(self, previews=False, **changes):
        return inspect(self.open(planning=True, **changes), self.root / "previews" if previews else None)

    def captions(self, **changes):
        return {item["path"]: item["caption"] for item in self.inspect(**changes)["items"]}

    def problems(self, **changes):
        return {problem["path"]: problem["message"] for problem in self.inspect(**changes)["problems"]}

    def previews(self, role="preview", **changes):
        items = self.inspect(previews=True, **changes)["items"]
        return {item["path"]: np.array(Image.open(item[role])).astype(int) for item in items}

    def workspace(self):
        return Workspace(self.last.job())

    def batches(self, steps=6):
        """What the trainer of the last run is fed."""
        import torch

        from safelight.trainer.batches import Loader
        from safelight.trainer.families import family_of

        workspace = self.workspace()
        loader = Loader(workspace, family_of(workspace.model, workspace.recipe, torch.device("cpu")))
        return [loader.batch(loader.views(workspace.corpus.order[index])) for index in range(steps)]

    def learner(self):
        """That of the last run, at its start, and what it is shown."""
        from safelight.trainer.batches import Loader
        from safelight.trainer.families import family_of
        from safelight.trainer.learner import Learner
        from safelight.trainer.runtime import Runtime
        from safelight.trainer.syllabus import Syllabus

        workspace = self.workspace()
        runtime = Runtime.of(workspace.recipe)
        family = family_of(workspace.model, workspace.recipe, runtime.device)
        syllabus = Syllabus(workspace, Loader(workspace, family), runtime, slice(None))
        return Learner(workspace, family, runtime), syllabus

    def checkpoint(self, index=-1):
        return self.last.store.required(self.last.results["train"].info["checkpoints"][index]["manifest"])

    def weights(self, index=-1):
        from safelight.trainer.checkpoints import read_tensors

        return read_tensors(self.last.store, self.checkpoint(index))

    def metrics(self, name="loss"):
        return self.last.store.table(self.checkpoint(), "metrics.arrow")[name].to_pylist()

    def packs(self, kind):
        return sorted(self.store.glob(f"packs/{kind}/*/*.safetensors"))

    def command(self, *arguments):
        return [sys.executable, "-P", "-m", "safelight.cli", *map(str, arguments)]

    def cli(self, *arguments, status=0, **options):
        command = self.command(*arguments)
        done = subprocess.run(command, capture_output=True, text=True, cwd=self.root, **options)
        assert done.returncode == status, done.stdout + done.stderr
        assert "Traceback" not in done.stderr
        return done

    def json(self, *arguments, **options):
        return json.loads(self.cli(*arguments, "--json", **options).stdout)


def same(first, second):
    """Whether two dictionaries of tensors, or lists of them, are equal bit for bit."""
    if isinstance(first, list):
        return len(first) == len(second) and all(map(same, first, second))
    return first.keys() == second.keys() and all(first[name].equal(second[name]) for name in first)


def flip_byte(path, position=-1):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)
