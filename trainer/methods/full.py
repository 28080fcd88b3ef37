"""Full fine-tuning, as in DreamBooth (Ruiz et al. 2023)."""

from __future__ import annotations

from ..families.base import Components, Family
from .base import Part


class Full(Part):
    def __init__(self, family: Family, components: Components) -> None:
        super().__init__(family, components)
        for name, param_group in self._trained_networks():
            named = {f"{name}.{path}": weight for path, weight in components[name].named_parameters()}
            self.groups.setdefault(param_group, {}).update(named)
