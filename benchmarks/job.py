"""What lies around the steps of a job, on the CPU. The sides take turns, and each keeps its best round.

    python benchmarks/job.py previews log
    python benchmarks/job.py start-up passes --against OTHER/bin/safelight    # another release, installed

previews  Training with five previews, against training without plus the same samples by themselves.
log       The processor time of writing a run's events and its record, as a share of its steps' time.
start-up  From the command to the first step, with empty caches and no Prefect server running.
passes    Images through the denoiser outside the steps, and its loads, in each release's `init` recipe
          for 25 captioned photos and SDXL. The miniature stands in, with the real model's sampling steps.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from unittest import mock

from safelight.configs import load_recipe
from safelight.demo import subject
from safelight.flows.execution import Execution
from safelight.store.events import Event, Progress
from safelight.store.journal import Journal
from safelight.tasks.engine.session import Session

OURS = str(Path(sys.executable).with_name("safelight"))
# Python imports this as it starts. It goes by the libraries alone, so that it watches any release.
_WATCHER = """
import importlib.abc, importlib.util, os, sys, time

def watch(torch):
    def log(*fields):
        with open(os.environ["WATCHER_LOG"], "a") as file:
            print(*fields, file=file)

    def forward(module, inputs):
        if type(module).__name__ == "UNet2DConditionModel":
            if not hasattr(module, "is_watched"):
                module.is_watched = True
                log("loads", 1)
            log("images", 0 if torch.is_grad_enabled() else len(inputs[0]))

    from torch.optim.optimizer import register_optimizer_step_post_hook

    register_optimizer_step_post_hook(lambda *_: log("step", time.time()))
    torch.nn.modules.module.register_module_forward_pre_hook(forward)

class Finder(importlib.abc.MetaPathFinder):
    def find_spec(self, name, path, target=None):
        if name == "diffusers" and hasattr(torch := sys.modules.get("torch"), "optim"):
            sys.meta_path.remove(self)
            watch(torch)

