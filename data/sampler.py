"""Batch order: a function of the seed, the epoch and the items' content, so resuming needs no state."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..store.keys import seed_of


class SampleIndex(NamedTuple):
    """One draw of one example, by its row in the dataset."""

    row: int
    seed: int
    """Everything random about it comes from this."""


def _mix(values: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser (Steele, Lea and Flood, 2014). Unlike a library's generator, it is fixed."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def _rank_in_run(values: np.ndarray) -> np.ndarray:
    """0, 1, 2... within each run of equal values."""
    positions = np.arange(len(values))
    starts = np.r_[True, values[1:] != values[:-1]] if len(values) else np.zeros(0, bool)
    return positions - np.maximum.accumulate(np.where(starts, positions, 0))


class Epoch(NamedTuple):
    """How much one pass over some examples is. It takes no order to tell, which keeps a plan quick."""

    samples: int
    batches: int
    fullest: int
    """The images in the fullest batch."""

    @classmethod
    def of(cls, buckets: np.ndarray, repeats: np.ndarray, size: int) -> Epoch:
        counts = np.bincount(np.unique(buckets, return_inverse=True)[1], repeats)
        return cls(int(counts.sum()), int(np.ceil(counts / size).sum()), int(min(size, counts.max())))


class BatchSampler:
    """An endless sequence of batches. Each epoch shows each example `repeats` times, none left over."""

    def __init__(
        self,
        rows: np.ndarray,
        ids: np.ndarray,
        buckets: np.ndarray,
        repeats: np.ndarray,
        size: int,
        seed: int,
    ) -> None:
        """`ids` are hashes of content, in rising order; `buckets` tell the shapes apart."""
        self._rows, self._buckets = np.repeat(rows, repeats), np.repeat(buckets, repeats)
        ids = np.repeat(ids, repeats)
        self._ids = _mix(ids + _mix(_rank_in_run(ids).astype(np.uint64)))
        self._seed = seed
        _, self.batches, self.size = Epoch.of(buckets, repeats, size)
        self._epoch: tuple[int, np.ndarray, np.ndarray, np.ndarray] | None = None

    def _shuffled(self, epoch: int) -> tuple[int, np.ndarray, np.ndarray, np.ndarray]:
        seeds = _mix(self._ids ^ np.uint64(seed_of(self._seed, "order", epoch)))
        order = np.lexsort((seeds, self._buckets))
        starts = np.flatnonzero(_rank_in_run(self._buckets[order]) % self.size == 0)
        spans = np.stack([starts, np.r_[starts[1:], len(order)]], axis=1)
        turns = np.argsort(_mix(seeds[order][starts]), kind="stable")
        return epoch, self._rows[order], seeds[order], spans[turns]

    def __getitem__(self, index: int) -> list[SampleIndex]:
        epoch, position = divmod(index, self.batches)
        current = self._epoch
        if current is None or current[0] != epoch:
            current = self._epoch = self._shuffled(epoch)
        _, rows, seeds, spans = current
        span = slice(*spans[position])
        return list(map(SampleIndex, rows[span].tolist(), seeds[span].tolist()))
