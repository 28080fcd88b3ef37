"""Full fine-tuning, as in DreamBooth (Ruiz et al. 2023)."""

from __future__ import annotations

from ..families.base import Family, Networks
from .base import Part


class Full(Part):
    def __init__(self, family: Family, networks: Networks) -> None:
        super().__init__(family, networks)
        for name, role in self._trained_networks():
            named = {f"{name}.{path}": weight for path, weight in networks[name].named_parameters()}
            self.groups.setdefault(role, {}).update(named)
