"""How many images a second one loader thread makes ready, at the sizes of SDXL at 1024². Needs no GPU.

    python benchmarks/loader.py

That is reading and checking both caches' entries, drawing the noise, and stacking a batch. The files are in
the system's cache. The text encoders are full-size; the miniature's VAE gives latents of the real shape.
"""

from __future__ import annotations

import argparse
import tempfile
import time
from pathlib import Path

import _support  # noqa: F401
import torch
from architectures import write_random_model
from speed import write_photos

from safelight.configs import load_recipe
from safelight.flows.execution import Execution
from safelight.models.sources import MINIATURES
from safelight.tasks.engine.session import Session
from safelight.trainer.context import WorkerContext
from safelight.trainer.device import Runtime
from safelight.trainer.families import family_of
from safelight.trainer.loading.collator import Collator
from safelight.trainer.loading.step_loader import StepLoader
from safelight.trainer.schedule import phases

IMAGES, STEPS = 8, 300


def images_a_second(folder: Path, model: Path, side: int, batch: int) -> float:
    recipe = {
        "store": folder / "store",
        "model": {"source": model},
        "datasets": [{"path": folder / "photos", "caption": "a photo"}],
        "buckets": {"resolution": side},
        "train": {"batch_size": batch},
        "export": {"to": folder / "out"},
    }
    (execution := Execution(Session(load_recipe(recipe)), until="text")).run()
    run = execution.context().with_weights()
    context, runtime = WorkerContext(run.job()), Runtime.of(run.recipe, run.model)
    collator = Collator(context, family_of(run.model, run.recipe, runtime.device))
    step_loader, (phase,) = StepLoader(context, collator, runtime, slice(None)), phases(run.recipe, STEPS)
    began = time.perf_counter()
    micro_batches = (
        micro_batch for step in range(1, STEPS + 1) for micro_batch in step_loader.micro_batches(phase, step)
    )
    return sum(len(micro_batch.batch["latents"]) for micro_batch in micro_batches) / (
        time.perf_counter() - began
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--miniature", action="store_true", help="with its text encoders too, at 64²")
    is_miniature = parser.parse_args().miniature
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        model, side = (MINIATURES / "sdxl", 64) if is_miniature else (folder / "model", 1024)
        if not is_miniature:
            write_random_model("sdxl", model, "cpu", ["text_encoder", "text_encoder_2"])
        write_photos(folder, [(side, side)] * IMAGES)
        torch.set_num_threads(1)
        for batch in (1, 4):
            print(f"batch {batch}: {images_a_second(folder, model, side, batch):.0f} images a second")
        for cache, entries in (("latents", IMAGES), ("text", 2)):  # the caption, and the empty one
            size = sum(path.stat().st_size for path in folder.glob(f"store/packs/{cache}/*/*.safetensors"))
            print(f"{cache}: {size // entries:,} bytes an entry")


if __name__ == "__main__":
    main()
