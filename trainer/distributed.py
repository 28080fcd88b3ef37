"""The processes that train together, through accelerate. With one, every call here is the identity."""

from __future__ import annotations

from datetime import timedelta
from typing import NamedTuple, TypeVar

import torch
from accelerate import PartialState
from accelerate.utils import broadcast_object_list
from torch import Tensor

_PATIENCE = timedelta(hours=1)  # the others wait while the main process measures, or uploads a checkpoint
Value = TypeVar("Value")


class RowShare(NamedTuple):
    """The rows of each tensor that one of several ranks holds. By default, all of them."""

    rank: int = 0
    ranks: int = 1

    def of(self, rows: int) -> slice:
        """As FSDP divides them, with `torch.chunk`. The last ranks may get none."""
        size = -(-rows // self.ranks)
        return slice(min(rows, self.rank * size), min(rows, (self.rank + 1) * size))


class ProcessGroup:
    def __init__(self, device: torch.device) -> None:
        # From the variables that the parent sets, as torchrun would. It also picks this process's GPU.
        self._state = PartialState(cpu=device.type == "cpu", timeout=_PATIENCE)
        self.index, self.count = self._state.process_index, self._state.num_processes

    @property
    def is_main(self) -> bool:
        return self.index == 0

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sum over the ranks in place, since the gradients' buffer must stay where the graphs write it."""
        if self.count > 1:
            torch.distributed.all_reduce(tensor)
        return tensor

    def any(self, is_so: bool) -> bool:
        if self.count == 1:
            return is_so
        return bool(self.all_reduce(torch.tensor(float(is_so), device=self._state.device)))

    def background_group(self) -> torch.distributed.ProcessGroup:
        """For another thread, whose exchanges must not mix with those of the steps. All ranks call it."""
        return torch.distributed.new_group(backend="gloo", timeout=_PATIENCE)

    def broadcast(self, value: Value) -> Value:
        """Return the main process's value on every rank."""
        return broadcast_object_list([value])[0] if self.count > 1 else value
