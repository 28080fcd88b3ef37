"""Values as other trainers spell them. Each function raises ValueError for one that it cannot read."""

from __future__ import annotations

import re
from typing import Any


def flag(value: Any) -> bool:
    return str(value).lower() not in ("false", "0", "none", "")


def whole(value: Any) -> int:
    if (number := float(value)) != int(number):
        raise ValueError(value)
    return int(number)


def location(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError(value)
    return value.replace("\\", "/")


def extension(value: Any) -> str:
    if not re.fullmatch(r"\.?\w+", value):
        raise ValueError(value)
    return f".{value.lstrip('.')}"


def sides(value: Any) -> int | list[int]:
    numbers = [whole(part) for part in (value if isinstance(value, list) else str(value).split(","))]
    return numbers[0] if len(set(numbers)) == 1 else numbers


def precision(value: Any) -> str:
    short = {"no": "float32", "float": "float32", "fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
    return short.get(value) or {name: name for name in short.values()}[value.lower().replace("_", "")]


def hub_file(value: Any) -> str:
    """A file's page on the hub as the URL of the file."""
    return re.sub(
        r"^https://huggingface\.co/([^/]+/[^/]+)/(?:blob|resolve)/main/", r"hf://\1/", location(value)
    )


def is_off(value: Any) -> bool:
    return value in (None, False, [], {}) or str(value).lower() in ("", "0", "0.0", "false", "none")
