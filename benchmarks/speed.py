"""The real stages beside plain diffusers + PEFT loops, in one run. Needs no Prefect.

    python benchmarks/speed.py                   # every row, at full size with random weights; needs a GPU
    python benchmarks/speed.py sdxl latents      # some rows
    python benchmarks/speed.py --miniature       # the same on any computer, with the miniatures at 128²

Both sides of a step train the same layers on the same shapes, from cached latents and text, with AdamW and
clipping and without gradient checkpointing. Where text encoders or tokens train, the plain side is the train
stage with every shortcut off. Each side is a process of its own. The card's memory is what nvidia-smi shows
above its idle level, so nothing else may use the card meanwhile.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import _support  # noqa: F401
import baselines
import numpy as np
import torch
from architectures import ARCHITECTURES, write_random_model
from baselines import DEVICE, Size, mean_item, median_step
from PIL import Image

from safelight.configs import SafelightError, load_recipe
from safelight.flows.execution import Execution
from safelight.models.sources import MINIATURES
from safelight.store.events import Event, Note, Progress
from safelight.tasks.engine.outcomes import StageReport
from safelight.tasks.engine.session import Session
from safelight.tasks.workers.process import WorkerFailed

ASPECTS = (1, 3 / 4, 4 / 3, 2 / 3, 3 / 2, 9 / 16, 16 / 9, 5 / 12)
_AS_INIT = {"prompts": ["a photo", "a photo on a beach"], "steps": 15, "adaptive": True}
_LARGEST_MODEL = 45e9  # bytes, with room for a store
TOKEN = {"token": "<a>", "init": "star"}


@dataclasses.dataclass(frozen=True)
class Row:
    measure: Callable[[Row, Path, Path], str]
    model: str = "sdxl"
    side: int = 1024
    steps: int = 64
    rounds: int = 1
    method: dict[str, Any] = dataclasses.field(default_factory=dict)
    train: dict[str, Any] = dataclasses.field(default_factory=dict)
    target: str = ""
    """The least gain that a GPU should show, and the aim."""


class Times:
    def __init__(self) -> None:
        self.ends: dict[str, list[float]] = defaultdict(list)

    def __call__(self, event: Event) -> None:
        if isinstance(event, Progress):
            self.ends[event.stage] += [time.perf_counter()] * (event.done - len(self.ends[event.stage]))
        elif isinstance(event, Note):
            print(f"    {event.stage}: {event.message}", flush=True)


@dataclasses.dataclass
class Measured:
    stages: dict[str, StageReport]
    ends: dict[str, list[float]]
    buckets: list[Size]
    tokens: int
    seconds: float
    memory: str
    timeline: dict[str, float]


def apart(work: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(work, *arguments).result()


@contextlib.contextmanager
def card_readings() -> Iterator[list[int]]:
    """MiB in use, fifty times a second. The list fills at the end."""
    readings: list[int] = []
    if DEVICE != "cuda":
        yield readings
        return
    card = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    query = ["nvidia-smi", f"--id={card}", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    readings.append(int(subprocess.check_output(query)))
    with tempfile.TemporaryFile() as log, subprocess.Popen([*query, "--loop-ms=20"], stdout=log) as watcher:
        try:
            yield readings
        finally:
            watcher.terminate()
            watcher.wait()  # it shares the file's position, and would write over the first readings
        log.seek(0)
        readings += map(int, log.read().split())


def pipeline(row: Row, model: Path, folder: Path, until: str | None) -> Measured:
    control = {"control": folder / "photos"} if row.method.get("kind") == "lllite" else {}
    recipe = {
        "store": folder / "store",
        "model": {"source": model},
        "datasets": [{"path": folder / "photos", "caption": "a photo of <a>", **control}],
        "buckets": {"resolution": row.side},
        "method": row.method,
        "train": {"steps": row.steps, **row.train},
        "check": {"gate": False},  # random weights learn nothing
        "validation": {"repeats": 2},
        "evaluate": {"subject_model": "", "prompt_model": "", **({"prompts": []} if until else _AS_INIT)},
        "export": {"to": folder / "out", "checkpoint": "best"},
    }
    began = time.perf_counter()
    session = Session(load_recipe(recipe), times := Times())
    execution = Execution(session, until, force=["train"] if until == "train" else [])
    with card_readings() as used:
        outcome = execution.run()
    stages = {stage.name: stage for stage in outcome.stages}
    seconds = time.perf_counter() - began
    peaks = [f"{(max(used) - used[0]) / 1024:.1f} GiB of VRAM"] if used else []
    if sys.platform == "linux":
        import resource

        peaks.append(f"{resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20:.1f} GiB of the host")
    buckets = sorted(
        {
            *zip(
                *(execution.context().dataset().column(side).tolist() for side in ("width", "height")),
                strict=True,
            )
        }
    )
    tokens = session.recipe.captions.max_tokens or 0
    memory = f"peak {', '.join(peaks) or 'memory unknown'}"
    return Measured(stages, dict(times.ends), buckets, tokens, seconds, memory, outcome.timeline)


def write_photos(folder: Path, sizes: list[Size]) -> None:
    """Smooth, with grain, so that they take as long to decode as photos do."""
    rng = np.random.default_rng(0)
    (folder / "photos").mkdir()
    for index, size in enumerate(sizes):
        smooth = np.array(Image.fromarray(rng.integers(0, 240, (8, 8, 3), np.uint8)).resize(size))
        grainy = smooth + rng.integers(0, 16, smooth.shape, np.uint8)
        Image.fromarray(grainy).save(folder / f"photos/{index}.jpg", quality=92)


def write_buckets(row: Row, folder: Path) -> None:
    sizes = [(round(row.side * aspect**0.5), round(row.side / aspect**0.5)) for aspect in ASPECTS]
    write_photos(folder, sizes * row.train.get("batch_size", 1))


def training_line(found: Measured) -> str:
    details = found.stages["train"].details
    waiting = details["pace"]["waiting"] / details["pace"]["seconds"]
    optimizations = ", ".join(details["ways"]) or "eager passes"
    return f"{len(found.buckets)} buckets; {optimizations}; {waiting:.1%} waiting for data; {found.memory}"


def compared(ours: float, plain: float, unit: str) -> str:
    return f"{ours * 1e3:.1f} ms {unit} against {plain * 1e3:.1f} ms: {plain / ours:.2f}×"


def plain_step(row: Row, model: Path, folder: Path, found: Measured) -> float:
    kind = row.method.get("kind", "lora")
    shapes = found.buckets, row.train.get("batch_size", 1), row.steps
    if row.model == "flux":
        return apart(baselines.flux_step, model, found.tokens, *shapes)
    if row.model == "krea2":  # the caption's own tokens, as ours: stock pipelines pad to 512
        return apart(baselines.krea2_step, model, 32, *shapes)
    if kind == "textual_inversion" or row.method.get("text_encoders"):
        eager = dataclasses.replace(row, train={**row.train, "executor": "eager", "compile": False})
        return median_step(apart(pipeline, eager, model, folder, "train").ends["train"])
    return apart(baselines.unet_step, model, kind, *shapes)


def step(row: Row, model: Path, folder: Path) -> str:
    """A step of a run that is long enough to compile."""
    write_buckets(row, folder)
    settings = {"gradient_checkpointing": False, "compile": DEVICE == "cuda", "save_every": row.steps}
    row, ours, plain = dataclasses.replace(row, train={**settings, **row.train}), [], []
    for _ in range(row.rounds):
        found = apart(pipeline, row, model, folder, "train")
        ours.append(median_step(found.ends["train"]))
        plain.append(plain_step(row, model, folder, found))
    return f"{compared(min(ours), min(plain), 'a step')}; {training_line(found)}"


def latents(row: Row, model: Path, folder: Path) -> str:
    write_photos(folder, [(2 * row.side, 2 * row.side)] * 128)
    found = apart(pipeline, row, model, folder, "latents")
    plain = apart(baselines.encode_image, model, folder / "photos", row.side, folder)
    return f"{compared(mean_item(found.ends['latents']), plain, 'an image')}; {found.memory}"


def job(row: Row, model: Path, folder: Path) -> str:
    """Every stage, with `init`'s evaluation but no scoring model, and with nothing compiled beforehand."""
    write_buckets(row, folder)
    with mock.patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=str(folder / "compiled")):
        found = apart(pipeline, row, model, folder, None)
    parts = ", ".join(f"{name} {seconds:.0f} s" for name, seconds in found.timeline.items() if seconds >= 1)
    told = (
        f"{row.steps:,} steps in {found.seconds:.0f} s ({parts}); "
        f"{median_step(found.ends['train']) * 1e3:.1f} ms a step; {training_line(found)}"
    )
    if not row.target:
        return told
    began = (
        time.perf_counter()
    )  # the plain job caches its latents and trains; it evaluates and exports nothing
    apart(baselines.encode_image, model, folder / "photos", row.side, folder)
    step = plain_step(dataclasses.replace(row, steps=(timed := min(row.steps, 32))), model, folder, found)
    plain = time.perf_counter() - began + (row.steps - timed) * step
    return f"{plain / found.seconds:.2f}× against {plain:.0f} s, multiplied out from {timed} steps; {told}"


