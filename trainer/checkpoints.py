"""Saving and restoring all that training needs to resume."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pyarrow as pa
from safetensors.torch import save_file
from torch import Tensor

from ..configs.errors import Stale, UserError
from ..store.results import Draft, Result, Store
from ..store.tables import table_bytes
from .checkpoint_manager import WEIGHTS, CheckpointManager
from .checkpoint_shards import ShardWriter, Tensors, read_tensors
from .distributed import ProcessGroup, RowShare
from .model import on_host
from .protocol.requests import TrainRequest
from .step import TrainStep, diverged

Metrics = list[dict[str, Any]]
_STATE = "state.safetensors"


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


def _read(
    store: Store, checkpoint: Result, share: RowShare | None
) -> tuple[Tensors, dict[str, Any], Metrics]:
    tensors = read_tensors(store, checkpoint, _STATE, share)
    state = _unflattened(json.loads(store.read(checkpoint, "state.json")), tensors)
    metrics = store.table(checkpoint, "metrics.arrow").to_pylist()
    return read_tensors(store, checkpoint, WEIGHTS, share), state, metrics


def resume(
    manager: CheckpointManager,
    train_step: TrainStep,
    ranks: ProcessGroup,
    request: TrainRequest,
    note: Callable[[str], None],
) -> tuple[int, Metrics]:
    """Restore the last intact checkpoint, or else the request's start. Returns the step and its metrics."""
    store, start, share = manager.store, request.start, train_step.share
    for checkpoint in reversed(ranks.broadcast(manager.checkpoints() if ranks.is_main else [])):
        damage = None
        try:
            weights, state, metrics = _read(store, checkpoint, share)
        except Stale as error:
            damage = str(error)
        if ranks.any(bool(damage)):  # each may have read a shard of its own
            damage = damage or f"A shard of {checkpoint.folder} is damaged"
            note(f"{damage}, so training resumes from before it.")
            if ranks.is_main:
                store.discard(checkpoint)
            continue
        train_step.restore(weights, state)
        if (step := checkpoint.info["step"]) < manager.total and not checkpoint.info.get("scheduled", True):
            metrics[-1]["probe"] = None  # a longer run would not have checked here
        return step, metrics
    try:
        if not manager.first:
            train_step.start(read_tensors(store, store.required(start), WEIGHTS, share) if start else None)
            return 0, []
        if not start:
            raise store.stale(f"results/{manager.kind}")
        weights, state, metrics = _read(store, store.required(start), share)
    except Stale:
        raise UserError(
            f"train.resume_from: step {manager.first} is no longer intact in the store. Choose another."
            if manager.first
            else 'train.start_from: the promoted checkpoint is no longer intact. Use "base" once.'
        ) from None
    train_step.restore(weights, state if request.keeps_optimizer else state | {"optimizers": {}})
    return manager.first, [row | {"probe": None} for row in metrics]  # its checks were of other settings


def copy_state(
    train_step: TrainStep, step: int, metrics: Metrics, shards: ShardWriter | None = None
) -> Callable[[Draft], None]:
    """Copy the state, and return what writes it to a draft, on any thread. With `shards`, all ranks do."""
    files: dict[str, Tensors] = {WEIGHTS: on_host(train_step.weights), _STATE: {}}
    state, rows = _flattened(train_step.state(), files[_STATE]), list(metrics)
    write_shards = shards.prepare(step, files) if shards else None

    def write(draft: Draft) -> None:
        is_finite = all(weight.isfinite().all() for weight in files[WEIGHTS].values())
        if shards:
            is_finite = shards.on_all_ranks(is_finite)
        if not is_finite:
            raise diverged(step)
        if write_shards:
            write_shards(draft)
        else:
            for name, tensors in files.items():
                save_file(tensors, draft.folder / name)
        (draft.folder / "state.json").write_text(json.dumps(state))
        (draft.folder / "metrics.arrow").write_bytes(_metrics_bytes(rows))

    return write
