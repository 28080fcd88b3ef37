"""The loss on fixed images, at noise and timesteps that never change."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch

from ..store.keys import seed_of
from .batches import Loader, View
from .evidence import measured_examples
from .families.base import Batch
from .job import Workspace
from .learner import Learner
from .objectives import noise_level

_CONTROL_LEVELS = (0.35, 0.65)  # where the picture is neither given away by the latents nor lost in noise


class Probe:
    def __init__(self, workspace: Workspace, loader: Loader, learner: Learner) -> None:
        self._loader, self._learner, self._recipe = loader, learner, workspace.recipe
        self._examples, self.held_out = measured_examples(workspace.corpus, workspace.recipe)
        is_small = math.prod(self._recipe.buckets.size) <= 512**2
        self._size = max(self._recipe.train.batch_size, 8 if is_small else 2)
        self.identity = f"{len(self._examples)}×{self._recipe.validation.repeats}"
        alike = defaultdict(list)
        for index, example in enumerate(self._examples):
            alike[example.geometry.width, example.geometry.height].append(index)
        self._neighbour = {
            a: b for group in alike.values() for a, b in zip(group, group[1:] + group[:1], strict=True)
        }

    def _view(self, index: int, level: float) -> View:
        example = self._examples[index]
        return self._loader.plain_view(example, level, seed_of("probe", example.item.image, level))

    def _batches(self, levels: Sequence[float]) -> Iterator[tuple[list[int], Batch]]:
        """Each with the example of each of its rows."""
        groups = defaultdict(list)
        for index in range(len(self._examples)):
            for view in (self._view(index, level) for level in levels):
                groups[self._loader.shape_of([view])].append((index, view))
        for group in groups.values():
            for start in range(0, len(group), self._size):
                indices, views = zip(*group[start : start + self._size], strict=True)
                yield list(indices), self._loader.batch(views)

    def _wrong_controls(self, indices: list[int]) -> torch.Tensor:
        others = [self._neighbour[index] for index in indices]
        controls = self._loader.batch([self._view(other, 0) for other in others])["control"]
        # For an example that is alone in its bucket, its own control, upside down, has to do.
        alone = torch.tensor(others) == torch.tensor(indices)
        return torch.where(alone[:, None, None, None], controls.flip(2, 3), controls)

    def loss_at(self, level: float) -> float:
        """The first example's loss at one noise level."""
        return float(self._learner.measure(self._loader.batch([self._view(0, level)])))

    def measure(self) -> dict[str, list[float]]:
        train, repeats = self._recipe.train, self._recipe.validation.repeats
        middles = ((n + 0.5) / repeats for n in range(repeats))
        levels = [noise_level(middle, train.timestep_range, train.timestep_bias) for middle in middles]
        count = len(self._examples)
        sums: dict[str, torch.Tensor] = defaultdict(lambda: torch.zeros(count, dtype=torch.float64))

        def add(name: str, indices: list[int], batch: Batch, draws: int) -> None:
            sums[name].index_add_(0, torch.tensor(indices), self._learner.measure(batch).double() / draws)

        for indices, batch in self._batches(levels):
            add("loss", indices, batch, repeats)
        for indices, batch in self._batches(_CONTROL_LEVELS) if self._recipe.method.needs_control else ():
            add("right", indices, batch, len(_CONTROL_LEVELS))
            add("wrong", indices, batch | {"control": self._wrong_controls(indices)}, len(_CONTROL_LEVELS))
        return {name: values.tolist() for name, values in sums.items()}
