"""Does `export.checkpoint = "best"` take the checkpoint that a grader would, and is its verdict right?

python benchmarks/checkpoints.py [--seeds 6 7 8 9 10] [--folder KEPT] [--adaptive]

Each seed has a subject of its own, and trains at a rate that is too low, right and too high. The rate rises
over the whole run, so that the last kind learns before it burns. Each file of `export.also` is graded in
stock diffusers, on twenty pictures whose seeds the evaluation does not use. It downloads DINOv2.
"""

from __future__ import annotations

import argparse
import json
import tempfile
from pathlib import Path

import diffusers
import torch

from safelight.configs import load_recipe
from safelight.demo import subject, world
from safelight.flows.execution import Execution
from safelight.models.sources import MINIATURES
from safelight.tasks.engine.session import Session

RATES = {"low": 2e-4, "right": 3e-3, "high": 2e-2}
SUBJECTS = [
    ("star", "purple", "yellow"),
    ("triangle", "red", "cyan"),
    ("square", "blue", "orange"),
    ("circle", "green", "pink"),
    ("diamond", "cyan", "red"),
    ("cross", "orange", "purple"),
    # The rule was fixed on the subjects above, and is reported on these.
    ("star", "green", "red"),
    ("triangle", "yellow", "blue"),
    ("square", "pink", "green"),
    ("circle", "red", "yellow"),
    ("diamond", "purple", "cyan"),
]


def grade(file: Path, prompts: list[str], wanted: tuple[str, str, str]) -> int:
    pipe = diffusers.DiffusionPipeline.from_pretrained(MINIATURES / "sdxl", torch_dtype=torch.float32)
    pipe.load_lora_weights(str(file.parent), weight_name=file.name)
    pipe.set_progress_bar_config(disable=True)
    seeds = [torch.Generator().manual_seed(1000 + index) for index in range(len(prompts))]
    images = pipe(prompts, num_inference_steps=12, guidance_scale=2, generator=seeds).images
    return sum(
        (found.shape, found.color, found.core) == wanted and f"{found.background} background" in prompt
        for prompt, found in zip(prompts, map(subject.read_image, images), strict=True)
    )


def trial(folder: Path, seed: int, kind: str, args: argparse.Namespace) -> dict:
    wanted, name = SUBJECTS[seed % len(SUBJECTS)], f"{kind}-{seed}"
    prompt = subject.PROMPT.replace("star", wanted[0])
    subject.write_pictures(folder / f"pictures-{seed}", prompt, wanted)
    prompts = [prompt.format(background) for background in [*world.BACKGROUNDS] * 4]
    recipe = {
        "name": name,
        "seed": seed,
        "store": folder / "store",
        "model": {"source": "miniature:sdxl"},
        "datasets": [{"path": folder / f"pictures-{seed}"}],
        "method": {"rank": 8},
        "train": {
            "steps": args.steps,
            "warmup": args.steps,
            "batch_size": 4,
            "learning_rate": RATES[kind],
            "timestep_bias": 2,
        },
        "check": {"gate": False},
        "evaluate": {"prompt_model": ""},  # CLIP would have to be downloaded
        "export": {"to": folder / "out", "checkpoint": "best", "also": "all", "formats": ["kohya"]},
    }
    if args.adaptive:  # as `init` has it, for a model of 12 sampling steps
        recipe["evaluate"] |= {"adaptive": True, "steps": 7}
        recipe["validation"] = {"repeats": 2}
    outcome = Execution(Session(load_recipe(recipe))).run()
    if not (kept := folder / f"{name}.json").exists():
        files = {label[5:]: file for label, file in outcome.files.items() if label.startswith("step ")}
        kept.write_text(
            json.dumps(
                {step: grade(Path(file), prompts[: args.pictures], wanted) for step, file in files.items()}
            )
        )
    grades, evaluation = json.loads(kept.read_text()), outcome.evaluation
    found = {
        "chosen": grades[str(evaluation.checkpoint)],
        "best": max(grades.values()),
        "last": grades[str(args.steps)],
    }
    print(
        f"{name:8} {list(grades.values())!s:21} step {evaluation.checkpoint:3} {evaluation.quality}",
        flush=True,
    )
    return found | {"kind": kind, "quality": evaluation.quality}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(6, 11))
    parser.add_argument("--folder", type=Path, help="keeps the runs, so that another rule costs no training")
    parser.add_argument("--adaptive", action="store_true", help="evaluate with the fewer samples of `init`")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--pictures", type=int, default=20, help="to grade each file by")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        runs = [
            trial(args.folder or Path(scratch), seed, kind, args) for seed in args.seeds for kind in RATES
        ]
    print(f"Within 2 pictures of the best: {sum(r['best'] - r['chosen'] <= 2 for r in runs)} of {len(runs)}")
    print(f"The most that the last leads the chosen by: {max(r['last'] - r['chosen'] for r in runs)}")
    print(f"The last trails the best by 5 or more: {sum(r['best'] - r['last'] >= 5 for r in runs)}")
    print("Called good:", {k: sum(r["quality"] == "good" for r in runs if r["kind"] == k) for k in RATES})


if __name__ == "__main__":
    main()
