"""Operators and live tensors in one pass of each full-size model, plain and fused. Needs no GPU.

    python benchmarks/operators.py

The tensors are fakes that have shapes and no values, under the CPU's bfloat16 autocast. Views are not
counted. On a card some operators are several kernels, and the allocator and libraries take more memory.
"""

from __future__ import annotations

import sys
from unittest import mock

import _support  # noqa: F401
import torch
from architectures import build
from full_size import Tally, batch_of, converted, full_size_family
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.checkpoint import checkpoint

from safelight.trainer.executors.eager import EagerExecutor
from safelight.trainer.executors.fusion import fusion_of
from safelight.trainer.families.base import Batch
from safelight.trainer.methods import Trainable

ROWS = (
    ("sdxl", "lora", 1024, False),
    ("sdxl", "lllite", 1024, False),
    ("sd15", "lora", 512, False),
    ("flux", "lora", 1024, True),
    ("anima", "lora", 1024, False),
    ("krea2", "lora", 1024, True),
    ("z-image", "lora", 1024, True),
)


def one_pass(name: str, kind: str, side: int, *, float8: bool, fused: bool, checkpointing: bool) -> Tally:
    family = full_size_family(name, torch.device("cpu"), method={"kind": kind}, train={"float8": float8})
    tally = Tally()
    network = build(name, family.denoiser, "meta").bfloat16()
    with FakeTensorMode(allow_non_fake_inputs=True), mock.patch("torch.nn.Module._apply", converted):
        fakes = {key: torch.empty(t.shape, dtype=t.dtype) for key, t in network.state_dict().items()}
        network.load_state_dict(fakes, assign=True)
        del fakes
        components = {family.denoiser: family.placed(family.denoiser, network, fused=fused)}
        if checkpointing:
            network.enable_gradient_checkpointing(
                lambda *arguments: checkpoint(*arguments, use_reentrant=False, preserve_rng_state=False)
            )
        method = Trainable(family, components)

        def loss(batch: Batch) -> torch.Tensor:
            method.receive(batch)
            with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
                return family.loss(components, batch)

        executor, batch = EagerExecutor(loss, list(method.weights.values())), batch_of(name, side)
        tally.watch([list(network.parameters()), executor.gradients, batch])
        with tally:
            executor.optimizations = [fusion_of(family, components, torch.bfloat16)] if fused else []
            tally.operators = 0
            executor.run(batch)
    return tally


def main() -> None:
    for name, kind, side, float8 in [row for row in ROWS if row[0] in sys.argv or len(sys.argv) == 1]:
        for fused, checkpointing in ((False, False), (True, False), (True, True)):
            tally = one_pass(name, kind, side, float8=float8, fused=fused, checkpointing=checkpointing)
            applies = {"float8": float8, "fused": fused, "plain": not fused, "checkpointing": checkpointing}
            optimizations = [word for word, is_so in applies.items() if is_so]
            label = f"{name} {kind} {side}², {', '.join(optimizations)}"
            print(f"{label:48} {tally.operators:7,} operators {tally.peak / 2**30:6.1f} GiB", flush=True)


if __name__ == "__main__":
    main()
