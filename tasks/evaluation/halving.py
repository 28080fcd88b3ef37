"""Successive halving: each further prompt goes to the better half of the checkpoints."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from .samples import BASE, SampleSet, label_of

Ranking = Callable[[Sequence[str]], list[str]]
"""Sorts checkpoints' labels by their samples so far, the best first. It leaves out those with no chance."""


def halve(sample_set: SampleSet, rank: Ranking) -> None:
    """Set how many rows each checkpoint gets. `rank` has to sample those that are set by then."""
    counts, left = sample_set.row_counts, [label for label in sample_set.manifests if label != BASE]
    counts.update(dict.fromkeys(left, 1))
    for count in range(2, sum(not row.is_class for row in sample_set.rows) + 1):
        left = rank(left)[: math.ceil(len(left) / 2)]
        counts.update(dict.fromkeys(left, count))


def complete_best(sample_set: SampleSet, best: Callable[[], int]) -> None:
    """Give the best one a row at a time until it has all. With each, another one can become the best."""
    while sample_set.row_counts[label := label_of(best())] < len(sample_set.rows):
        sample_set.row_counts[label] += 1
