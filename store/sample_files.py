"""A recipe's latest samples as plain files, in a folder whose name stays the same."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterable

from .keys import key_of
from .results import Store


def samples_folder(history: str) -> str:
    name = re.sub(r"[^\w-]+", "_", history)[:60]
    return f"samples/{name}" if name == history else f"samples/{name}-{key_of(history)[:8]}"


def _written(store: Store, folder: str) -> list[str | None]:
    """What the samples are of, and their evaluation's manifest once they are all there."""
    with contextlib.suppress(FileNotFoundError, ValueError):
        return json.loads(store.folder.read(f"{folder}/.source"))
    return [None, None]


def evaluation_shown(store: Store, folder: str) -> str | None:
    """The key of the evaluation whose samples the folder holds."""
    manifest = _written(store, folder)[1]
    return manifest and manifest.split("/")[2]


class SampleFiles:
    """They are copies, for looking at. `source` stands for the training and the prompts that they are of."""

    def __init__(self, store: Store, history: str, source: str) -> None:
        self._store, self._folder, self._source = store, samples_folder(history), source
        self.location = store.folder.location(self._folder)

    def holds(self, evaluation: str) -> bool:
        return _written(self._store, self._folder) == [self._source, evaluation]

    def add(self, files: Iterable[tuple[str, bytes]], evaluation: str | None = None) -> None:
        """Those of another source go first."""
        folder, marker = self._store.folder, f"{self._folder}/.source"
        if not self._store.contains(marker):
            return
        if _written(self._store, self._folder)[0] != self._source:
            for name in folder.walk(self._folder):
                if re.fullmatch(r"step\d+-prompt\d+-seed\d+\.png", name.removeprefix(f"{self._folder}/")):
                    self._store.remove(name)
        folder.write(marker, json.dumps([self._source, None]).encode())
        for name, data in files:
            folder.write(f"{self._folder}/{name}", data)
        folder.write(marker, json.dumps([self._source, evaluation]).encode())
