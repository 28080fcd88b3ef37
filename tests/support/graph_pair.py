"""A toy adapter under the graph executor, beside its twin under the eager one."""

import torch
from replay import ReplayCapturer

from safelight.trainer.executors.eager import EagerExecutor
from safelight.trainer.executors.graph import GraphExecutor


class Adapter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.down = torch.nn.Parameter(torch.linspace(-1, 1, 8).reshape(4, 2))
        self.up = torch.nn.Parameter(torch.zeros(2, 4))

    def forward(self, batch):
        return (batch["latents"] @ self.down @ self.up - 1).square().mean(1)


def batch_of(rows, seed=0):
    latents = torch.randn(rows, 4, generator=torch.Generator().manual_seed(seed))
    return {"latents": latents, "weight": torch.tensor(0.5)}


class Pair:
    """A graph executor and an eager one, each on an adapter of its own."""

    def __init__(self, capturer=ReplayCapturer, loss=lambda model, batch: model(batch), limit=8):
        self.model, theirs, self.notes = Adapter(), Adapter(), []
        self.inner = EagerExecutor(lambda batch: loss(self.model, batch), list(self.model.parameters()))
        self.graph = GraphExecutor(self.inner, capturer, self.notes.append, torch.finfo().eps, limit)
        self.eager = EagerExecutor(lambda batch: loss(theirs, batch), list(theirs.parameters()))

    def agree_on(self, *rows):
        batches = [batch_of(count, seed) for seed, count in enumerate(rows)]
        ours, theirs = ([executor.backward(b) for b in batches] for executor in (self.graph, self.eager))
        return ours == theirs and self.inner.gradients.equal(self.eager.gradients)
