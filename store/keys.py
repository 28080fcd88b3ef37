"""Keys, digests, and the comparison that explains why a key changed."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from blake3 import blake3

_canonical = json.JSONEncoder(sort_keys=True, separators=(",", ":"), allow_nan=False).encode
_DIGEST = re.compile(r"[0-9a-f]{32}")


def digest(data: bytes | memoryview) -> str:
    return blake3(data).hexdigest(16)


def digest_chunks(chunks: Iterable[bytes]) -> str:
    hasher = blake3()
    for chunk in chunks:
        hasher.update(chunk)
    return hasher.hexdigest(16)


def digest_lines(lines: Iterable[str]) -> str:
    return digest_chunks(f"{len(line)}:{line}".encode(errors="surrogatepass") for line in lines)


def key_of(inputs: Any) -> str:
    """The hash of canonical JSON."""
    return digest(_canonical(inputs).encode())


def checksummed(fields: Mapping[str, Any], indent: int | None = None) -> bytes:
    """JSON that carries its own checksum."""
    return json.dumps({**fields, "checksum": key_of(fields)}, indent=indent).encode()


def verified_json(data: bytes) -> dict[str, Any] | None:
    """The fields of `checksummed` JSON; None if it is damaged."""
    try:
        fields = json.loads(data)
        return fields if fields.pop("checksum") == key_of(fields) else None
    except (ValueError, KeyError, TypeError, AttributeError):
        return None


def seed_of(*parts: Any) -> int:
    """A seed that depends on nothing but `parts`."""
    return int(key_of(parts)[:15], 16)


def changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """What differs between two sets of inputs, as in `learning_rate 1e-4 → 5e-5`."""
    before, after = dict(_leaves(old)), dict(_leaves(json.loads(_canonical(new))))
    told = []
    for path in sorted(before.keys() | after.keys()):
        was, now = before.get(path), after.get(path)
        if was != now:
            opaque = any(_DIGEST.search(str(value)) or len(str(value)) > 60 for value in (was, now))
            told.append(f"{path[-1]} changed" if opaque else f"{path[-1]} {_shown(was)} → {_shown(now)}")
    return list(dict.fromkeys(told))


def _leaves(tree: Mapping[str, Any], path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    for name, value in tree.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, (*path, name))
        else:
            yield (*path, name), value


def _shown(value: Any) -> str:
    if value is None:
        return "default"
    if isinstance(value, float) and 0 < abs(value) < 0.01:
        return re.sub(r"\.?0*e-0?", "e-", f"{value:.8e}")
    return json.dumps(value, ensure_ascii=False)
