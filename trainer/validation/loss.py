"""The loss on fixed images, at noise and timesteps that never change."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch

from ...configs.recipe import Recipe
from ...store.keys import seed_of
from ..context import WorkerContext
from ..executors.verify import corner
from ..families.base import Batch, conditioning_in
from ..loading.collator import Collator, Sample
from ..model import TunedModel, on_host
from ..objectives import timestep_quantile
from .statistics import GUIDED, measured_examples

_CONTROL_QUANTILES = (0.35, 0.65)  # where the image is neither given away by the latents nor lost in noise


def measuring_batch_size(recipe: Recipe) -> int:
    return max(recipe.train.batch_size, 8 if math.prod(recipe.buckets.size) <= 512**2 else 2)


class ValidationLoss:
    def __init__(self, context: WorkerContext, collator: Collator, model: TunedModel) -> None:
        self._collator, self._model, self._recipe = collator, model, context.recipe
        self._examples, self.held_out = measured_examples(context.dataset, context.recipe)
        self._size = measuring_batch_size(self._recipe)
        self.identity = f"{len(self._examples)}×{self._recipe.validation.repeats}"
        alike = defaultdict(list)
        for index, example in enumerate(self._examples):
            alike[tuple(each.geometry[-2:] for each in (example, *example.references()))].append(index)
        self._neighbour = {
            a: b for group in alike.values() for a, b in zip(group, group[1:] + group[:1], strict=True)
        }

    def _sample(self, index: int, quantile: float) -> Sample:
        example = self._examples[index]
        return self._collator.plain_sample(example, quantile, seed_of("probe", example.item.image, quantile))

    def _batches(self, quantiles: Sequence[float]) -> Iterator[tuple[list[int], Batch]]:
        """Batches at those quantiles, each with the index of the example in each row."""
        groups = defaultdict(list)
        for index in range(len(self._examples)):
            for sample in (self._sample(index, quantile) for quantile in quantiles):
                groups[self._collator.shape_of([sample])].append((index, sample))
        for group in groups.values():
            for start in range(0, len(group), self._size):
                indices, samples = zip(*group[start : start + self._size], strict=True)
                yield list(indices), self._collator.batch(samples)

    def _wrong_images(self, indices: list[int]) -> Batch:
        """Other examples' controls or references."""
        others = [self._neighbour[index] for index in indices]
        images = conditioning_in(self._collator.batch([self._sample(other, 0) for other in others]))
        # For an example that is alone in its bucket, its own, upside down, has to do.
        alone = (torch.tensor(others) == torch.tensor(indices))[:, None, None, None]
        return {name: torch.where(alone, image.flip(2, 3), image) for name, image in images.items()}

    def loss_at(self, quantile: float) -> float:
        """The loss on a corner of the first example, at one timestep quantile."""
        return float(self._model.measure(corner(self._collator.batch([self._sample(0, quantile)]))))

    def measure_base(self) -> dict[str, list[float]]:
        """The model keeps the weights that it has."""
        trained = on_host(self._model.method.weights)
        self._model.load(None)
        try:
            return self.measure()
        finally:
            self._model.load(trained)

    def measure(self) -> dict[str, list[float]]:
        train, repeats = self._recipe.train, self._recipe.validation.repeats
        middles = ((n + 0.5) / repeats for n in range(repeats))
        quantiles = [
            timestep_quantile(middle, train.timestep_range, train.timestep_bias) for middle in middles
        ]
        count = len(self._examples)
        sums: dict[str, torch.Tensor] = defaultdict(lambda: torch.zeros(count, dtype=torch.float64))

        def add(name: str, indices: list[int], batch: Batch, draws: int) -> None:
            sums[name].index_add_(0, torch.tensor(indices), self._model.measure(batch).double() / draws)

        for indices, batch in self._batches(quantiles):
            add("loss", indices, batch, repeats)
        if conditioning := self._recipe.conditioning:
            right, wrong = GUIDED[conditioning]
            for indices, batch in self._batches(_CONTROL_QUANTILES):
                add(right, indices, batch, len(_CONTROL_QUANTILES))
                add(wrong, indices, batch | self._wrong_images(indices), len(_CONTROL_QUANTILES))
        return {name: values.tolist() for name, values in sums.items()}
