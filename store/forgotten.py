"""The digests of the images that were forgotten. Every scan into the store skips them."""

from __future__ import annotations

import json
from collections.abc import Iterable

from ..configs.errors import SafelightError
from .results import Store

_FILE = "forgotten.json"


def forgotten_images(store: Store) -> set[str]:
    try:
        return set(json.loads(store.folder.read(_FILE)))
    except (FileNotFoundError, NotADirectoryError):
        return set()
    except (ValueError, TypeError):
        raise SafelightError(
            f"{store.folder.location(_FILE)} is damaged. Restore it, or delete it and run `forget` again."
        ) from None


def add_forgotten(store: Store, digests: Iterable[str]) -> None:
    store.folder.write(_FILE, json.dumps(sorted(forgotten_images(store).union(digests)), indent=1).encode())
