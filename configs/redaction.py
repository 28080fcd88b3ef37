"""Removing credentials from text that libraries wrote, before it is logged or shown."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator

from .locations import SECRET_PARAMETERS

_MASK = "***"
_SECRET_NAME = re.compile(r"KEY|SECRET|TOKEN|PASSWORD|CREDENTIAL|CONNECTION_STRING|AUTH|_SAS", re.IGNORECASE)
_SHORTEST = 8  # a shorter value, such as "false", would match ordinary words
_SECRET_TEXT = re.compile(
    r"(?<=://)(?:[^/\s@]+|[^/\s@:]+:(?!\d+/)[^\s@]+)(?=@)"  # a URL's user and password
    rf"|(?<=[?#])[^\s'\"]*(?:{SECRET_PARAMETERS})[^\s'\"]*=[^\s'\"]*"  # a signed URL's query
    r"|(?<=Bearer )[^\s'\"]+"
    r"|\bhf_[a-z0-9]{30,}",
    re.IGNORECASE,
)


def _secrets(name: str, value: object) -> Iterator[str]:
    if isinstance(value, dict):
        for inner_name, inner in value.items():
            yield from _secrets(f"{name}_{inner_name}", inner)
    elif isinstance(value, str):
        if _SECRET_NAME.search(name) and len(value) >= _SHORTEST:
            yield value
        if name.startswith("FSSPEC_") and value.startswith("{"):
            try:
                yield from _secrets(name, json.loads(value))
            except ValueError:
                yield value


def known_secrets() -> list[str]:
    """Those in the environment, the longest first."""
    secrets = {secret for name, value in dict(os.environ).items() for secret in _secrets(name, value)}
    return sorted(secrets, key=len, reverse=True)


def without(secrets: list[str], text: str) -> str:
    for secret in secrets:
        text = text.replace(secret, _MASK)
    return text


def redacted(text: str) -> str:
    """The text without the environment's secrets, and without anything that is shaped like one."""
    return _SECRET_TEXT.sub(_MASK, without(known_secrets(), text))