# The most valuable first.
ROWS = {
    "sdxl": Row(step, target="8× to 14×"),
    "whole-job": Row(job, steps=1000, target="3.5× to 5×"),
    "sdxl-batch-4": Row(step, train={"batch_size": 4}, target="3.4× to 4.7×"),
    "latents": Row(latents, target="2.5× to 5×"),
    "8-gib": Row(job, train={"memory_gib": 8}),
    "krea2-int8": Row(step, "krea2", steps=32, train={"quantize": "int8"}, target="1.4× to 2×"),
    "flux-int8": Row(step, "flux", steps=32, train={"quantize": "int8"}, target="1.4× to 2×"),
    "flux-12-gib": Row(job, "flux", steps=32, train={"memory_gib": 12, "quantize": "nf4"}),
    "krea2-16-gib": Row(job, "krea2", steps=32, train={"memory_gib": 16, "quantize": "nf4"}),
    "z-image-8-gib": Row(job, "z-image", steps=32, train={"memory_gib": 8, "quantize": "nf4"}),
    "anima-8-gib": Row(job, "anima", steps=32, train={"memory_gib": 8}),
    "6-gib": Row(job, train={"memory_gib": 6, "quantize": "int8"}),
    "krea2": Row(step, "krea2", steps=32),
    "flux": Row(step, "flux", steps=32),
    "sd15": Row(step, "sd15", 512),
    "lllite": Row(step, method={"kind": "lllite"}),
    "text-lora": Row(step, method={"text_encoders": True}),
    "inversion": Row(step, method={"kind": "textual_inversion", "tokens": [TOKEN]}),
}


