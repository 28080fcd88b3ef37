"""Random histories of commands by two recipes in one store, with the store's promises checked after each.

python benchmarks/histories.py --histories 5000 --seed 0
python benchmarks/histories.py --histories 50 --real      # with the real worker, and miniature models
python benchmarks/histories.py --plant pruning     # puts a fault back, to show that it is found
"""

from __future__ import annotations

import argparse

import _support  # noqa: F401
from store_histories import FAULTS, commands, try_histories


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--histories", type=int, default=5000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plant", choices=FAULTS)
    parser.add_argument("--real", action="store_true")
    args = parser.parse_args()
    try_histories(args.histories, args.seed, args.plant, real=args.real)
    print(f"No violation in {args.histories:,} histories of {commands.total():,} commands: {dict(commands)}")


if __name__ == "__main__":
    main()
