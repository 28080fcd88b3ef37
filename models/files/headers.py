"""Safetensors files read as plain bytes, without torch."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from ...configs.errors import UserError
from ...configs.locations import PICKLES

_MAX_HEADER = 100 * 2**20
_NUMPY_TYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}


class Header(NamedTuple):
    tensors: dict[str, dict[str, Any]]
    metadata: dict[str, str]
    body: int


class StoredTensor(NamedTuple):
    """Where a model's parameter lies in its file."""

    name: str
    rows: tuple[slice, ...] = ()
    """The runs of that tensor's rows that make it up; none for the whole tensor."""
    transposed: bool = False


def pickle_refused(setting: str, path: str | Path) -> UserError:
    return UserError(
        f"{setting}: {path} is a pickle, which can run code when loaded. Use its .safetensors version."
    )


def read_header(path: str | Path, setting: str = "model") -> Header:
    if str(path).lower().endswith(PICKLES):
        raise pickle_refused(setting, path)
    try:
        with open(path, "rb") as file:
            start = file.read(8)
            length = int.from_bytes(start, "little")
            if start == b"version ":
                raise UserError(
                    f"{setting}: {path} is a Git LFS pointer. Run `git lfs pull` to get the weights."
                )
            if start.startswith(b"GGUF"):
                raise UserError(
                    f"{setting}: {path} is a GGUF file, which Safelight cannot read. "
                    "Use the model's bf16, fp16 or fp8 .safetensors file."
                )
            if length > _MAX_HEADER:
                raise ValueError
            tensors = json.loads(file.read(length))
        metadata = tensors.pop("__metadata__", None) or {}
        end = max(entry["data_offsets"][1] for entry in tensors.values())
    except (FileNotFoundError, IsADirectoryError):
        raise UserError(f"{setting}: there is no file {path}. Check the path.") from None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise UserError(f"{setting}: {path} is not a safetensors file. Download it again.") from None
    if os.path.getsize(path) < 8 + length + end:
        raise UserError(f"{setting}: {path} is cut short. Download it again.")
    try:  # the library checks that the types, shapes and offsets agree
        with safe_open(path, "numpy", backend="pread"):
            pass
    except SafetensorError:
        raise UserError(
            f"{setting}: {path} has a header that does not describe its contents. Download it again."
        ) from None
    return Header(tensors, metadata, 8 + length)


def read_bytes(path: str | Path, header: Header, name: str) -> bytes:
    start, end = header.tensors[name]["data_offsets"]
    with open(path, "rb") as file:
        file.seek(header.body + start)
        return file.read(end - start)


def read_floats(path: str | Path, header: Header, name: str) -> np.ndarray | None:
    """One tensor as float32; None if numpy has no such type."""
    entry = header.tensors[name]
    if entry["dtype"] not in _NUMPY_TYPES:
        return None
    values = np.frombuffer(read_bytes(path, header, name), _NUMPY_TYPES[entry["dtype"]])
    if entry["dtype"] == "BF16":  # the upper half of a float32
        values = (values.astype("<u4") << 16).view("<f4")
    return values.astype(np.float32).reshape(entry["shape"])