def measure(name: str, models: Path, miniature: bool, steps: int | None = None, rounds: int = 1) -> str:
    """One row's result. Its full-size model is written to `models`, unless it is there already."""
    row = ROWS[name]
    row = dataclasses.replace(
        row, side=128 if miniature else row.side, steps=steps or row.steps, rounds=rounds
    )
    model = (MINIATURES if miniature else models.resolve()) / row.model
    if not model.exists():  # made aside, so that the next row does not find half of one
        models.mkdir(parents=True, exist_ok=True)
        if shutil.disk_usage(models).free < _LARGEST_MODEL:
            for other in ARCHITECTURES:
                shutil.rmtree(models / other, ignore_errors=True)
        shutil.rmtree(partial := model.with_suffix(".partial"), ignore_errors=True)
        apart(write_random_model, row.model, partial, DEVICE)
        partial.rename(model)
    with tempfile.TemporaryDirectory() as scratch:
        result = row.measure(row, model, Path(scratch))
    return f"{result}; the target is {row.target}" if row.target and not miniature else result


def hardware() -> str:
    gpu = apart(torch.cuda.get_device_name) if DEVICE == "cuda" else "no GPU"
    return f"{gpu}, {os.cpu_count()} cores, torch {torch.__version__}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="*", help=", ".join(ROWS))
    parser.add_argument("--miniature", action="store_true")
    parser.add_argument("--steps", type=int, help="instead of each row's own number")
    parser.add_argument(
        "--rounds", type=int, default=1, help="time steps by turns, and keep each side's best"
    )
    args = parser.parse_args()
    if unknown := set(args.rows) - set(ROWS):
        parser.error(f"no such row: {', '.join(sorted(unknown))}")
    if DEVICE != "cuda" and not args.miniature:
        parser.error("full-size models need a CUDA GPU; try --miniature")
    print(hardware())
    with tempfile.TemporaryDirectory() as models:
        for name in args.rows or ROWS:
            try:
                result = measure(name, Path(models), args.miniature, args.steps, args.rounds)
                print(f"{name}: {result}", flush=True)
            except (SafelightError, WorkerFailed, torch.OutOfMemoryError) as error:
                print(f"{name}: FAILED. {error}", flush=True)


if __name__ == "__main__":
    main()
