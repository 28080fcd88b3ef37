"""A part of a method: one kind of trainable weights."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import nn

from ..families.base import Batch, Family, Networks
from ..timeline import DENOISER, TEXT


class Slot:
    """Hands a tensor to a layer that its caller would not pass it to."""

    value: Any = None


class Part:
    """Making one attaches it to whichever networks are loaded, and leaves their output as it was."""

    def __init__(self, family: Family, networks: Networks) -> None:
        self.family, self.networks, self.settings = family, networks, family.recipe.method
        self.groups: dict[str, dict[str, nn.Parameter]] = {}
        """By role, then by the name that a checkpoint gives them."""

    def _trained_networks(self) -> list[tuple[str, str]]:
        """The name and role of each loaded network that the recipe trains."""
        encoders = self.family.encoders if self.settings.text_encoders else []
        roles = {self.family.denoiser: DENOISER, **dict.fromkeys(encoders, TEXT)}
        return [(name, role) for name, role in roles.items() if name in self.networks]

    def start_from_files(self) -> None:
        """Take on the weights that the recipe says to go on from."""

    def receive(self, batch: Batch) -> None:
        """Called before each forward pass, for a part with inputs of its own."""

    def regularise(self, on: bool) -> bool:
        """Turn dropout on or off. Returns whether the forward pass now draws random numbers."""
        return False

    def after_update(self, rates: Mapping[str, float]) -> None:
        """`rates` has the learning rate of each role that was just updated."""
