"""A component's weight files: their local copies, their size, and the digest of their tensors."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...configs.errors import UserError
from ...configs.locations import PICKLES, is_url
from ...store.digests import Digests
from ...store.folder import Folder
from ...store.keys import digest_chunks, key_of
from ...store.local_cache import cache_home
from .components import Component
from .headers import read_header
from .quantization import is_bookkeeping, unpacked_shape

# Config entries that say how a model was saved, not what it computes.
_BOOKKEEPING = ("transformers_version", "dtype", "torch_dtype", "architectures")


def parameter_count(component: Component) -> int:
    return sum(
        math.prod(unpacked_shape(header, name))
        for header in map(read_header, component.files)
        for name in header.tensors
        if name.startswith(component.prefix or "") and not is_bookkeeping(name)
    )


def essentials(config: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in config.items() if name[0] != "_" and name not in _BOOKKEEPING}


def component_digest(component: Component, digests: Digests) -> str:
    """Covers the config and each tensor's name, type, shape and bytes, and not how they lie in files."""
    prefix, files = component.prefix or "", [Folder.of_file(path) for path in component.files]
    fingerprints = [stat.fingerprint if (stat := folder.stat(name)) else "" for folder, name in files]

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

    fingerprint = " ".join(fingerprints) if all(fingerprints) else ""
    tensors = digests.remembered(f"tensors {prefix} {component.files}", fingerprint, hash_tensors)
    config = json.dumps(essentials(component.config), sort_keys=True)
    # Release 0.1 ignored fp8 scales, so what it cached from such a file is wrong.
    marks = {"scaled": component.is_scaled, "formats": component.formats_digest}
    return key_of({"tensors": tensors, "config": config, **{name: v for name, v in marks.items() if v}})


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
        if wanted and not (copy.stat(file) and fetched.recall(file, stat.fingerprint)):
            remote.fetch(file, copy)
            fetched.remember(file, stat.fingerprint, "fetched")
    fetched.save()
    return home / name
