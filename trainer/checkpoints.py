"""Saving and restoring all that training needs to resume."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
from safetensors.torch import load_file, save_file
from torch import Tensor

from ..configs.errors import Stale, UserError
from ..store.results import Result, Store
from ..store.tables import table_bytes
from .checkpoint_manager import WEIGHTS, CheckpointManager
from .model import on_host
from .protocol.requests import TrainRequest
from .step import TrainStep, diverged

Metrics = list[dict[str, Any]]


def read_tensors(store: Store, checkpoint: Result, name: str = WEIGHTS) -> dict[str, Tensor]:
    with store.local_file(checkpoint, name) as path:
        return {key: tensor.clone() for key, tensor in load_file(path).items()}


def _flattened(value: Any, tensors: dict[str, Tensor]) -> Any:
    """Nested state as JSON. Its tensors move into `tensors`, and their names take their place."""
    if isinstance(value, Tensor):
        tensors[name := f"state.{len(tensors)}"] = value.detach().to("cpu", copy=True).contiguous()
        return {"tensor": name}
    if isinstance(value, Mapping):
        return {"mapping": [[key, _flattened(item, tensors)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        return {type(value).__name__: [_flattened(item, tensors) for item in value]}
    return value


def _unflattened(value: Any, tensors: Mapping[str, Tensor]) -> Any:
    match value:
        case {"tensor": name}:
            return tensors[name]
        case {"mapping": pairs}:
            return {key: _unflattened(item, tensors) for key, item in pairs}
        case {"list": items}:
            return [_unflattened(item, tensors) for item in items]
        case {"tuple": items}:
            return tuple(_unflattened(item, tensors) for item in items)
    return value


def _metrics_bytes(metrics: Sequence[Mapping[str, Any]]) -> bytes:
    names = dict.fromkeys(name for row in metrics for name in row)
    return table_bytes(pa.table({name: [row.get(name) for row in metrics] for name in names}))


def _read(store: Store, checkpoint: Result) -> tuple[dict[str, Tensor], dict[str, Any], Metrics]:
    tensors = read_tensors(store, checkpoint, "state.safetensors")
    state = _unflattened(json.loads(store.read(checkpoint, "state.json")), tensors)
    return read_tensors(store, checkpoint), state, store.table(checkpoint, "metrics.arrow").to_pylist()


def resume(
    manager: CheckpointManager, train_step: TrainStep, request: TrainRequest, note: Callable[[str], None]
) -> tuple[int, Metrics]:
    """Restore the last intact checkpoint, or else the request's start. Returns the step and its metrics."""
    store, start = manager.store, request.start
    for checkpoint in reversed(manager.checkpoints()):
        try:
            weights, state, metrics = _read(store, checkpoint)
        except Stale as error:
            note(f"{error}, so training resumes from before it.")
            store.discard(checkpoint)
            continue
        train_step.restore(weights, state)
        if (step := checkpoint.info["step"]) < manager.total and not checkpoint.info.get("scheduled", True):
            metrics[-1]["probe"] = None  # a longer run would not have checked here
        return step, metrics
    try:
        if not manager.first:
            train_step.start(read_tensors(store, store.required(start)) if start else None)
            return 0, []
        if not start:
            raise store.stale(f"results/{manager.kind}")
        weights, state, metrics = _read(store, store.required(start))
    except Stale:
        raise UserError(
            f"train.resume_from: step {manager.first} is no longer intact in the store. Choose another."
            if manager.first
            else 'train.start_from: the promoted checkpoint is no longer intact. Use "base" once.'
        ) from None
    train_step.restore(weights, state if request.keeps_optimizer else state | {"optimizers": {}})
    return manager.first, [row | {"probe": None} for row in metrics]  # its checks were of other settings


def copy_state(train_step: TrainStep, step: int, metrics: Metrics) -> Callable[[Path], None]:
    """Copy the state, and return what writes it to a folder, on any thread."""
    weights = on_host(train_step.weights)
    tensors: dict[str, Tensor] = {}
    state = _flattened(train_step.state(), tensors)
    rows = list(metrics)

    def write(folder: Path) -> None:
        if not all(weight.isfinite().all() for weight in weights.values()):
            raise diverged(step)
        save_file(weights, folder / WEIGHTS)
        (folder / "state.json").write_text(json.dumps(state))
        save_file(tensors, folder / "state.safetensors")
        (folder / "metrics.arrow").write_bytes(_metrics_bytes(rows))

    return write
