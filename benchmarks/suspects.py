"""Are wrong captions found, and right ones left alone?

python benchmarks/suspects.py [--seeds 0 1 2 3 4]
"""

from __future__ import annotations

import argparse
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
    with tempfile.TemporaryDirectory() as scratch:
        worker = None
        for seed, name in ((seed, name) for seed in parser.parse_args().seeds for name in SETS):
            folder = Path(scratch, f"{seed} {name}")
            wrong = subject.write_miscaptioned(folder, random.Random(seed), SETS[name])
            for file in folder.glob("*.txt") if "trigger" in name else ():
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
            told = f", among them {len(found & set(wrong))} of the 4 wrong ones" * bool(SETS[name])
            print(f"seed {seed}, {name}: {len(found)} suspects{told}", flush=True)
        worker.close()


if __name__ == "__main__":
    main()
