"""Methods, each made of one or more parts. A new part is a class here and an entry in `configs/method.py`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from ..families.base import Batch, Components, Family
from .base import Part
from .embeddings import Embeddings
from .full import Full
from .lllite import LLLite
from .lokr import LoKr
from .lora import Lora

PARTS: dict[str, type[Part]] = {
    "lora": Lora,
    "lokr": LoKr,
    "embeddings": Embeddings,
    "full": Full,
    "lllite": LLLite,
}


class Trainable:
    """The recipe's parts, attached to the networks. Until weights load or train, it is the base model."""

    def __init__(self, family: Family, components: Components, parts: Iterable[str] | None = None) -> None:
        names = family.recipe.method.parts if parts is None else parts
        self._parts = [PARTS[name](family, components) for name in names]
        self.groups = {
            param_group: group for part in self._parts for param_group, group in part.groups.items()
        }
        self.weights = {name: weight for group in self.groups.values() for name, weight in group.items()}

    def hold(self, weights: Mapping[str, nn.Parameter]) -> None:
        """Train these in the place of its own. For a method with one parameter group."""
        (group,) = self.groups.values()
        for held in (group, self.weights):
            held.clear()
            held.update(weights)

    def fits(self, weights: Mapping[str, Tensor]) -> bool:
        """Whether they have the names and shapes of its own."""
        return {n: w.shape for n, w in weights.items()} == {n: w.shape for n, w in self.weights.items()}

    @torch.no_grad()
    def load(self, weights: Mapping[str, Tensor]) -> None:
        for name, weight in self.weights.items():
            weight.copy_(weights[name])

    def start_from_files(self) -> None:
        for part in self._parts:
            part.start_from_files()

    def receive(self, batch: Batch) -> None:
        for part in self._parts:
            part.receive(batch)

    def regularise(self, on: bool) -> bool:
        """Turn dropout on or off. Returns whether the forward pass now draws random numbers."""
        draws = [part.regularise(on) for part in self._parts]
        return any(draws)

    def set_strength(self, strength: float) -> None:
        for part in self._parts:
            part.set_strength(strength)

    def after_update(self, rates: Mapping[str, float]) -> None:
        for part in self._parts:
            part.after_update(rates)
