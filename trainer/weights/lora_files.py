"""Reading a LoRA or a LoKr file, whichever trainer's names it has."""

from __future__ import annotations

import functools
import json
import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import ClassVar, NamedTuple

from safetensors.torch import load_file
from torch import Tensor

from ...configs.errors import UserError
from ...models.files.headers import read_header
from ...models.files.lora_names import ALPHA, DOWN, FACTORS, UP, lora_names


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


class AdapterFile:
    kind: ClassVar[str]
    _marks: ClassVar[tuple[str, ...]]
    """How the tensor of a layer ends that is zero until it is trained."""

    def __init__(self, path: Path | str, setting: str) -> None:
        self.path, self._setting, header = path, setting, read_header(path)
        self._names = lora_names(header.tensors, path, setting, self.kind)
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
        return load_file(self.path)

    def find(self, places: Iterable[KohyaPlace]) -> KohyaPlace | None:
        """The first of a layer's places that has an adapter."""
        return next((p for p in places if any(p.name + mark in self._names for mark in self._marks)), None)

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

    def pass_over(self, pattern: str) -> list[str]:
        """Count the layers whose names match as used. Returns those of them that have an effect."""
        names = {spelt: name for spelt, name in self._names.items() if re.search(pattern, spelt)}
        self.unused -= set(names.values())
        ends = ((spelt, mark) for spelt in names for mark in self._marks if spelt.endswith(mark))
        return sorted(spelt.removesuffix(mark) for spelt, mark in ends if self._tensors[names[spelt]].any())

    def _other_shapes(self) -> UserError:
        return UserError(
            f"{self._setting}: {self.path} was made for a model of other shapes. Check model.source."
        )


class LoraFile(AdapterFile):
    kind, _marks = "LoRA", (UP,)

    def take(self, component: str, places: Iterable[KohyaPlace], shape: tuple[int, ...]) -> LoraLayer | None:
        """The LoRA of a layer with a weight of that shape."""
        if not (place := self.find(places)) or place.name + DOWN not in self._names:
            return None
        self.unused -= {self._names.get(place.name + end) for end in (DOWN, UP, ALPHA)}
        down, up = (self._tensors[self._names[place.name + end]] for end in (DOWN, UP))
        up = up[place.own_rows]
        if (len(up), up.shape[1:].numel(), down.shape[1:].numel()) != (
            shape[0],
            len(down),
            math.prod(shape[1:]),
        ):
            raise self._other_shapes()
        own = up.flatten(1).any(0) if place.rows else slice(None)  # of a fused rank, what this layer uses
        return LoraLayer(down[own], up[:, own], self._scale(component, place.name, len(down)))


class LoKrFile(AdapterFile):
    kind, _marks = "LoKr", (FACTORS[1], f"{FACTORS[1]}_b")

    def take(self, component: str, places: Iterable[KohyaPlace], shape: Sequence[int]) -> list[Tensor] | None:
        """The two factors of a layer with a weight of that shape, whole, with the scale in the first."""
        if not (place := self.find(places)):
            return None
        if place.rows:
            raise UserError(
                f"{self._setting}: {self.path} has one LoKr for the fused layer {place.name}, which cannot "
                "be divided into q, k and v. Merge the file into the base model, and train on that."
            )
        factors, scale = [], 1.0  # ComfyUI and LyCORIS ignore alpha where both factors are whole
        for stem in (place.name + end for end in FACTORS):
            names = [self._names[stem + end] for end in ("", "_a", "_b") if stem + end in self._names]
            self.unused -= {*names, self._names.get(place.name + ALPHA)}
            match [self._tensors[name].float().flatten(1) for name in names]:
                case [whole]:
                    factors.append(whole)
                case [a, b] if a.shape[1] == len(b):
                    factors.append(a @ b)
                    scale = self._scale(component, place.name, len(b))
                case _:
                    raise self._other_shapes()
        small, large = factors
        if [len(small) * len(large), small.shape[1] * large.shape[1]] != list(shape[:2]):
            raise self._other_shapes()
        return [scale * small, large]
