"""Quantised weight files: how each layer is stored. What cannot be read is refused by name."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ...configs.errors import UserError
from .headers import Header, read_bytes

E4M3, E5M2, INT8, MXFP8, NVFP4 = "float8_e4m3fn", "float8_e5m2", "int8_tensorwise", "mxfp8", "nvfp4"
BLOCKS = {MXFP8: 32, NVFP4: 16}
"""The number of inputs that share a scale. ComfyUI pads both sides of a weight to a multiple of it."""

_WIDE = ("F64", "F32", "F16", "BF16")
_FLOATS = (*_WIDE, "F8_E4M3", "F8_E5M2")
# For each format, the types that its weight and its scale may be stored in.
_TYPES = {
    E4M3: ((*_FLOATS, "U8"), _WIDE),
    E5M2: ((*_FLOATS, "U8"), _WIDE),
    INT8: (("I8",), _WIDE),
    MXFP8: (("F8_E4M3", "U8"), ("F8_E8M0", "U8")),
    NVFP4: (("U8",), ("F8_E4M3", "U8")),
}
_SCALES = ("weight_scale", "scale_weight")
# The scale of a layer's input matters only to a kernel that multiplies in fp8.
_UNUSED = ("input_scale", "scale_input", "scaled_fp8", "comfy_quant")
_BOOKKEEPING = (*_SCALES, "weight_scale_2", "pre_quant_scale", *_UNUSED)
_BY_TENSOR = {
    "bitsandbytes__nf4": "bitsandbytes NF4",
    "bitsandbytes__fp4": "bitsandbytes FP4",
    "SCB": "bitsandbytes int8",
    "weight_scale_inv": "block-scaled fp8",
    "wscales": "SVDQuant (Nunchaku)",
    "qweight": "packed integers (SVDQuant, GPTQ or AWQ)",
    "_data": "Quanto",
}
_WRAPPERS = re.compile(r"^((model\.)?diffusion_model\.)?(net\.)?")  # which the metadata's names may lack
_MAX_DESCRIPTION = 10_000


class Quantization(NamedTuple):
    """How one weight is stored. The names are ComfyUI's."""

    format: str
    rotation: int = 0
    """ConvRot's group size; 0 if the weight is not rotated."""


class _Unreadable(Exception):
    """The name of a kind of quantization that there is no reader for."""


class _Contradiction(Exception):
    """What is wrong with a file, worded to follow "in which"."""


def scale_of(weight: str, names: Container[str]) -> str | None:
    """The name of the tensor that a quantised weight has to be multiplied by."""
    stem, _, leaf = weight.rpartition(".")
    return next((name for end in _SCALES if leaf == "weight" and (name := f"{stem}.{end}") in names), None)


def is_bookkeeping(name: str) -> bool:
    return name.rpartition(".")[2] in _BOOKKEEPING


def unpacked_shape(header: Header, name: str) -> list[int]:
    """The shape of a tensor's values. NVFP4 has two in each byte."""
    shape = header.tensors[name]["shape"]
    return [*shape[:-1], 2 * shape[-1]] if shape and f"{name}_scale_2" in header.tensors else shape


def _described(description: Any) -> Quantization:
    if isinstance(description, str):
        return Quantization(description)
    options = {**description.get("params", {}), **description}
    if other := [key for key, is_on in options.items() if "rot" in key and is_on and "convrot" not in key]:
        raise _Unreadable(f"{options['format']} with {other[0]}")
    rotation = int(options.get("convrot_groupsize", 256)) if options.get("convrot") else 0
    return Quantization(str(options["format"]), rotation)


def _descriptions(path: str | Path, header: Header, prefix: str) -> dict[str, Quantization]:
    """By weight. ComfyUI describes a layer in the metadata, or in a tensor of JSON beside its weight."""
    weights = {_WRAPPERS.sub("", name): name for name in header.tensors}
    found = {}
    try:
        layers = json.loads(header.metadata.get("_quantization_metadata", "{}")).get("layers", {})
        for layer, description in layers.items():
            name = f"{layer}.weight"
            # In a file that holds several models, one's layers may be named without its prefix.
            inner = [own for own in header.tensors if own.endswith(f".{name}")] if name not in weights else []
            own = weights.get(_WRAPPERS.sub("", name)) or (inner[0] if len(inner) == 1 else name)
            found[own] = _described(description)
        for name, entry in header.tensors.items():
            if name.startswith(prefix) and name.endswith(".comfy_quant"):
                if math.prod(entry["shape"]) > _MAX_DESCRIPTION:
                    raise ValueError
                stored = _described(json.loads(read_bytes(path, header, name)))
                if found.setdefault(weight := name.removesuffix("comfy_quant") + "weight", stored) != stored:
                    raise _Contradiction(f"{weight} is described in two ways")
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
        raise _Unreadable("a format whose description cannot be read") from None
    return found


