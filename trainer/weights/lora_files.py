"""Reading a LoRA file, whichever trainer's names it has."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from safetensors.torch import load_file
from torch import Tensor

from ...configs.errors import UserError
from ...models.files.headers import read_header

_HALVES = (("lora_down.weight", "lora_up.weight"), ("lora_A.weight", "lora_B.weight"))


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
        self._path, self._setting = path, setting
        self._tensors = {name: t for name, t in load_file(path).items() if not name.startswith("bundle_emb.")}
        self._config = json.loads(read_header(path).metadata.get("lora_adapter_metadata", "{}"))
        self.unused = set(self._tensors)
        """The tensors that no layer has taken."""

    def take(self, component: str, places: Iterable[KohyaPlace], shape: tuple[int, ...]) -> LoraLayer | None:
        """The LoRA of a layer with a weight of that shape, from the first of its places that has one."""
        for place in places:
            for halves in _HALVES:
                names = [f"{place.name}.{end}" for end in (*halves, "alpha")]
                down, up, alpha = map(self._tensors.get, names)
                if down is None or up is None:
                    continue
                self.unused -= set(names)
                up, rank = up[place.own_rows], len(down)
                if (len(up), down.shape[1:].numel()) != (shape[0], math.prod(shape[1:])):
                    raise UserError(
                        f"{self._setting}: {self._path} was made for a model of other shapes. "
                        "Check model.source."
                    )
                root = 0.5 if self._config.get(f"{component}.use_rslora") else 1
                alpha = self._config.get(f"{component}.lora_alpha", rank) if alpha is None else alpha
                own = up.any(0) if place.rows else slice(None)  # of a fused rank, what this layer uses
                return LoraLayer(down[own], up[:, own], float(alpha) / rank**root)
        return None
