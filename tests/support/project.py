"""A folder with a dataset and a recipe, and ways to run it."""

import copy
import json
import shutil
import subprocess
import sys
import threading

import numpy as np
import pytest
from PIL import Image

from safelight.api import runs
from safelight.api.datasets.inspection import described, scanned
from safelight.api.values import as_json
from safelight.cli.output.answers import Answer
from safelight.configs import Stopped, load_recipe
from safelight.flows.execution import Execution
from safelight.flows.planning import plan
from safelight.models.sources import MINIATURES
from safelight.store.events import Progress, ignore
from safelight.tasks.engine.session import Session
from safelight.tasks.workers.process import WorkerFailed
from safelight.trainer.context import WorkerContext
from safelight.trainer.loaded import LoadedModels
from safelight.trainer.protocol.messages import Spent
from safelight.trainer.protocol.requests import REQUESTS, Job, TrainRequest
from safelight.trainer.timeline import reassign


def ask(url, path, body=None):
    """Of a Prefect server's API, which answers 503 to what a client should try again."""
    import urllib3  # it comes with Prefect, which the GPU tests do without

    retries = urllib3.Retry(5, status_forcelist=[503], allowed_methods=None, backoff_factor=0.2)
    response = urllib3.request("GET" if body is None else "POST", f"{url}/{path}", json=body, retries=retries)
    assert response.status < 400, response.data
    return json.loads(response.data or "null")


def daily(cases, *names):
    """The cases as parameters, of which all but the named ones are left to `make test-all`."""
    return [
        pytest.param(
            *(c if isinstance(c, tuple) else [c]),
            marks=() if getattr(c, "stem", c) in names else pytest.mark.thorough,
        )
        for c in cases
    ]


def answer_of(command, *arguments):
    """What a function of `cli.commands` would print with `--json`."""
    command(*arguments, answer := Answer())
    return answer.fields


def on_progress(callback):
    """A listener that calls back with the stage and the count."""
    return lambda event: isinstance(event, Progress) and callback(event.stage, event.done)


def interrupt_at(stage, done):
    def interrupt(*progress):
        if progress == (stage, done):
            raise KeyboardInterrupt

    return on_progress(interrupt)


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
    """Runs the worker's requests here, which spares each test the seconds that importing torch takes."""

    def __init__(self, stop_at=None):
        self.stop_at, self.loaded, self.stop = stop_at, LoadedModels(), threading.Event()

    def call(self, request, job, listener):
        from safelight.trainer.device import is_out_of_memory, may_come_from_gpu
        from safelight.trainer.worker.handlers import handle

        stop, spent = self.stop, {}

        def send(event):
            if (
                isinstance(request, TrainRequest)
                and isinstance(event, Progress)
                and event.done == self.stop_at
            ):
                stop.set()
            spent.update(event.seconds if isinstance(event, Spent) else {})
            listener(event)

        request = REQUESTS.load(json.loads(json.dumps(REQUESTS.dump(request))))
        context = WorkerContext(Job.model_validate_json(job.model_dump_json()), send, stop, self.loaded)
        adapter = request.reply_adapter
        try:
            reply = handle(context, request)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            reply = WorkerFailed(str(error), out_of_memory=True, maybe_gpu=may_come_from_gpu(error))
        if isinstance(reply, WorkerFailed):  # as with a process: out here, nothing of it holds any memory
            del context
            self.close()
            raise reply
        reassign(spent)
        return adapter.validate_json(adapter.dump_json(reply))

    def close(self):
        self.loaded.gpu.release()
        self.loaded = LoadedModels()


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
    def __init__(self, root, worker=None):
        self.worker, self.overrides = worker, []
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

    def add_references(self, folder="before", seed=200, size=None):
        for index, path in enumerate(sorted(self.data.glob("*.png"))):
            self.add_image(f"../{folder}/{path.name}", seed + index, size=size or Image.open(path).size)
        self.set(dataset={"references": [*self.settings["datasets"][0].get("references", ()), folder]})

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

    def open(self, planning=False, listener=ignore, stop_at=None, **changes):
        session = Session(load_recipe(self.write(**changes), self.overrides), listener, planning=planning)
        session.worker = self.worker() if self.worker else InProcess(stop_at)
        return session

    def run(self, until=None, only=None, force=(), **changes):
        self.execution = Execution(self.open(**changes), until, only, force)
        self.outcome = self.execution.outcome
        return Stages(self.execution.run())

    def stop_at(self, step, **changes):
        """Run it, and ask for a stop once that step is done. Returns the run."""

        def listener(event):
            if event.kind == "step" and event.step == step:
                self.execution._session.worker.stop.set()

        with pytest.raises(Stopped):
            self.run(listener=listener, **changes)
        return runs(self.root / "recipe.toml")[0]

    @property
    def last(self):
        """A context that sees all the results of the last run."""
        return self.execution.context().with_weights()

    def plan(self, **changes):
        return Stages(plan(self.open(planning=True, **changes)))

    def scanned(self, **changes):
        return scanned(self.open(planning=True, **changes))[1]

    def inspect(self, previews=False, **changes):
        folder = self.root / "previews" if previews else None
        return as_json(described(*scanned(self.open(planning=True, **changes)), folder))

    def captions(self, **changes):
        return {item["path"]: item["caption"] for item in self.inspect(**changes)["items"]}

    def problems(self, **changes):
        return {problem["path"]: problem["message"] for problem in self.inspect(**changes)["problems"]}

    def previews(self, role="preview", **changes):
        items = self.inspect(previews=True, **changes)["items"]
        return {item["path"]: np.array(Image.open(item[role])).astype(int) for item in items}

    def context(self):
        return WorkerContext(self.last.job())

    def family(self):
        import torch

        from safelight.trainer.families import family_of

        return family_of(self.last.model, self.last.recipe, torch.device("cpu"))

    def batches(self, steps=6):
        """What the trainer of the last run is fed."""
        import torch

        from safelight.trainer.families import family_of
        from safelight.trainer.loading.collator import Collator

        context = self.context()
        collator = Collator(context, family_of(context.model, context.recipe, torch.device("cpu")))
        return [collator.batch(collator.samples(context.dataset.order[index])) for index in range(steps)]

    def train_step(self):
        """That of the last run, at its start, and what it is shown."""
        from safelight.trainer.device import Runtime
        from safelight.trainer.families import family_of
        from safelight.trainer.loading.collator import Collator
        from safelight.trainer.loading.step_loader import StepLoader
        from safelight.trainer.step import TrainStep

        context = self.context()
        runtime = Runtime.of(context.recipe, context.model)
        family = family_of(context.model, context.recipe, runtime.device)
        step_loader = StepLoader(context, Collator(context, family), runtime, slice(None))
        return TrainStep(context, family, runtime), step_loader

    def checkpoint(self, index=-1):
        return self.last.store.required(self.last.result("train").info["checkpoints"][index]["manifest"])

    def weights(self, index=-1):
        from safelight.trainer.checkpoint_shards import read_tensors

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


def cached_entries(project, store):
    from safetensors.torch import load_file

    return {
        name: t
        for pack in (project.root / store).glob("packs/*/*/*.safetensors")
        for name, t in load_file(pack).items()
    }