def _guessed(name: str, tensors: Mapping[str, Any]) -> Quantization | None:
    """The format of a weight without a description. A scale of bytes could be laid out in several ways."""
    dtype, scale = tensors[name]["dtype"], scale_of(name, tensors)
    if f"{name}_scale_2" in tensors or (scale and tensors[scale]["dtype"] not in _WIDE):
        raise _Unreadable("NVFP4 or MXFP8 without ComfyUI's description of its layers")
    if dtype in _FLOATS:
        return Quantization(E4M3) if scale else None
    if dtype == "I8" and scale:
        return Quantization(INT8)
    raise _Unreadable(f"integers ({dtype})")


def _check(name: str, stored: Quantization, header: Header) -> None:
    tensors, kind = header.tensors, stored.format
    if name not in tensors:
        raise _Contradiction(f"{name} is described as {kind}, but is not there")
    (weight_types, scale_types), scale = _TYPES[kind], scale_of(name, tensors)
    shape, dtype = unpacked_shape(header, name), tensors[name]["dtype"]
    if dtype not in weight_types or (len(shape) != 2 and (kind in BLOCKS or stored.rotation)):
        raise _Contradiction(f"{name} is described as {kind}, but holds {dtype} of shape {shape}")
    second, factors = (
        tensors.get(f"{name}_scale_2"),
        tensors.get(name.removesuffix("weight") + "pre_quant_scale"),
    )
    has_second = bool(second and math.prod(second["shape"]) == 1)
    if has_second != (kind == NVFP4) or not (scale or kind in (E4M3, E5M2)):
        raise _Contradiction(f"{name} does not have the scales of {kind}")
    if factors and factors["shape"] != shape[1:]:
        raise _Contradiction(f"{name} has a pre_quant_scale of shape {factors['shape']}")
    if (size := stored.rotation) and (size not in [4**n for n in range(1, 7)] or shape[1] % size):
        raise _Contradiction(f"{name}, with {shape[1]} inputs, is said to be rotated in groups of {size}")
    if scale:
        _check_scale(name, kind, shape, tensors[scale]["shape"])
        if tensors[scale]["dtype"] not in scale_types:
            raise _Contradiction(
                f"{name} is described as {kind}, but its scales are {tensors[scale]['dtype']}"
            )


def _check_scale(name: str, kind: str, weight: list[int], scale: list[int]) -> None:
    if block := BLOCKS.get(kind):
        tiles = math.ceil(weight[0] / 128) * math.ceil(weight[1] / block / 4)
        if weight[1] % block or math.prod(scale) != 128 * 4 * tiles:
            raise _Contradiction(f"{name}, of shape {weight}, has {kind} scales of shape {scale}")
    elif math.prod(scale) != 1 and not (scale[:1] == weight[:1] and math.prod(scale[1:]) == 1):
        raise _Unreadable(f"block-scaled {'int8' if kind == INT8 else 'fp8'}")


def _quantized_weights(path: str | Path, header: Header, prefix: str) -> dict[str, Quantization]:
    names = [name for name in header.tensors if name.startswith(prefix)]
    leaves = {name.rpartition(".")[2] for name in names}
    if kinds := [kind for leaf, kind in _BY_TENSOR.items() if leaf in leaves]:
        raise _Unreadable(kinds[0])
    described = _descriptions(path, header, prefix)
    # A description without a weight matters too: it may be of a rotated one that we know by another name.
    found = {
        name: stored
        for name, stored in described.items()
        if name.startswith(prefix) and (name in header.tensors or stored.format not in (E4M3, E5M2))
    }
    for stored in described.values():
        if stored.format not in _TYPES or (stored.rotation and stored.format != INT8):
            raise _Unreadable(stored.format[:60] + (" with ConvRot" if stored.rotation else ""))
    for name in names:
        if name.endswith(".weight") and name not in found and (guess := _guessed(name, header.tensors)):
            if guess.format == INT8 and any(stored.rotation for stored in described.values()):
                raise _Contradiction(f"some layers are rotated, and {name} has no description")
            found[name] = guess
    for name, stored in found.items():
        _check(name, stored, header)
    return found


def quantized_weights(
    path: str | Path, header: Header, setting: str = "model", prefix: str = ""
) -> dict[str, Quantization]:
    """The format of each quantised weight under the prefix. Raises unless all of them can be read."""
    try:
        return _quantized_weights(path, header, prefix)
    except _Unreadable as kind:
        raise UserError(
            f"{setting}: {path} is quantised as {kind}, which Safelight cannot read. "
            "Use the model's bf16, fp16, fp8 or int8 file."
        ) from None
    except _Contradiction as fault:
        raise UserError(
            f"{setting}: {path} is a quantised file in which {fault}. Download it again, or use another."
        ) from None
