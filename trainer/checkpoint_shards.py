"""A checkpoint's tensors: in one file, or in one for each rank that holds a share of their rows.

Shards have the safetensors layout of `torch.distributed.checkpoint`, whose `HuggingFaceStorageReader` loads
them. That reader is not used here, as each rank would have to download every shard.
"""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from ..store.results import Draft, Result, Store, new_generation
from .checkpoint_manager import WEIGHTS, CheckpointManager, shard_file, shards_of
from .distributed import ProcessGroup, RowShare

Tensors = dict[str, Tensor]
_PLACES = "DCP_SHARDING_INFO"


def read_tensors(
    store: Store, checkpoint: Result, name: str = WEIGHTS, share: RowShare | None = None
) -> Tensors:
    """All of each tensor, or a share of its rows, however many ranks have written them."""
    files, share = shards_of(checkpoint, name), share or RowShare()
    runs: dict[str, list[Tensor]] = defaultdict(list)
    for file in [files[share.rank]] if len(files) == share.ranks else files:
        with store.local_file(checkpoint, file) as path, safe_open(path, "pt") as opened:
            places = json.loads((opened.metadata() or {}).get(_PLACES, "{}"))
            for key in opened.keys():  # noqa: SIM118
                if not (tensor := opened.get_tensor(key)).ndim:  # the same in every shard
                    runs[key] = [tensor.clone()]
                    continue
                start, rows = (
                    (places[key]["saved_offsets"][0], places[key]["rows"]) if places else (0, len(tensor))
                )
                wanted = share.of(rows)
                runs[key].append(tensor[max(0, wanted.start - start) : max(0, wanted.stop - start)].clone())
    return {key: torch.cat(runs.pop(key)) if len(runs[key]) > 1 else runs[key][0] for key in list(runs)}


class ShardWriter:
    """Each rank puts its own shards into the store. They count once the first has written the manifest."""

    def __init__(self, manager: CheckpointManager, ranks: ProcessGroup, device: torch.device) -> None:
        self._manager, self._ranks, self._device = manager, ranks, device
        self._share, self._group = RowShare(ranks.index, ranks.count), ranks.background_group()

    def _gathered(self, value: object) -> list[Any]:
        values: list[Any] = [None] * self._ranks.count
        torch.distributed.all_gather_object(values, value, self._group)
        return values

    def on_all_ranks(self, is_so: bool) -> bool:
        """On the thread that writes."""
        return all(self._gathered(is_so))

    def _places(self, tensors: Tensors) -> str:
        own = [len(tensor) if tensor.ndim else 0 for tensor in tensors.values()]
        totals = self._ranks.all_reduce(torch.tensor(own, device=self._device)).tolist()
        places = {
            key: {
                "saved_offsets": [self._share.of(rows).start, *[0] * tensor.ndim][: tensor.ndim],
                "rows": rows,
            }
            for (key, tensor), rows in zip(tensors.items(), totals, strict=True)
        }
        return json.dumps(places)

    def prepare(self, step: int, files: Mapping[str, Tensors]) -> Callable[[Draft], None]:
        """On the thread that trains. Returns what adds all shards to a draft, on the one that writes."""
        manager, generation = self._manager, self._ranks.broadcast(new_generation())
        places = {name: self._places(tensors) for name, tensors in files.items()}

        def write(draft: Draft) -> None:
            digests = None
            try:
                with manager.store.scratch() as scratch:
                    for name, tensors in files.items():
                        save_file(tensors, scratch / shard_file(name, *self._share), {_PLACES: places[name]})
                    digests = manager.store.put_files(manager.kind, manager.key(step), generation, scratch)
            finally:  # or the others would wait for this one
                found = self._gathered(digests)
            if None in found:
                raise ConnectionError(f"process {found.index(None)} could not store its shard of step {step}")
            draft.generation = generation
            draft.stored = {name: digest for own in found for name, digest in own.items()}

        return write
