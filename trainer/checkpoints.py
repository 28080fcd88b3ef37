"""Saving and restoring all that training needs to go on."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pyarrow as pa
from safetensors.torch import load_file, save_file
from torch import Tensor

from ..configs.errors import Stale, UserError
from ..store.results import Result, Store
from ..store.tables import table_bytes
from .learner import Learner, diverged
from .trajectory import WEIGHTS, Trajectory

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


def resume(
    trajectory: Trajectory, learner: Learner, start: str | None, note: Callable[[str], None]
) -> tuple[int, Metrics]:
    """Restore the last whole checkpoint, or else begin at `start`. Returns the step and its metrics."""
    store = trajectory.store
    for checkpoint in reversed(trajectory.checkpoints()):
        try:
            weights = read_tensors(store, checkpoint)
            tensors = read_tensors(store, checkpoint, "state.safetensors")
            state = json.loads(store.read(checkpoint, "state.json"))
            metrics = store.table(checkpoint, "metrics.arrow").to_pylist()
        except Stale as error:
            note(f"{error}, so training goes on from before it.")
            store.discard(checkpoint)
            continue
        learner.restore(weights, _unflattened(state, tensors))
        return checkpoint.info["step"], metrics
    try:
        learner.start(read_tensors(store, store.required(start)) if start else None)
    except Stale:
        raise UserError(
            'train.start_from: the promoted checkpoint is no longer whole in the store. Use "base" once.'
        ) from None
    return 0, []


def snapshot(
    trajectory: Trajectory, learner: Learner, step: int, metrics: Metrics, role: str, milestone: bool = False
) -> Callable[[], None]:
    """Copy the state, and return what writes it, on any thread. `role` is why it is saved."""
    weights = {name: w.detach().to("cpu", copy=True).contiguous() for name, w in learner.weights.items()}
    tensors: dict[str, Tensor] = {}
    state = _flattened(learner.state(), tensors)
    rows = list(metrics)

    def write() -> None:
        if not all(weight.isfinite().all() for weight in weights.values()):
            raise diverged(step)
        with trajectory.store.draft() as draft:
            save_file(weights, draft.folder / WEIGHTS)
            (draft.folder / "state.json").write_text(json.dumps(state))
            save_file(tensors, draft.folder / "state.safetensors")
            (draft.folder / "metrics.arrow").write_bytes(_metrics_bytes(rows))
            draft.info.update(step=step, role=role, milestone=milestone)
            trajectory.store.publish(trajectory.kind, trajectory.key(step), {}, draft)
        trajectory.prune()

    return write
