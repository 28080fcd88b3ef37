"""Safelight beside kohya's sd-scripts: each side's own command, on the same files and settings.

    python benchmarks/race.py CHECKOUT sd15 anima job [--python CHECKOUT/venv/bin/python] [--device cuda]

sd15, anima  The time from the command to the first step, a step's time, and the peak memory.
job          A whole SD1.5 job of 100 steps, ours with its checks and export. Neither side samples.
lokr         Safelight's SD1.5 step with a LoKr, against its own with a LoRA.

A shared host's speed drifts by a tenth within minutes, so the sides take turns step by step. One process can
also be quicker than another throughout, so there are several pairs. Each starts with empty caches.
It needs Linux, and for two of Anima on the CPU 26 GB of memory; with --apart one side runs at a time.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import json
import os
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from multiprocessing.connection import Connection
from pathlib import Path

import psutil
import speed
import tomlkit
from race_models import write_model

_PHOTOS, _RANK, _RATE, _CAPTION, _ENDLESS = 5, 16, 1e-4, "a photo of a sks dog", 1000
_MODELS = {"sd15": "sd15", "anima": "anima", "job": "sd15", "lokr": "sd15"}
_SITE = str(Path(__file__).with_name("race_site").absolute())


def _photos(folder: Path, side: int) -> Path:
    """In a folder whose name gives sd-scripts the repeats. Each side gets its own."""
    speed.write_photos(folder, [(side, side)] * _PHOTOS)
    (folder / "data").mkdir()
    photos = (folder / "photos").rename(folder / "data/1_dog")
    for number, photo in enumerate(sorted(photos.iterdir())):
        photo.with_suffix(".txt").write_text(f"{_CAPTION}, {number}")
    return photos


def our_command(
    name: str, folder: Path, steps: int, args: argparse.Namespace, kind: str = "lora"
) -> list[str]:
    recipe = {
        "model": json.loads((args.models / name / "model.json").read_text()),
        "datasets": [{"path": str(_photos(folder, args.side))}],
        "buckets": {"resolution": args.side},
        "method": {"rank": _RANK} if kind == "lora" else {"kind": kind},
        "train": {"steps": steps, "save_every": steps, "learning_rate": _RATE, "device": args.device},
        "check": {"gate": False},  # random weights learn nothing
        "validation": {"repeats": 2},  # as `init` has it, and `adaptive` too
        "evaluate": {"subject_model": "", "prompt_model": "", "prompts": [], "adaptive": True},
        "export": {"formats": ["kohya"]},
    }
    (folder / "recipe.toml").write_text(tomlkit.dumps(recipe))
    return [sys.executable, "-P", "-m", "safelight.cli", "run", str(folder / "recipe.toml")]


def their_command(name: str, folder: Path, steps: int, args: argparse.Namespace) -> list[str]:
    model, precision = json.loads((args.models / name / "model.json").read_text()), "no"
    options: dict[str, object] = {
        "pretrained_model_name_or_path": model["source"],
        "train_data_dir": _photos(folder, args.side).parent,
        "caption_extension": ".txt",
        "resolution": args.side,
        "network_dim": _RANK,
        "network_alpha": _RANK,
        "max_train_steps": steps,
        "learning_rate": _RATE,
        "output_dir": folder / "out",
        "max_data_loader_n_workers": 0,  # with cached latents, workers only cost time and memory
    }
    flags = ["network_train_unet_only", "cache_latents", "sdpa"]
    if args.device == "cuda":
        precision, flags = "bf16", [*flags, "highvram"]
    if name == "anima":
        script, flags = "anima_train_network.py", [*flags, "cache_text_encoder_outputs"]
        options |= {"network_module": "networks.lora_anima", "qwen3": model["text_encoders"][0]}
        options |= {"vae": model["vae"], "attn_mode": "torch"}
    else:
        script = "train_network.py"
        options |= {"network_module": "networks.lora", "tokenizer_cache_dir": args.models / name}
    launch = ["-m", "accelerate.commands.launch", f"--num_cpu_threads_per_process={args.threads}"]
    given = [f"--{option}={value}" for option, value in (options | {"mixed_precision": precision}).items()]
    return [str(args.python), *launch, str(args.checkout / script), *given, *(f"--{flag}" for flag in flags)]


class Trainer:
    """A running command, which waits after each of its steps."""

    def __init__(self, command: Sequence[str], folder: Path, args: argparse.Namespace) -> None:
        """It returns once the first step is done."""
        env = os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, [_SITE, os.environ.get("PYTHONPATH")])),
            "RACE_SOCKET": str(folder / "socket"),
            "OMP_NUM_THREADS": str(args.threads),
            "PREFECT_HOME": str(args.models / "prefect"),
            "XDG_CACHE_HOME": str(folder / "cache"),
            "HF_HUB_OFFLINE": "1",
            "PYTHONDONTWRITEBYTECODE": "",
        }
        if args.device == "cpu":
            env["CUDA_VISIBLE_DEVICES"] = ""
        self._log, self.peak_ram, self.peak_vram = folder / "log", 0, 0
        with socket.create_server(env["RACE_SOCKET"], family=socket.AF_UNIX) as server:
            began = time.perf_counter()
            with self._log.open("wb") as log:
                self._process = psutil.Popen(
                    command, env=env, stdout=log, stderr=subprocess.STDOUT, start_new_session=True
                )
            threading.Thread(target=self._watch_memory, daemon=True).start()
            server.settimeout(1)
            while not hasattr(self, "_connection"):
                self._fail_if(self._process.poll() is not None)
                with contextlib.suppress(TimeoutError):
                    self._connection = Connection(server.accept()[0].detach())
        self._connection.recv()
        self.seconds = self.first_step = time.perf_counter() - began
        """Without those that it has waited."""

    def _fail_if(self, has_failed: bool) -> None:
        if has_failed:
            sys.exit(f"{self._process.args[0]} failed:\n{self._log.read_text()[-3000:]}")

    def _watch_memory(self) -> None:
        """The summed resident size of its processes."""
        while self._process.poll() is None:
            with contextlib.suppress(psutil.Error):
                processes = [self._process, *self._process.children(recursive=True)]
                self.peak_ram = max(self.peak_ram, sum(each.memory_info().rss for each in processes))
            time.sleep(0.2)

    def step(self, order: str = "") -> float:
        began = time.perf_counter()
        self._connection.send(order)
        try:
            self.peak_vram = self._connection.recv()
        except EOFError:
            self._fail_if(True)
        self.seconds += (seconds := time.perf_counter() - began)
        return seconds

    def finish(self) -> float:
        """After its last step. Returns the seconds of the whole job."""
        began = time.perf_counter()
        self._connection.send("")
        self._fail_if(self._process.wait() != 0)
        return self.seconds + time.perf_counter() - began

    def close(self) -> None:
        with contextlib.suppress(psutil.Error):
            for process in [*self._process.children(recursive=True), self._process]:
                process.send_signal(signal.SIGKILL)
        self._process.wait()


def _timed_steps(trainers: Sequence[Trainer], count: int, order: str = "") -> list[float]:
    """Each one's median. The first step is left out, as it may have memory to allocate."""
    turns = [[trainer.step(order) for trainer in trainers] for _ in range(1 + count)][1:]
    return [statistics.median(own) for own in zip(*turns, strict=True)]


