"""A part of a method: one kind of trainable weights."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..families.base import Batch, Components, Family
from ..schedule import DENOISER, TEXT


class Slot:
    """Hands a tensor to a layer that its caller would not pass it to."""

    value: Any = None


def probes(size: int) -> Tensor:
    """Four fixed vectors, as columns."""
    return torch.randn(size, 4, generator=torch.Generator().manual_seed(0)).double()


class Part:
    """The constructor attaches the part to the loaded components, and leaves their output as it was."""

    def __init__(self, family: Family, components: Components) -> None:
        self.family, self.components, self.settings = family, components, family.recipe.method
        self.groups: dict[str, dict[str, nn.Parameter]] = {}
        """The trained weights by parameter group, then by the name that a checkpoint gives them."""

    def _trained_networks(self) -> list[tuple[str, str]]:
        """The name and parameter group of each loaded network that the recipe trains."""
        encoders = self.family.encoders if self.settings.text_encoders else []
        param_groups = {self.family.denoiser: DENOISER, **dict.fromkeys(encoders, TEXT)}
        return [(name, param_group) for name, param_group in param_groups.items() if name in self.components]

    @staticmethod
    def layer_deltas(components: Components) -> dict[str, Tensor]:
        """What each layer of this kind adds to `probes`, whether a part has attached it or a stock loader."""
        return {}

    def start_from_files(self) -> None:
        """Load the weights that the recipe says to start from."""

    def receive(self, batch: Batch) -> None:
        """Take the part's own inputs from the batch, before each forward pass."""

    def regularise(self, on: bool) -> bool:
        """Turn dropout on or off. Returns whether the forward pass now draws random numbers."""
        return False

    def set_strength(self, strength: float) -> None:
        """Scale what it adds to the model, as a UI's slider does. Not for passes with optimizations."""

    def after_update(self, rates: Mapping[str, float]) -> None:
        """`rates` has the learning rate of each parameter group that was just updated."""
