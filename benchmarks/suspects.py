"""Are wrong captions found, and right ones left alone?

python benchmarks/suspects.py [--seeds 0 1 2 3 4]
"""

from __future__ import annotations

import argparse
import itertools
import random
import re
import tempfile
from pathlib import Path
from types import SimpleNamespace

from safelight.configs import load_recipe
from safelight.demo import subject
from safelight.flows.execution import Execution
from safelight.tasks.engine.session import Session

SETS = {
    "colour and background": ["color", "background"],
    "colour": ["color"],
    "clean": [],
    "clean, trigger": [],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    parser.add_argument("--sets", nargs="+", choices=SETS, default=SETS)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        worker = None
        for seed, name in itertools.product(args.seeds, args.sets):
            folder = Path(scratch, f"{seed} {name}")
            wrong = subject.write_miscaptioned(folder, random.Random(seed), SETS[name])
            if "trigger" in name:
                for file in folder.glob("*.txt"):
                    file.write_text(re.sub(r"^a \w+", "a photo of a sks", file.read_text()))
            recipe = {
                "model": {"source": "miniature:sdxl"},
                "datasets": [{"path": folder}],
                "store": Path(scratch, "store"),
                "train": {"steps": 1},
                "check": {"gate": False, "items": 1},
                "evaluate": {"prompts": []},
            }
            session = Session(load_recipe(recipe))
            worker = worker or session.worker
            session.worker = SimpleNamespace(call=worker.call, close=lambda: None)  # one start for all
            found = {each.path for each in Execution(session, "evaluate").run().evaluation.suspects}
            told = f", among them {len(found & set(wrong))} of the 4 wrong ones" if SETS[name] else ""
            print(f"seed {seed}, {name}: {len(found)} suspects{told}", flush=True)
        worker.close()


if __name__ == "__main__":
    main()