sys.meta_path.insert(0, Finder())
"""


def _watched(program: str, folder: Path, *arguments: str) -> list[tuple[str, float]]:
    (folder / "sitecustomize.py").write_text(_WATCHER)
    with tempfile.TemporaryDirectory() as scratch:
        log = Path(scratch, "log")
        env = {**os.environ, "PYTHONPATH": str(folder), "WATCHER_LOG": str(log)}
        env["PREFECT_HOME"] = str(folder / f"prefect-{abs(hash(program))}")
        places = ["--set", f"store={scratch}/store", "--set", f"export.to={scratch}/out"]
        subprocess.run(
            [program, "run", *arguments, *places], cwd=folder, env=env, check=True, capture_output=True
        )
        return [(name, float(value)) for name, value in map(str.split, log.read_text().splitlines())]


def start_up(folder: Path, args: argparse.Namespace) -> str:
    subject.write_pictures(folder / "photos")
    recipe = 'model.source = "miniature:sdxl"\ndatasets = [{path = "photos"}]\ntrain.steps = 2\n'
    (folder / "recipe.toml").write_text(recipe)
    sides: list[tuple[str, list[float]]] = [(OURS, []), (args.against, [])]
    for program, seconds in sides * (1 + args.rounds):  # the first round makes Prefect's database
        began, events = time.time(), _watched(program, folder, "recipe.toml", "--until", "train")
        seconds.append(next(value for name, value in events if name == "step") - began)
    ours, theirs = (min(seconds[1:]) for _, seconds in sides)
    return f"{ours:.1f} s against {theirs:.1f} s: {theirs / ours:.2f}×"


def passes(folder: Path, args: argparse.Namespace) -> str:
    subject.write_pictures(folder / "photos")
    for number, image in enumerate(sorted((folder / "photos").glob("*.png"))[:5]):
        for suffix in (".png", ".txt"):
            (folder / f"photos/more-{number}{suffix}").write_bytes(
                image.with_suffix(suffix).read_bytes() + b" "
            )
    found = []
    for program, sampling_steps in ((OURS, 15), (args.against, 25)):
        recipe = f"{sampling_steps}.toml"
        command = [program, "init", "photos", "--model", "miniature:sdxl", "--out", recipe]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        real = {"train.steps": args.steps or 1000, "train.batch_size": 1, "evaluate.steps": sampling_steps}
        real |= {"evaluate.prompt_model": '""', "check.gate": "false"}
        overrides = [part for name, value in real.items() for part in ("--set", f"{name}={value}")]
        counts = Counter[str]()
        for name, value in _watched(program, folder, recipe, "--until", "evaluate", *overrides):
            counts[name] += int(value)
        found.append(counts)
    ours, theirs = found
    return (
        f"{ours['images']:,} images against {theirs['images']:,}: {ours['images'] / theirs['images']:.0%}; "
        f"{ours['loads']} loads against {theirs['loads']}"
    )


def previews(folder: Path, args: argparse.Namespace) -> str:
    subject.write_pictures(folder / "photos")
    steps = args.steps or 300

    def seconds(store: str, every: int | None) -> tuple[float, float]:
        """Those of training, and of evaluation's samples, which are of the base and five checkpoints too."""
        recipe = {
            "store": folder / store,
            "model": {"source": "miniature:sdxl"},
            "datasets": [{"path": folder / "photos"}],
            "train": {"steps": steps, "save_every": steps // 5, "sample_every": every},
            "check": {"gate": False},
            "evaluate": {"prompts": ["a sks star"], "subject_model": "", "prompt_model": ""},
            "export": {"to": folder / "out"},
        }
        sampling: list[float] = []

        def listener(event: Event) -> None:
            if isinstance(event, Progress) and event.stage == "evaluate" and not event.detail:
                sampling.append(event.time)

        outcome = Execution(Session(load_recipe(recipe), listener), "train" if every else "evaluate").run()
        training = next(stage.seconds for stage in outcome.stages if stage.name == "train")
        return training, max(sampling, default=0) - min(sampling, default=0)

    rounds = [
        (seconds(f"with-{n}", steps // 6)[0], *seconds(f"without-{n}", None)) for n in range(args.rounds)
    ]
    both, training, sampling = map(min, zip(*rounds, strict=True))
    return f"{both:.1f} s against {training:.1f} s + {sampling:.1f} s: {both / (training + sampling):.2f}×"


def log(folder: Path, args: argparse.Namespace) -> str:
    subject.write_pictures(folder / "photos")
    recipe = {
        "store": folder / "store",
        "model": {"source": "miniature:flux"},  # the quickest steps, so the largest share
        "datasets": [{"path": folder / "photos"}],
        "train": {"steps": args.steps or 1000},
        "export": {"to": folder / "out"},
    }
    spent: list[float] = []

    def timed(method: Callable[..., None]) -> Callable[..., None]:
        def call(*arguments: object) -> None:
            began = time.thread_time()
            method(*arguments)
            spent.append(time.thread_time() - began)

        return call

    Execution(Session(load_recipe(recipe)), "text").run()
    with mock.patch.multiple(Journal, log=timed(Journal.log), _keep_up=timed(Journal._keep_up)):
        steps = Execution(Session(load_recipe(recipe)), "train").run().timeline["steps"]
    return f"{sum(spent) * 1e3:.0f} ms beside {steps:.1f} s of steps: {sum(spent) / steps:.2%}"


ROWS = {"previews": previews, "log": log, "start-up": start_up, "passes": passes}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="+", choices=ROWS)
    parser.add_argument("--against", help="the safelight program of another release")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, help="instead of each row's own number")
    args = parser.parse_args()
    if not args.against and {"start-up", "passes"} & set(args.rows):
        parser.error("start-up and passes need --against")
    for name in args.rows:
        with tempfile.TemporaryDirectory() as folder:
            print(f"{name}: {ROWS[name](Path(folder), args)}", flush=True)


if __name__ == "__main__":
    main()
