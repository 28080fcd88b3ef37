"""What each step is shown. Steps count from 1."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..data.order import Visit
from .batches import Loader, View
from .families.base import Batch
from .job import Workspace
from .runtime import Runtime
from .timeline import Phase

_STEPS_SEARCHED_FOR_SHAPES = 2000


class Lesson(NamedTuple):
    """One batch of an update."""

    batch: Batch
    weight: float
    """Of each of its samples."""
    is_class: bool


class Syllabus:
    def __init__(self, workspace: Workspace, loader: Loader, runtime: Runtime, share: slice) -> None:
        """`share` is this rank's part of each batch."""
        self._loader, self._runtime, self._share = loader, runtime, share
        self._corpus, self._accumulation = workspace.corpus, workspace.recipe.train.accumulation
        self._streams = [(self._corpus.order, 1.0, False)]
        if (prior := workspace.recipe.prior) and self._corpus.class_order:
            self._streams.append((self._corpus.class_order, prior.weight, True))
        self.passes = self._accumulation * len(self._streams)
        """In one step."""

    def _views(self, step: int) -> Iterator[tuple[list[View], float, bool]]:
        for index in range((step - 1) * self._accumulation, step * self._accumulation):
            for order, weight, is_class in self._streams:
                if (visits := order[index])[self._share]:  # a short batch leaves some ranks nothing
                    # By the fullest batch, so that an image in a short one counts no more than the others.
                    yield self._loader.views(visits), weight / (order.size * self._accumulation), is_class

    def lessons(self, phase: Phase, step: int) -> list[Lesson]:
        found = []
        for views, weight, is_class in self._views(step):
            batch = self._loader.batch(views, regularised=phase.regularised, share=self._share)
            found.append(Lesson({n: self._runtime.pinned(t) for n, t in batch.items()}, weight, is_class))
        return found

    def shapes(self, steps: range) -> Iterator[Batch]:
        """One batch of each shape in the coming steps, the most frequent first.

        If there are more steps than are searched, the largest bucket is among them all the same.
        """
        searched = steps[:_STEPS_SEARCHED_FOR_SHAPES]
        every: Iterator[list[View]] = (views for step in searched for views, *_ in self._views(step))
        if len(steps) > _STEPS_SEARCHED_FOR_SHAPES and (largest := self._largest())[self._share]:
            every = itertools.chain(every, [largest])
        counts: Counter[tuple[int, ...]] = Counter()
        examples = {}
        for views in every:
            examples[shape := self._loader.shape_of(views)] = views
            counts[shape] += 1
        return (self._loader.batch(examples[shape], share=self._share) for shape, _ in counts.most_common())

    def _largest(self) -> list[View]:
        corpus = self._corpus
        row = int(np.argmax(corpus.column("width") * corpus.column("height") * corpus.trained))
        return self._loader.views([Visit(row, 0)] * corpus.order.size)
