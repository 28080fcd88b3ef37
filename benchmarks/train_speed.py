"""The real train stage beside the plain diffusers + PEFT loop, in one run.

    python benchmarks/train_speed.py                      # full-size SDXL with random weights; needs a GPU
    python benchmarks/train_speed.py --model miniature    # on any computer

Both sides train a rank-16 LoRA on the same layers and shapes, from cached latents and text, with AdamW and
clipping and without gradient checkpointing. Needs no Prefect.
"""

from __future__ import annotations

import argparse
import itertools
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from architectures import write_random_model
from diffusers import DDPMScheduler, UNet2DConditionModel
from peft import LoraConfig
from PIL import Image

from safelight.configs import load_recipe
from safelight.data.models.sources import MINIATURES
from safelight.tasks.pipeline import execute
from safelight.tasks.reports import Observer
from safelight.tasks.run import Run
from safelight.trainer.runtime import free_memory

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TARGETS = ["to_q", "to_k", "to_v", "to_out.0", "ff.net.0.proj", "ff.net.2", "proj_in", "proj_out"]
SIZES = {
    "sdxl": [(1024, 1024), (896, 1152), (1216, 832), (768, 1344)],
    "sd15": [(512, 512), (448, 576), (576, 448), (384, 640)],
    "miniature": [(128, 128), (96, 160), (160, 96)],
}


def median_step(ends: list[float]) -> float:
    """Of the later half, once every shape has been seen."""
    return statistics.median(np.diff(ends[len(ends) // 2 :]))


def plain_loop(model: Path, sizes: list[tuple[int, int]], batch: int, steps: int) -> float:
    dtype = torch.bfloat16 if DEVICE == "cuda" else torch.float32
    unet = (
        UNet2DConditionModel.from_pretrained(model / "unet", torch_dtype=dtype)
        .to(DEVICE)
        .requires_grad_(False)
    )
    unet.add_adapter(LoraConfig(r=16, lora_alpha=16, target_modules=TARGETS))
    trained = [parameter for parameter in unet.parameters() if parameter.requires_grad]
    for parameter in trained:
        parameter.data = parameter.data.float()
    optimizer, scheduler = (
        torch.optim.AdamW(trained, 1e-4, fused=True),
        DDPMScheduler.from_pretrained(model / "scheduler"),
    )
    text, added = torch.randn(batch, 77, unet.config.cross_attention_dim, device=DEVICE), None
    if unet.config.addition_embed_type:
        pooled = unet.config.projection_class_embeddings_input_dim - 6 * unet.config.addition_time_embed_dim
        added = {
            "text_embeds": torch.randn(batch, pooled, device=DEVICE),
            "time_ids": torch.ones(batch, 6, device=DEVICE),
        }
    ends = []
    for width, height in itertools.islice(itertools.cycle(sizes), steps):
        latents, noise = torch.randn(2, batch, 4, height // 8, width // 8, device=DEVICE)
        timesteps = torch.randint(1000, (batch,), device=DEVICE)
        with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
            noisy = scheduler.add_noise(latents, noise, timesteps)
            predicted = unet(noisy, timesteps, text, added_cond_kwargs=added).sample
        loss = torch.nn.functional.mse_loss(predicted.float(), noise)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        ends.append(time.perf_counter())
    return median_step(ends)


class StepTimes(Observer):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def progress(self, stage: str, done: int, total: int, detail: str = "") -> None:
        if stage == "train" and done:
            self.ends.append(time.perf_counter())

    def note(self, stage: str, message: str) -> None:
        print(f"{stage}: {message}")


def train_stage(
    folder: Path, model: Path, sizes: list[tuple[int, int]], batch: int, steps: int
) -> tuple[float, str]:
    rng = np.random.default_rng(0)
    (folder / "data").mkdir()
    for index, size in enumerate(sizes * batch):
        Image.fromarray(rng.integers(0, 256, (8, 8, 3), np.uint8)).resize(size).save(
            folder / f"data/{index}.jpg"
        )
    recipe = {
        "store": folder / "store",
        "model": {"source": model},
        "datasets": [{"path": folder / "data", "caption": "a photo"}],
        "train": {"steps": steps, "batch_size": batch, "gradient_checkpointing": False, "save_every": steps},
        "export": {"to": folder / "out"},
    }
    times = StepTimes()
    outcome = execute(Run(load_recipe(recipe), times), until="train")
    report = next(stage for stage in outcome.stages if stage.name == "train")
    return median_step(
        times.ends
    ), f"{report.details['executor']}; {report.seconds:.0f} s for the whole stage"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", choices=SIZES, default="sdxl")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--steps", type=int, default=60)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder, sizes, model = Path(scratch), SIZES[args.model], MINIATURES / "sdxl"
        if args.model != "miniature":
            write_random_model(args.model, model := folder / "model", DEVICE)
            free_memory()
        ours, remark = train_stage(folder, model, sizes, args.batch, args.steps)
        plain = plain_loop(model, sizes, args.batch, args.steps)
    hardware = torch.cuda.get_device_name() if DEVICE == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    print(f"{args.model}, batch {args.batch}, {len(sizes)} buckets; {hardware}; torch {torch.__version__}")
    print(f"plain loop   {plain * 1e3:8.1f} ms a step")
    print(f"train stage  {ours * 1e3:8.1f} ms a step ({remark})")
    print(f"ratio        {plain / ours:8.2f}")


if __name__ == "__main__":
    main()
