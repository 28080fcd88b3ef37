"""LoRA files, in kohya's format and in diffusers' own."""

from __future__ import annotations

import hashlib
import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save
from torch import Tensor

from ....configs.method import Method
from ...families.base import KohyaPlace
from ...methods.lora import Lora
from .base import Format, Weights
from .embedding import token_tensors


def _layers(weights: Weights) -> Iterator[tuple[str, str, Tensor, Tensor]]:
    """Each layer's component, path, down and up."""
    for name, down in weights.items():
        if name.endswith(".lora_A.weight"):
            component, _, path = name.removesuffix(".lora_A.weight").partition(".")
            yield component, path, down, weights[name.replace(".lora_A.", ".lora_B.")]


def _fused(members: list[tuple[KohyaPlace, Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """The downs stacked, and the ups along a diagonal. A layer that is not adapted gets zeros."""
    place, down, up = members[0]
    if not place.rows:
        return down, up
    pairs = [(torch.zeros_like(down), up.new_zeros(rows, len(down))) for rows in place.rows]
    for place, down, up in members:
        pairs[place.position] = down, up
    return torch.cat([down for down, _ in pairs]), torch.block_diag(*(up for _, up in pairs))


def _scaled_halves(weights: Weights, method: Method, stem: Callable[[str, str], str]) -> dict[str, Tensor]:
    """PEFT's keys, with alpha / rank multiplied in, as no way to store it is read by every program.

    Each half takes its root: all of a small scale could push the ups below what float16 holds.
    """
    root = math.sqrt((method.alpha or 1) / (method.rank or 1))
    return {
        f"{stem(component, path)}.lora_{half}.weight": root * tensor
        for component, path, down, up in _layers(weights)
        for half, tensor in (("A", down), ("B", up))
    }


def model_hash(tensors: dict[str, Tensor]) -> str:
    """What A1111 and Civitai know a file by: the hash of all but its header."""
    data = save(tensors)
    return hashlib.sha256(data[8 + int.from_bytes(data[:8], "little") :]).hexdigest()


class Kohya(Format):
    """The file for UIs. A family with a `lora_prefix` gets keys that diffusers reads too."""

    part = "lora"
    kind = "/lora"

    @property
    def _has_kohya_keys(self) -> bool:
        return not self.family.spec.lora_prefix

    @property
    def _stock_reads_it(self) -> bool:
        return self.family.stock_reads_kohya

    def _place(self, component: str, path: str) -> KohyaPlace:
        return self.family.kohya_place(component, path)

    def tensors(self, weights: Weights) -> dict[str, Tensor]:
        if not self._has_kohya_keys:
            return self._cast(_scaled_halves(weights, self.recipe.method, self.family.shared_name))
        tensors: dict[str, Tensor] = {}
        fused = defaultdict(list)
        for component, path, down, up in _layers(weights):
            place = self._place(component, path)
            fused[place.name].append((place, down, up))
        for stem, members in fused.items():
            down, up = _fused(members)
            tensors |= self._cast({f"{stem}.lora_down.weight": down, f"{stem}.lora_up.weight": up})
            # The ranks of fused layers add up, and alpha has to follow to keep alpha / rank.
            alpha = (self.recipe.method.alpha or 0) * len(down) / len(members[0][1])
            tensors[f"{stem}.alpha"] = torch.tensor(alpha)
        if self.recipe.export.bundle_embeddings:
            for token, vectors in token_tensors(self.family, weights):
                for key, rows in vectors.items():
                    name = key.replace("emb_params", "string_to_param.*")
                    tensors[f"bundle_emb.{token.stem}.{name}"] = rows.clone()
        return tensors

    def write(self, weights: Weights, path: Path) -> None:
        method = self.recipe.method
        network = {"dim": str(method.rank), "alpha": str(method.rank)}
        if self._has_kohya_keys:  # that module would apply no layer of any other file
            network |= {"module": self.family.spec.kohya_module, "alpha": str(method.alpha)}
        tensors = self.tensors(weights)
        metadata = {f"ss_network_{key}": text for key, text in network.items()}
        self._save(tensors, path, sshs_model_hash=model_hash(tensors), **metadata)

    def apply(self, pipeline: Any, path: Path) -> None:
        if not self._stock_reads_it:
            Lora(self.family, {self.family.denoiser: getattr(pipeline, self.family.denoiser)}).load_file(path)
            return
        # diffusers rejects a file with embeddings in it; they have files of their own too.
        tensors = {name: t for name, t in load_file(path).items() if not name.startswith("bundle_emb.")}
        pipeline.load_lora_weights(tensors)


class SdScripts(Kohya):
    """kohya's own keys, for a family whose `kohya` file has others. sd-scripts or musubi-tuner reads it."""

    _has_kohya_keys = True
    _stock_reads_it = False

    def _place(self, component: str, path: str) -> KohyaPlace:
        return KohyaPlace(self.family.sd_scripts_name(path))


class Diffusers(Format):
    part = "lora"
    kind = "/lora"

    def write(self, weights: Weights, path: Path) -> None:
        tensors = self._cast(_scaled_halves(weights, self.recipe.method, "{}.{}".format))
        rank, targets = self.recipe.method.rank, defaultdict(list)
        for component, layer, _, _ in _layers(weights):
            targets[component].append(layer)
        shared = {"r": rank, "lora_alpha": rank}
        config = {
            f"{component}.{key}": value
            for component, paths in targets.items()
            for key, value in {**shared, "target_modules": paths}.items()
        }
        self._save(tensors, path, lora_adapter_metadata=json.dumps(config))

    def apply(self, pipeline: Any, path: Path) -> None:
        pipeline.load_lora_weights(str(path.parent), weight_name=path.name)
