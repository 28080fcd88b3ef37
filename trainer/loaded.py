"""The models that stay in the worker from one request to the next, so that a job loads each of them once."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from .gpu_lock import GpuLock

Model = TypeVar("Model")
VAE, TEXT, DENOISER, SCORER = "VAE", "text encoder", "denoiser", "scorer"


class LoadedModels:
    """A slot holds one model, under a key of all that shaped it. No request relies on finding it there."""

    def __init__(self) -> None:
        self._slots: dict[str, tuple[object, Any]] = {}
        self.gpu = GpuLock()

    def get(self, slot: str, key: object, load: Callable[[], Model]) -> Model:
        if slot not in self._slots or self._slots[slot][0] != key:
            self.drop(slot)
            self.put(slot, key, load())
        return self._slots[slot][1]

    def put(self, slot: str, key: object, model: object) -> None:
        self._slots[slot] = key, model

    def drop(self, *kinds: str) -> None:
        """Forget the slots whose names start so. Whoever still uses such a model keeps it in memory."""
        self._slots = {slot: held for slot, held in self._slots.items() if not slot.startswith(kinds)}

    def offload_vae(self) -> None:
        """Move it to the host, where it is small. It goes back by itself when it is next used."""
        if VAE in self._slots:
            for network in self._slots[VAE][1].values():
                network.to("cpu")
