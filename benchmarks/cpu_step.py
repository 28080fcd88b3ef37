"""A LoRA step of full-size SD1.5 at 256² on the CPU, against the plain diffusers + PEFT loop.

    OMP_NUM_THREADS=1 python benchmarks/cpu_step.py [--rounds 5] [--steps 8]

A shared host's speed drifts by a tenth within minutes, so the sides take turns step by step. One process can
also be quicker than another throughout, so each round has a new pair. It needs 12 GB of memory.
"""

from __future__ import annotations

import argparse
import multiprocessing
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import _support  # noqa: F401
import baselines
import speed
from architectures import write_random_model
from torch.optim.optimizer import register_optimizer_step_post_hook

from safelight.configs import load_recipe
from safelight.flows.execution import Execution
from safelight.models.sources import MINIATURES
from safelight.tasks.engine.session import Session
from safelight.tasks.workers.process import WorkerProcess
from safelight.trainer.context import WorkerContext
from safelight.trainer.loaded import LoadedModels
from safelight.trainer.worker.handlers import handle

_SIDE, _ENDLESS, _WARM_UP = 256, 1000, 2


class _InProcess(WorkerProcess):
    """So that the optimizer's hook sees the train stage."""

    def call(self, request: Any, job: Any, listener: Any) -> Any:
        return handle(WorkerContext(job, listener, threading.Event(), LoadedModels()), request)


def ours(model: Path, folder: Path) -> None:
    speed.write_photos(folder, [(_SIDE, _SIDE)])
    recipe = {
        "store": folder / "store",
        "model": {"source": model},
        "datasets": [{"path": folder / "photos", "caption": "a photo"}],
        "buckets": {"resolution": _SIDE},
        "train": {"steps": _ENDLESS, "save_every": _ENDLESS, "device": "cpu"},
        "check": {"gate": False},  # random weights learn nothing
        "validation": {"repeats": 1},
        "evaluate": {"subject_model": "", "prompt_model": "", "prompts": []},
        "export": {"to": folder / "out"},
    }
    session = Session(load_recipe(recipe))
    session.worker = _InProcess()
    Execution(session, "train").run()


def plain(model: Path, _: Path) -> None:
    baselines.unet_step(model, "lora", [(_SIDE, _SIDE)], 1, _ENDLESS)


def _in_turns(train: Callable[[Path, Path], None], model: Path, folder: Path, pipe: Connection) -> None:
    def wait(*_: object) -> None:
        pipe.send(None)
        if not pipe.recv():
            sys.exit()

    register_optimizer_step_post_hook(wait)
    train(model, folder)


def one_round(model: Path, folder: Path, steps: int) -> list[float]:
    """Each side's median step, in seconds."""
    context, pipes, processes = multiprocessing.get_context("spawn"), [], []
    for train in (ours, plain):
        pipe, other_end = context.Pipe()
        processes.append(context.Process(target=_in_turns, args=(train, model, folder, other_end)))
        processes[-1].start()
        other_end.close()
        pipe.recv()
        pipes.append(pipe)

    def step(pipe: Connection) -> float:
        began = time.perf_counter()
        pipe.send(True)
        pipe.recv()
        return time.perf_counter() - began

    turns = [list(map(step, pipes)) for _ in range(_WARM_UP + steps)][_WARM_UP:]
    for pipe, process in zip(pipes, processes, strict=True):
        pipe.send(False)
        process.join()
    return [statistics.median(side) for side in zip(*turns, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--miniature", action="store_true")
    args, rounds = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as scratch:
        model = MINIATURES / "sd15" if args.miniature else Path(scratch, "model")
        if not args.miniature:
            speed.apart(write_random_model, "sd15", model, "cpu", ["unet", "text_encoder"])
        for number in range(args.rounds):
            (folder := Path(scratch, str(number))).mkdir()
            rounds.append(one_round(model, folder, args.steps))
            print(f"round {number + 1}: {speed.compared(*rounds[-1], 'a step')}", flush=True)
    means = (statistics.mean(side) for side in zip(*rounds, strict=True))
    print(f"mean: {speed.compared(*means, 'a step')}")


if __name__ == "__main__":
    main()
