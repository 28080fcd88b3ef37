"""Quantised weight files: scaled fp8 is read, and every other kind is refused by name."""

from __future__ import annotations

import json
import math
from collections.abc import Container
from pathlib import Path
from typing import Any

from ...configs.errors import UserError
from .headers import Header, read_bytes

_FLOATS = ("F64", "F32", "F16", "BF16", "F8_E4M3", "F8_E5M2")
_READABLE = ("float8_e4m3fn", "float8_e5m2")
_SCALES = ("weight_scale", "scale_weight")
# The scale of a layer's input matters only to a kernel that multiplies in fp8.
_BOOKKEEPING = (*_SCALES, "input_scale", "scale_input", "scaled_fp8", "comfy_quant")
_BY_TENSOR = {
    "bitsandbytes__nf4": "bitsandbytes NF4",
    "bitsandbytes__fp4": "bitsandbytes FP4",
    "SCB": "bitsandbytes int8",
    "weight_scale_2": "NVFP4",
    "weight_scale_inv": "block-scaled fp8",
    "wscales": "SVDQuant (Nunchaku)",
    "qweight": "packed integers (SVDQuant, GPTQ or AWQ)",
    "_data": "Quanto",
}
_MAX_DESCRIPTION = 10_000


def scale_of(weight: str, names: Container[str]) -> str | None:
    """The name of the tensor that an fp8 weight has to be multiplied by."""
    stem, _, leaf = weight.rpartition(".")
    return next((name for end in _SCALES if leaf == "weight" and (name := f"{stem}.{end}") in names), None)


def is_bookkeeping(name: str) -> bool:
    return name.rpartition(".")[2] in _BOOKKEEPING


def _format_of(description: Any) -> str:
    if isinstance(description, str):
        return description
    rotated = any("rot" in key and value for key, value in description.items())
    return f"{description['format']}{' with rotated weights (ConvRot)' * rotated}"


def _declared_formats(path: str | Path, header: Header, prefix: str) -> set[str]:
    """ComfyUI describes each quantised layer in the metadata, or in a tensor of JSON beside its weight."""
    try:
        layers = json.loads(header.metadata.get("_quantization_metadata", "{}")).get("layers", {})
        descriptions = list(layers.values())
        for name, entry in header.tensors.items():
            if name.startswith(prefix) and name.endswith(".comfy_quant"):
                if math.prod(entry["shape"]) > _MAX_DESCRIPTION:
                    raise ValueError
                descriptions.append(json.loads(read_bytes(path, header, name)))
        return set(map(_format_of, descriptions))
    except (ValueError, KeyError, AttributeError, RecursionError):
        return {"a format whose description cannot be read"}


def _unreadable(path: str | Path, header: Header, prefix: str) -> str | None:
    tensors = {name: entry for name, entry in header.tensors.items() if name.startswith(prefix)}
    leaves = {name.rpartition(".")[2] for name in tensors}
    if kinds := [kind for leaf, kind in _BY_TENSOR.items() if leaf in leaves]:
        return kinds[0]
    if kinds := sorted(_declared_formats(path, header, prefix) - set(_READABLE)):
        return kinds[0][:60]
    for name, entry in tensors.items():
        if name.endswith(".weight") and entry["dtype"] not in _FLOATS:
            return f"integers ({entry['dtype']})"
        if scale := scale_of(name, tensors):
            shape, rows = tensors[scale]["shape"], entry["shape"][:1]
            if tensors[scale]["dtype"] not in _FLOATS[:4]:
                return "MXFP8"
            if math.prod(shape) != 1 and not (shape[:1] == rows and math.prod(shape[1:]) == 1):
                return "block-scaled fp8"
    return None


def refuse_unreadable(path: str | Path, header: Header, setting: str, prefix: str = "") -> None:
    if kind := _unreadable(path, header, prefix):
        raise UserError(
            f"{setting}: {path} is quantised as {kind}, which Safelight cannot read. "
            "Use the model's bf16, fp16 or fp8 file."
        )
