"""One component of a model, as its config and weight files describe it."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from ...configs.errors import UserError


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (FileNotFoundError, NotADirectoryError):
        raise UserError(f"{path} is missing. The model's folder is incomplete; download it again.") from None
    except (ValueError, TypeError):
        raise UserError(f"{path} is not a JSON object. Download the model again.") from None


class Component(BaseModel, frozen=True):
    folder: str
    """Where its config.json is; empty if its config is built in."""
    config: dict[str, Any]
    files: tuple[str, ...]
    """Its weights; none if they are still on the hub."""
    prefix: str | None = None
    """What its tensors' names start with in a single file; None in a diffusers folder."""
    is_scaled: bool = False
    """Whether it has quantised weights with scales."""
    formats_digest: str | None = None
    """Of the layers' formats that their tensors do not show, such as a rotation in the file's metadata."""
