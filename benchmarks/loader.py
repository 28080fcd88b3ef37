"""How many images a second one loader thread makes ready, at the sizes of SDXL at 1024². Needs no GPU.

    python benchmarks/loader.py

That is reading and checking both caches' entries, drawing the noise, and stacking a batch. The files are in
the system's cache. The text encoders are full-size; the miniature's VAE gives latents of the real shape.
"""

from __future__ import annotations

import tempfile
import time
from pathlib import Path

import torch
from architectures import write_random_model
from speed import write_photos

from safelight.configs import load_recipe
from safelight.tasks.pipeline import execute
from safelight.tasks.run import Run
from safelight.trainer.batches import Loader
from safelight.trainer.families import family_of
from safelight.trainer.job import Workspace
from safelight.trainer.runtime import Runtime
from safelight.trainer.syllabus import Syllabus
from safelight.trainer.timeline import phases

IMAGES, STEPS = 8, 300


def images_a_second(folder: Path, batch: int) -> float:
    recipe = {
        "store": folder / "store",
        "model": {"source": folder / "model"},
        "datasets": [{"path": folder / "photos", "caption": "a photo"}],
        "buckets": {"resolution": 1024},
        "train": {"batch_size": batch},
        "export": {"to": folder / "out"},
    }
    execute(run := Run(load_recipe(recipe)), until="text")
    workspace, runtime = Workspace(run.job()), Runtime.of(run.recipe)
    loader = Loader(workspace, family_of(run.model, run.recipe, runtime.device))
    syllabus, (phase,) = Syllabus(workspace, loader, runtime, slice(None)), phases(run.recipe, STEPS)
    began = time.perf_counter()
    lessons = (lesson for step in range(1, STEPS + 1) for lesson in syllabus.lessons(phase, step))
    return sum(len(lesson.batch["latents"]) for lesson in lessons) / (time.perf_counter() - began)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_random_model("sdxl", folder / "model", "cpu", ["text_encoder", "text_encoder_2"])
        write_photos(folder, [(1024, 1024)] * IMAGES)
        torch.set_num_threads(1)
        for batch in (1, 4):
            print(f"batch {batch}: {images_a_second(folder, batch):.0f} images a second")
        for cache, entries in (("latents", IMAGES), ("text", 2)):  # the caption, and the empty one
            size = sum(path.stat().st_size for path in folder.glob(f"store/packs/{cache}/*/*.safetensors"))
            print(f"{cache}: {size // entries:,} bytes an entry")


if __name__ == "__main__":
    main()
