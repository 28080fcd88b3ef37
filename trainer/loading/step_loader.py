"""The step loader: each step's micro-batches. Steps count from 1."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...data.captions import without_trigger
from ...data.sampler import SampleIndex
from ..context import WorkerContext
from ..device import Runtime
from ..families.base import Batch
from ..schedule import Phase
from .collator import Collator, Sample

_STEPS_SEARCHED_FOR_SHAPES = 2000
_FILLER = slice(0, 1)


class MicroBatch(NamedTuple):
    """One batch of an update."""

    batch: Batch
    weight: float
    """The loss weight of each of its samples."""
    is_class: bool
    is_filler: bool = False
    """Whether it only keeps a sharded rank in step with the others. Then it has no weight."""

    @property
    def images(self) -> int:
        return 0 if self.is_filler else len(self.batch["latents"])


class StepLoader:
    def __init__(self, context: WorkerContext, collator: Collator, runtime: Runtime, share: slice) -> None:
        """`share` is this rank's part of each batch."""
        self._collator, self._runtime, self._share = collator, runtime, share
        self._dataset, self._accumulation = context.dataset, context.recipe.train.accumulation
        self._streams = [(self._dataset.order, 1.0, False)]
        if (prior := context.recipe.prior) and self._dataset.class_order:
            self._streams.append((self._dataset.class_order, prior.weight, True))
        self._is_sharded = context.recipe.cluster.is_sharded
        self._preservation = context.recipe.output_preservation
        self._trigger = context.recipe.captions.trigger or ""
        self.passes = self._accumulation * (len(self._streams) + bool(self._preservation))
        """The number of micro-batches in one step."""

    def _without_trigger(self, sample: Sample) -> Sample:
        assert self._preservation
        text = without_trigger(sample.text, self._trigger, self._preservation.class_word)
        item = sample.example.item._replace(mask="")  # all of the picture is held
        return sample._replace(text=text, example=sample.example._replace(item=item), follows_base=True)

    def _parts(self, samples: list[Sample]) -> Iterator[tuple[list[Sample], slice]]:
        """Each pass that this rank has a share of. The ranks take turns across the passes of a batch."""
        first, count = self._share.start or 0, self._share.step or 1
        for part in self._collator.in_passes(samples):
            if first < len(part):  # a short batch leaves some ranks nothing
                yield part, slice(first, None, count)
            elif self._is_sharded:  # the others need its weights for their pass
                yield part, _FILLER
            first = (first - len(part)) % count

    def _samples(self, step: int) -> Iterator[tuple[list[Sample], slice, float, bool]]:
        for index in range((step - 1) * self._accumulation, step * self._accumulation):
            for order, weight, is_class in self._streams:
                # By the fullest batch, so that an image in a short one counts no more than the others.
                samples, batches = self._collator.samples(order[index]), order.size * self._accumulation
                streams = [(samples, weight / batches, is_class)]
                if self._preservation:
                    held = list(map(self._without_trigger, samples))
                    streams.append((held, self._preservation.weight / batches, True))
                for own, own_weight, counts_as_class in streams:
                    for part, share in self._parts(own):
                        yield part, share, 0 if share is _FILLER else own_weight, counts_as_class

    def micro_batches(self, phase: Phase, step: int) -> list[MicroBatch]:
        found = []
        for samples, share, weight, is_class in self._samples(step):
            batch = self._collator.batch(samples, regularised=phase.regularised, share=share)
            pinned = {name: self._runtime.pinned(tensor) for name, tensor in batch.items()}
            found.append(MicroBatch(pinned, weight, is_class, share is _FILLER))
        return found

    def shapes(self, steps: range) -> Iterator[Batch]:
        """One batch of each shape in the coming steps, the most frequent first.

        If there are more steps than are searched, the largest bucket is among them all the same, with
        the longest caption.
        """
        searched = steps[:_STEPS_SEARCHED_FOR_SHAPES]
        every = ((samples, share) for step in searched for samples, share, *_ in self._samples(step))
        largest = self._parts(self._largest()) if len(steps) > _STEPS_SEARCHED_FOR_SHAPES else ()
        counts: Counter[tuple[int, ...]] = Counter()
        examples = {}
        for samples, share in itertools.chain(every, largest):
            examples[shape := (len(samples[share]), *self._collator.shape_of(samples))] = samples, share
            counts[shape] += 1
        chosen = (examples[shape] for shape, _ in counts.most_common())
        return (self._collator.batch(samples, share=share) for samples, share in chosen)

    def _largest(self) -> list[Sample]:
        dataset = self._dataset
        row = int(np.argmax(dataset.column("width") * dataset.column("height") * dataset.trained))
        longest = self._collator.samples([SampleIndex(row, 0) for row in dataset.wordiest_rows()])
        texts = (sample.text for sample in longest if not sample.example.item.references)
        text = max(texts, key=self._collator.text_length, default="")
        samples = self._collator.samples([SampleIndex(row, 0)] * dataset.order.size)
        # A caption that was encoded with references is cached for its own pair alone.
        return samples if samples[0].example.item.references else [s._replace(text=text) for s in samples]
