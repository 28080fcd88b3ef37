"""LoRA files, in kohya's format and in diffusers' own."""

from __future__ import annotations

import hashlib
import json
import math
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save
from torch import Tensor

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


class Kohya(Format):
    part = "lora"
    kind = "/lora"

    def tensors(self, weights: Weights) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        fused = defaultdict(list)
        for component, path, down, up in _layers(weights):
            place = self.family.kohya_place(component, path)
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
        network = {
            "module": self.family.spec.kohya_module,
            "dim": str(method.rank),
            "alpha": str(method.alpha),
        }
        tensors = self.tensors(weights)
        data = save(tensors)
        model_hash = hashlib.sha256(data[8 + int.from_bytes(data[:8], "little") :]).hexdigest()
        metadata = {f"ss_network_{key}": text for key, text in network.items()}
        self._save(tensors, path, sshs_model_hash=model_hash, **metadata)

    def apply(self, pipeline: Any, path: Path) -> None:
        if not self.family.stock_reads_kohya:
            Lora(self.family, {self.family.denoiser: getattr(pipeline, self.family.denoiser)}).load_file(path)
            return
        # diffusers rejects a file with embeddings in it; they have files of their own too.
        tensors = {name: t for name, t in load_file(path).items() if not name.startswith("bundle_emb.")}
        pipeline.load_lora_weights(tensors)


class Diffusers(Format):
    part = "lora"
    kind = "/lora"

    def write(self, weights: Weights, path: Path) -> None:
        tensors: dict[str, Tensor] = {}
        targets = defaultdict(list)
        # ComfyUI does not read the header, where this format keeps alpha, so the scale is multiplied in.
        # Each half takes its root: all of a small scale could push the ups below what float16 holds.
        rank = self.recipe.method.rank or 1
        root = math.sqrt((self.recipe.method.alpha or rank) / rank)
        for component, layer, down, up in _layers(weights):
            stem = f"{component}.{layer}"
            tensors |= self._cast({f"{stem}.lora_A.weight": down * root, f"{stem}.lora_B.weight": up * root})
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
