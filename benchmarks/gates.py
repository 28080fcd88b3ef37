"""Does the learning gate pass good runs and fail bad ones, whatever the seed?

python benchmarks/gates.py [--seeds 5] [--steps 150]
"""

from __future__ import annotations

import argparse
import re
import tempfile
from pathlib import Path
from typing import Any

from safelight.configs import GateFailed, load_recipe
from safelight.demo import subject
from safelight.flows.execution import Execution
from safelight.tasks.engine.session import Session


def cases(folder: Path, pairs: int) -> dict[str, tuple[bool, dict[str, Any], float]]:
    """Whether each should pass, its dataset and method, and its learning rate."""
    subject.write_pictures(folder / "stars")
    subject.write_silhouette_pairs(folder / "scenes", folder / "paired", pairs)
    subject.write_silhouette_pairs(folder / "scenes", folder / "shuffled", pairs, shuffled=True)
    lora = {"datasets": [{"path": folder / "stars"}], "method": {"rank": 8}}

    def lllite(controls: str) -> dict[str, Any]:
        return {
            "datasets": [{"path": folder / "scenes", "control": folder / controls}],
            "method": {"kind": "lllite"},
        }

    return {
        "LLLite, paired": (True, lllite("paired"), 2e-3),
        "LLLite, shuffled": (False, lllite("shuffled"), 2e-3),
        "LoRA at 2e-3": (True, lora, 2e-3),
        "LoRA at 1e-12": (False, lora, 1e-12),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--pairs", type=int, default=256, help="of images and controls, for LLLite")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder, wrong = Path(scratch), 0
        table = cases(folder, args.pairs)
        for seed, name in ((seed, name) for seed in range(args.seeds) for name in table):
            is_good, settings, rate = table[name]
            batch = 8 if "LLLite" in name else 4
            train = {
                "steps": args.steps,
                "batch_size": batch,
                "learning_rate": rate,
                "warmup": 10,
                "keep_checkpoints": 1,
            }
            recipe = {
                "model": {"source": "miniature:sdxl"},
                "seed": seed,
                "train": train,
                "store": folder / "store",
                "export": {"to": folder / "out"},
                "evaluate": {"prompts": []},
                **settings,
            }
            run = Execution(Session(load_recipe(recipe)), until="evaluate")
            try:
                passed = bool(run.run())
            except GateFailed:
                passed = False
            wrong += passed != is_good
            warned = re.search(r"At step (\d+)", " ".join(run.outcome.notes))
            told = ". ".join(run.outcome.evaluation.message.split(". ")[:2])
            ending = "passed" if passed else "failed"
            step = warned[1] if warned else "-"
            print(f"seed {seed}  {name:17} {ending}  warned at {step:>4}  {told}", flush=True)
    print(f"{wrong} of {args.seeds * len(table)} judged wrongly")


if __name__ == "__main__":
    main()