def heat(row: str, commands: Sequence, args: argparse.Namespace) -> dict[str, list[float]]:
    """Each figure, for each of the sides that run together."""
    name, steps = _MODELS[row], args.job_steps if row == "job" else _ENDLESS
    with contextlib.ExitStack() as stack:
        trainers = []
        for command in commands:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            trainers.append(Trainer(command(name, folder, steps, args), folder, args))
            stack.callback(trainers[-1].close)
        if row == "job":
            _timed_steps(trainers, steps - 2)
            figures = {"the whole job, s": [trainer.finish() for trainer in trainers]}
        else:
            figures = {"to the first step, s": [trainer.first_step for trainer in trainers]}
            figures["a step, s"] = _timed_steps(trainers, args.steps)
        figures["peak RAM, GiB"] = [trainer.peak_ram / 2**30 for trainer in trainers]
        if args.device == "cuda":
            figures["peak VRAM, GiB"] = [trainer.peak_vram / 2**30 for trainer in trainers]
        elif row == "sd15":
            figures["a step with like allocators, s"] = _timed_steps(
                trainers, args.steps, "keep freed memory"
            )
    return figures


def pair(row: str, args: argparse.Namespace) -> dict[str, list[float]]:
    sides = (
        [functools.partial(our_command, kind=row), our_command]
        if row == "lokr"
        else [our_command, their_command]
    )
    if not args.apart:
        return heat(row, sides, args)
    ours, theirs = (heat(row, [command], args) for command in sides)
    return {figure: ours[figure] + theirs[figure] for figure in ours}


def summary(pairs: Sequence[Sequence[float]]) -> str:
    """Medians. Above 1×, Safelight is ahead."""
    ours, theirs = map(statistics.median, zip(*pairs, strict=True))
    ratios = [theirs / ours for ours, theirs in pairs]
    spread = f" ({min(ratios):.2f} to {max(ratios):.2f})" if len(ratios) > 1 else ""
    return f"{ours:.2f} against {theirs:.2f}: {statistics.median(ratios):.2f}×{spread}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkout", type=Path, help="of sd-scripts")
    parser.add_argument("rows", nargs="+", choices=list(_MODELS))
    parser.add_argument("--python", type=Path, help="with its requirements; default: that of its venv")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--side", type=int, default=256)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--pairs", type=int, default=5)
    parser.add_argument("--steps", type=int, default=5, help="that are timed in each pair")
    parser.add_argument("--job-steps", type=int, default=100)
    parser.add_argument("--apart", action="store_true", help="if two do not fit in memory")
    parser.add_argument("--models", type=Path, default="build/race", help="keeps the models' files")
    parser.add_argument("--miniature", action="store_true", help="which sd-scripts cannot load")
    args = parser.parse_args()
    args.python, args.models = args.python or args.checkout / "venv/bin/python", args.models.absolute()
    for row in args.rows:
        name, found = _MODELS[row], defaultdict(list)
        if not (args.models / name / "model.json").exists():
            speed.apart(write_model, name, args.models / name, args.miniature, args.device)
        for number in range(1, 2 if row == "job" else 1 + args.pairs):
            for figure, sides in pair(row, args).items():
                found[figure].append(sides)
                print(f"  {row}, pair {number}, {figure}: {summary([sides])}", flush=True)
        for figure, pairs in found.items():
            print(f"{row}, {figure}: {summary(pairs)}", flush=True)


if __name__ == "__main__":
    main()
