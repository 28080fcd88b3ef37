"""The loss on held-out images, at noise and timesteps that never change."""

from __future__ import annotations

import torch

from ..store.keys import seed_of
from .batches import Loader
from .job import Workspace
from .learner import Learner


class Monitor:
    def __init__(self, workspace: Workspace, loader: Loader, learner: Learner) -> None:
        self._loader, self._learner = loader, learner
        repeats, corpus = workspace.recipe.validation.repeats, workspace.corpus
        self._views = [
            loader.plain_view(
                example, (index + 0.5) / repeats, seed_of("validation", example.item.image, index)
            )
            for example in corpus.take(corpus.validation_rows.tolist())
            for index in range(repeats)
        ]

    def measure(self) -> dict[str, float]:
        losses = [self._learner.measure(self._loader.batch([view])) for view in self._views]
        return {"validation_loss": float(torch.cat(losses).mean())} if losses else {}
