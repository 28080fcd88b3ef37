"""Reading a LoRA file, whichever trainer's names it has."""

from __future__ import annotations

import functools
import json
import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from safetensors.torch import load_file
from torch import Tensor

from ...configs.errors import UserError
from ...models.files.headers import read_header
from ...models.files.lora_names import ALPHA, DOWN, UP, lora_names


class KohyaPlace(NamedTuple):
    """Where a layer's LoRA lies in a file."""

    name: str
    position: int = 0
    rows: tuple[int, ...] = ()
    """If several layers are fused under that name, the outputs of each."""

    @property
    def own_rows(self) -> slice:
        return slice(sum(self.rows[: self.position]), sum(self.rows[: self.position + 1]) or None)


class LoraLayer(NamedTuple):
    down: Tensor
    up: Tensor
    scale: float

    def change(self) -> Tensor:
        """What it adds to the weight, flattened to a matrix."""
        return self.scale * self.up.float().flatten(1) @ self.down.float().flatten(1)


class LoraFile:
    def __init__(self, path: Path | str, setting: str) -> None:
        self._path, self._setting, header = path, setting, read_header(path)
        self._names = lora_names(header.tensors, path, setting)
        try:
            self._config = dict(json.loads(header.metadata.get("lora_adapter_metadata", "{}")))
        except (ValueError, TypeError, RecursionError):
            raise UserError(
                f"{setting}: {path} has a damaged lora_adapter_metadata. Save it again."
            ) from None
        self.unused = set(self._names.values())
        """The tensors that no layer has taken."""

    @functools.cached_property
    def _tensors(self) -> dict[str, Tensor]:
        return load_file(self._path)

    def find(self, places: Iterable[KohyaPlace]) -> KohyaPlace | None:
        """The first of a layer's places that has a LoRA."""
        return next((p for p in places if p.name + DOWN in self._names and p.name + UP in self._names), None)

    def _scale(self, component: str, name: str, rank: int) -> float:
        """From an alpha beside the layer, as ComfyUI reads it, or else in the header, as diffusers does."""
        prefix, path = f"{component}.", "." + name.removeprefix(f"{component}.")
        config = {key.removeprefix(prefix): value for key, value in self._config.items()}
        # PEFT takes these keys for regular expressions. They are paths in practice, and a user's is not run.
        patterns = (config.get("alpha_pattern") or {}).items()
        listed = (alpha for key, alpha in patterns if path.endswith("." + key.replace("\\", "").lstrip("^")))
        own = self._names.get(name + ALPHA)
        alpha = self._tensors[own] if own else next(listed, config.get("lora_alpha", rank))
        return float(alpha) / rank ** (0.5 if config.get("use_rslora") else 1)

    def take(self, component: str, places: Iterable[KohyaPlace], shape: tuple[int, ...]) -> LoraLayer | None:
        """The LoRA of a layer with a weight of that shape."""
        if not (place := self.find(places)):
            return None
        self.unused -= {self._names.get(place.name + end) for end in (DOWN, UP, ALPHA)}
        down, up = (self._tensors[self._names[place.name + end]] for end in (DOWN, UP))
        up = up[place.own_rows]
        if (len(up), up.shape[1:].numel(), down.shape[1:].numel()) != (
            shape[0],
            len(down),
            math.prod(shape[1:]),
        ):
            raise UserError(
                f"{self._setting}: {self._path} was made for a model of other shapes. Check model.source."
            )
        own = up.flatten(1).any(0) if place.rows else slice(None)  # of a fused rank, what this layer uses
        return LoraLayer(down[own], up[:, own], self._scale(component, place.name, len(down)))

    def pass_over(self, pattern: str) -> list[str]:
        """Count the layers whose names match as used. Returns those of them that have an effect."""
        names = {spelt: name for spelt, name in self._names.items() if re.search(pattern, spelt)}
        self.unused -= set(names.values())
        ups = (spelt for spelt in names if spelt.endswith(UP))
        return sorted(spelt.removesuffix(UP) for spelt in ups if self._tensors[names[spelt]].any())
