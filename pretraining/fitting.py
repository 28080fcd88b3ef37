"""The pre-training loop."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from unittest import mock

import torch
from torch import Tensor, nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_clock = time.process_time if DEVICE == "cpu" else time.monotonic


def fit(
    modules: list[nn.Module],
    loss: Callable[[], Tensor],
    seconds: float,
    rate: float,
    matrices: Sequence[Tensor] = (),
    bfloat16: bool = DEVICE == "cuda",
) -> None:
    """AdamW, and Muon for `matrices`. The rate falls to zero over the second half of the time."""
    parameters = [p for module in modules for p in module.to(DEVICE).train().parameters() if p.requires_grad]
    others = [p for p in parameters if not any(p is matrix for matrix in matrices)]
    optimizers: list[torch.optim.Optimizer] = [
        torch.optim.AdamW(others, rate, (0.9, 0.98), weight_decay=0.01, fused=True)
    ]
    if matrices:
        optimizers.append(torch.optim.Muon(matrices, rate, weight_decay=0.05, adjust_lr_fn="match_rms_adamw"))
    start, step, total = _clock(), 0, 0.0
    while step == 0 or (_clock() - start) < seconds:
        step, done = step + 1, (_clock() - start) / seconds
        with torch.autocast(DEVICE, torch.bfloat16, enabled=bfloat16):
            value = loss()
        value.backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = rate * min(step / 100, 1, (1 - done) / 0.5)
            # Muon computes in bfloat16, which on a CPU without it takes twice as long as all the rest.
            with mock.patch.object(Tensor, "bfloat16", Tensor.bfloat16 if bfloat16 else Tensor.clone):
                optimizer.step()
            optimizer.zero_grad()
        start = _clock() if step == 1 else start  # the first step compiles
        total += value.item()
        if step % 200 == 0:
            print(f"step {step} ({done:.0%}) loss {total / 200:.4f}", flush=True)
            total = 0.0
