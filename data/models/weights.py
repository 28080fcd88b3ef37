"""Safetensors files read as plain bytes: their headers, and the digest of a component's tensors."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...configs.errors import UserError
from ...configs.locations import PICKLES, is_url
from ...store.digests import Digests
from ...store.folder import Folder
from ...store.keys import digest_chunks, key_of
from ...store.nearby import cache_home
from .description import Component

_MAX_HEADER = 100 * 2**20
# Config entries that say how a model was saved, not what it computes.
_BOOKKEEPING = ("transformers_version", "dtype", "torch_dtype", "architectures")


class Header(NamedTuple):
    tensors: dict[str, dict[str, Any]]
    metadata: dict[str, str]
    body: int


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
            if length > _MAX_HEADER:
                raise ValueError
            tensors = json.loads(file.read(length))
        metadata = tensors.pop("__metadata__", None) or {}
        end = max(entry["data_offsets"][1] for entry in tensors.values())
    except (FileNotFoundError, IsADirectoryError):
        raise UserError(f"{setting}: there is no file {path}. Check the path.") from None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UserError(f"{setting}: {path} is not a safetensors file. Download it again.") from None
    if os.path.getsize(path) < 8 + length + end:
        raise UserError(f"{setting}: {path} is cut short. Download it again.")
    return Header(tensors, metadata, 8 + length)


def read_floats(path: str | Path, header: Header, name: str) -> np.ndarray:
    entry = header.tensors[name]
    dtype = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}[entry["dtype"]]
    values = np.fromfile(
        path, dtype, math.prod(entry["shape"]), offset=header.body + entry["data_offsets"][0]
    )
    if entry["dtype"] == "BF16":  # the upper half of a float32
        values = (values.astype("<u4") << 16).view("<f4")
    return values.astype(np.float32).reshape(entry["shape"])


def parameter_count(component: Component) -> int:
    entries = (item for path in component.files for item in read_header(path).tensors.items())
    return sum(
        math.prod(entry["shape"]) for name, entry in entries if name.startswith(component.prefix or "")
    )


def essentials(config: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in config.items() if name[0] != "_" and name not in _BOOKKEEPING}


def component_digest(component: Component, digests: Digests) -> str:
    """Covers the config and each tensor's name, type, shape and bytes, and not how they lie in files."""
    prefix, files = component.prefix or "", [Folder.of_file(path) for path in component.files]
    stamps = [stat.stamp if (stat := folder.stat(name)) else "" for folder, name in files]

    def hash_tensors() -> str:
        found = {}
        for folder, file in files:
            header = read_header(folder.location(file))
            for name, entry in sorted(header.tensors.items(), key=lambda item: item[1]["data_offsets"]):
                if name.startswith(prefix):
                    start, end = entry["data_offsets"]
                    content = digest_chunks(folder.chunks(file, header.body + start, end - start))
                    found[name.removeprefix(prefix)] = (entry["dtype"], entry["shape"], content)
        return key_of(found)

    stamp = " ".join(stamps) if all(stamps) else ""
    tensors = digests.remembered(f"tensors {prefix} {component.files}", stamp, hash_tensors)
    return key_of({"tensors": tensors, "config": json.dumps(essentials(component.config), sort_keys=True)})


def on_this_machine(location: str, setting: str) -> Path:
    """A local path as it is; a file or folder at a URL by way of a copy in the user's cache folder."""
    if not is_url(location):
        return Path(location)
    remote, name = Folder.of_file(location)
    stat = remote.stat(name)
    files = {name: stat} if stat else remote.walk(name, skip=lambda part: part.startswith("."))
    if not files:
        raise UserError(f"{setting}: there is nothing at {location}. Check the URL.")
    home = cache_home() / "files" / key_of(location)
    copy = Folder(str(home))
    fetched = Digests(copy)
    for file in copy.walk(name).keys() - files.keys():
        copy.remove(file)
    for file, stat in files.items():
        wanted = file == name or not file.endswith(PICKLES)
        if wanted and not (copy.stat(file) and fetched.recall(file, stat.stamp)):
            remote.fetch(file, copy)
            fetched.remember(file, stat.stamp, "fetched")
    fetched.save()
    return home / name
