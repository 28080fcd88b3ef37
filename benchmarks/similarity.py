"""The subject model's mean similarity within and between folders of photos, to give its scores a scale.

python benchmarks/similarity.py photos/dog photos/teapot
"""

from __future__ import annotations

import argparse
import itertools
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from safelight.configs.quality import Evaluate
from safelight.data.images import decode_image
from safelight.data.readers.source import is_image
from safelight.models.scorers import find_scorer
from safelight.store.results import Store
from safelight.trainer.encoding.embedder import Embedder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--model", default=Evaluate().subject_model)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        scorer = find_scorer(args.model, "--model", Store(scratch).digests, mock.Mock())  # a silent download
    if scorer.missing:
        raise SystemExit(scorer.missing)
    embedder = Embedder(scorer.folder, torch.device("cpu"))
    vectors = {
        folder.name: np.stack(
            [
                embedder.images([decode_image(path.read_bytes(), "#ffffff")])[0]
                for path in folder.iterdir()
                if is_image(path.name)
            ]
        )
        for folder in args.folders
    }
    for first, second in itertools.combinations_with_replacement(vectors, 2):
        cosines = vectors[first] @ vectors[second].T
        pairs = cosines[np.triu_indices(len(cosines), 1)] if first == second else cosines
        print(f"{first} and {second}: {pairs.mean():.3f}")


if __name__ == "__main__":
    main()
