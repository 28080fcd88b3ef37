"""How a frozen network's linear layers lie in memory: together if they read one input, perhaps quantized.

It is settled on the way to the device. Rearranging there would leave holes that a CUDA graph cannot use.
"""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ...models.families import FamilySpec
from .quantized import QuantizedLinear

_MAX_FUSED = 24  # bounds what is dequantized at once


class FusedLinear(NamedTuple):
    """Layers of one shape that read one input."""

    paths: tuple[str, ...]
    linear: nn.Linear
    """Gives their outputs side by side, and shares their memory."""
    reads_text: bool


def fused_linears_of(network: nn.Module) -> list[FusedLinear]:
    return vars(network).get("fused_linears", [])


def _with_weights(layer: nn.Linear, weights: Mapping[str, Tensor]) -> nn.Linear:
    tensors = {id(getattr(layer, name)): nn.Parameter(weight, False) for name, weight in weights.items()}
    twin = copy.deepcopy(layer, tensors)
    twin.out_features = len(twin.weight)
    return twin


def _fused(layers: Sequence[nn.Linear]) -> nn.Linear:
    names = [name for name, _ in layers[0].named_parameters()]
    return _with_weights(layers[0], {name: torch.cat([getattr(x, name) for x in layers]) for name in names})


def _split(linear: nn.Linear, count: int) -> Iterator[nn.Linear]:
    for index in range(count):
        yield _with_weights(linear, {name: w.chunk(count)[index] for name, w in linear.named_parameters()})


def _groups(
    linears: Mapping[str, nn.Linear],
    qkv_groups: Iterable[tuple[str, ...]],
    cross_attention_kv: tuple[str, ...],
) -> Iterator[tuple[tuple[str, ...], bool]]:
    for ends in qkv_groups:
        for stem in (path.removesuffix(ends[0]) for path in linears if path.endswith(f".{ends[0]}")):
            paths = tuple(stem + end for end in ends)
            if len({path in linears and linears[path].weight.shape for path in paths}) == 1:
                yield paths, False
    by_shape = defaultdict(list)
    for path in (path for path in linears if path.endswith(cross_attention_kv)):
        by_shape[linears[path].weight.shape].append(path)
    for found in by_shape.values():
        for start in range(0, len(found), _MAX_FUSED):
            yield tuple(found[start : start + _MAX_FUSED]), True


@torch.no_grad()
def arrange(
    network: nn.Module,
    device: torch.device,
    spec: FamilySpec,
    *,
    fuse: bool,
    quantized: Callable[[str], type[QuantizedLinear] | None],
    read: Callable[[str], None],
) -> None:
    """Move the linear layers to the device, fused as the spec allows, and of the class for their path.

    `read` loads the weights of the layer at a path just before its turn, so the host never holds them all.
    """
    linears = {path: layer for path, layer in network.named_modules() if isinstance(layer, nn.Linear)}

    def taken(path: str) -> nn.Linear:
        read(path)
        return linears.pop(path)

    def placed(path: str, layer: nn.Linear) -> nn.Linear:
        kind = quantized(path)
        return kind(layer.to(device)) if kind else layer.to(device)

    fused_linears = vars(network)["fused_linears"] = []
    for paths, reads_text in list(_groups(linears, spec.qkv_groups, spec.cross_attention_kv) if fuse else ()):
        linear = placed(paths[0], _fused([taken(path) for path in paths]))
        fused_linears.append(FusedLinear(paths, linear, reads_text))
        for path, part in zip(paths, _split(linear, len(paths)), strict=True):
            network.set_submodule(path, part)
    for path in list(linears):
        network.set_submodule(path, placed(path, taken(path)))
