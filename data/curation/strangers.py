"""Strangers: the images that do not show their set's subject. A distance is 1 minus SigLIP's cosine.

The thresholds are from half of DreamBooth's subjects; `benchmarks/curation.py` measures them on the others.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from .sets import FEWEST_IMAGES

_WIDEST_SUBJECT = 0.3  # the usual distance within one subject is 0.02 to 0.25, and between two about 0.45
_TIMES_USUAL, _MARGIN = 1.4, 0.08
_LEAST_LIMIT = 0.15  # or a burst of near-copies would make strangers of the other photos
_MOST_STRANGERS = 0.4
_FEWEST_OF_A_SUBJECT, _LEAST_SHARE_OF_A_SUBJECT = 3, 0.05


@dataclass(frozen=True)
class Subject:
    vectors: np.ndarray
    """Of the images that show it."""
    usual: float
    """The median distance between those."""

    @classmethod
    def of(cls, vectors: np.ndarray) -> Subject:
        distances = 1 - vectors @ vectors.T
        return cls(vectors, float(np.median(distances[np.triu_indices(len(vectors), 1)])))

    @property
    def limit(self) -> float:
        """An image that is farther is a stranger."""
        return max(_TIMES_USUAL * self.usual + _MARGIN, _LEAST_LIMIT)

    def distances(self, vectors: np.ndarray) -> np.ndarray:
        return np.median(1 - vectors @ self.vectors.T, axis=1)


def find_subject(vectors: np.ndarray) -> Subject | None:
    """What most of these images show. None if they are too few, or too unlike, as those of a style are."""
    if len(vectors) < FEWEST_IMAGES:
        return None
    nearest_first = vectors[np.argsort(Subject(vectors, 0).distances(vectors), kind="stable")]
    # Strangers would widen the usual distance and so hide each other. So the most are tried first.
    fewest = max(FEWEST_IMAGES - 1, len(vectors) - int(_MOST_STRANGERS * len(vectors)))
    for count in range(fewest, len(vectors) + 1):
        subject = Subject.of(nearest_first[:count])
        if (subject.distances(nearest_first[count:]) > subject.limit).all():
            break
    return subject if subject.usual <= _WIDEST_SUBJECT else None


def hold_another_subject(strangers: np.ndarray, subject: Subject, share: float) -> bool:
    """Whether enough of them are as like each other as the subject's own images may be.

    `share` is that of the set which these stand for.
    """
    are_near = 1 - strangers @ strangers.T < min(subject.limit, _WIDEST_SUBJECT)
    alike = int(are_near.sum(1).max())
    return alike >= _FEWEST_OF_A_SUBJECT and share * alike / len(strangers) >= _LEAST_SHARE_OF_A_SUBJECT
