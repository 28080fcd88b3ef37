"""Trading time for memory: the plans there are, the batches to try them on, and the search among them."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..device import allowed_vram
from ..families.base import Batch, references_in

_EIGHTHS = 8
_MOST_SLACK, _SLACK_SHARE = 2**28, 1 / 32


class MemoryPlan(NamedTuple):
    checkpointing: float
    """The share of the blocks that are computed again in the backward pass."""
    micro_batch: int


def memory_plans(batch_size: int, checkpointing: bool | None) -> list[MemoryPlan]:
    """Each is slower than the one before, and needs less. A smaller batch costs less than recomputing."""
    sizes = {math.ceil(batch_size / 2**halvings) for halvings in range(batch_size.bit_length() + 1)}
    plans = [MemoryPlan(float(bool(checkpointing)), size) for size in sorted(sizes, reverse=True)]
    if checkpointing is None:
        plans += [MemoryPlan(eighths / _EIGHTHS, 1) for eighths in range(1, _EIGHTHS + 1)]
    return plans


def first_fitting(plans: Sequence[MemoryPlan], fits: Callable[[MemoryPlan], bool]) -> MemoryPlan:
    """The first plan is tried first, as it often fits. The others are bisected."""
    index = 0 if fits(plans[0]) else bisect.bisect_left(plans, True, lo=1, key=fits)
    if index == len(plans):
        raise torch.OutOfMemoryError("out of memory with one image at a time")
    return plans[index]


def slack(device: torch.device) -> Tensor:
    """Memory to hold during a trial, since what only just fits would later fail on a hole in the VRAM."""
    size = min(_MOST_SLACK, _SLACK_SHARE * allowed_vram(device))
    return torch.empty(int(size), dtype=torch.uint8, device=device)


def _extent(batch: Batch) -> tuple[int, ...]:
    """The number of rows; each row's latents, text and references in size; then what else takes memory."""
    text = next((batch[name][0].numel() for name in ("prompt_embeds", "ids") if name in batch), 0)
    is_masked = "prompt_mask" in batch and "all_attended" not in batch
    references = sum(latents[0].numel() for latents in references_in(batch))
    return len(batch["latents"]), batch["latents"][0].numel(), text, references, is_masked, "target" in batch


def hungriest(batches: Sequence[Batch]) -> list[Batch]:
    """The batches that no other exceeds in every respect, the one with most values first.

    Text shares a transformer's sequence, so a smaller image with a longer caption can need more memory.
    """
    by_extent = {_extent(batch): batch for batch in batches}

    def is_exceeded(extent: tuple[int, ...]) -> bool:
        return any(other != extent and all(map(int.__ge__, other, extent)) for other in by_extent)

    kept = [extent for extent in by_extent if not is_exceeded(extent)]
    return [by_extent[extent] for extent in sorted(kept, key=lambda e: e[0] * sum(e[1:4]), reverse=True)]
