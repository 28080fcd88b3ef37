"""Operators and live tensors in one pass of each full-size model, plain and fused. Needs no GPU.

    python benchmarks/operators.py

The tensors are fakes that have shapes and no values, under the CPU's bfloat16 autocast. Views are not
counted. On a card some operators are several kernels, and the allocator and libraries take more memory.
"""

from __future__ import annotations

import sys
import tempfile
import weakref
from typing import Any
from unittest import mock

import torch
from architectures import build
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from safelight.configs import load_recipe
from safelight.models.defaults import with_defaults
from safelight.models.sources import find_model
from safelight.trainer.executors.eager import EagerExecutor
from safelight.trainer.executors.fusion import fusion_of
from safelight.trainer.families import family_of
from safelight.trainer.families.base import Batch, Family
from safelight.trainer.methods import Trainable

TEXT: dict[str, tuple[int, ...]] = {
    "sd15": (77, 768, 0),
    "sd21": (77, 1024, 0),
    "sdxl": (77, 2048, 1280),
    "flux": (512, 4096, 768),
}
TEXT |= {"anima": (512, 1024, 0), "krea2": (64, 12, 2560, 0), "z-image": (64, 2560, 0)}
ROWS = (
    ("sdxl", "lora", 1024, False),
    ("sdxl", "lllite", 1024, False),
    ("sd15", "lora", 512, False),
    ("flux", "lora", 1024, True),
    ("anima", "lora", 1024, False),
    ("krea2", "lora", 1024, True),
    ("z-image", "lora", 1024, True),
)


class Tally(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.operators = self.live = self.peak = 0
        self._seen: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def watch(self, tensors: Any) -> None:
        for storage in (t.untyped_storage() for t in tree_leaves(tensors) if isinstance(t, torch.Tensor)):
            if storage not in self._seen:
                self._seen.add(storage)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())

    def _add(self, size: int) -> None:
        self.live += size
        self.peak = max(self.peak, self.live)

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_free = function.is_view or function.namespace == "prim" or "_unsafe_view" in str(function)
        self.operators += not is_free
        self.watch(outputs := function(*args, **(kwargs or {})))
        return outputs


def converted(module: torch.nn.Module, convert: Any, recurse: bool = True) -> torch.nn.Module:
    """What `Module.to` does. Its own way swaps tensors, which fakes do not allow."""
    for layer in module.modules():
        for name, weight in layer.named_parameters(recurse=False):
            if (dtype := convert(weight).dtype) != weight.dtype:
                setattr(layer, name, torch.nn.Parameter(weight.detach().to(dtype), weight.requires_grad))
    return module


def full_size_family(name: str, device: torch.device, **tables: dict[str, Any]) -> Family:
    """The miniature's family, with the full-size denoiser's config. `tables` are those of a recipe."""
    needs_control = tables["method"]["kind"] == "lllite"
    dataset = {"path": tempfile.gettempdir(), **({"control": "control"} if needs_control else {})}
    miniature = "sd15" if name == "sd21" else name
    recipe = load_recipe({"model": {"source": f"miniature:{miniature}"}, "datasets": [dataset], **tables})
    model = find_model(recipe.model)
    if name == "sd21":
        scheduler = {**model.scheduler, "prediction_type": "v_prediction"}
        model = model.model_copy(update={"family_name": "sd2", "scheduler": scheduler})
    recipe, denoiser = with_defaults(recipe, model), model.family.denoiser
    config = dict(build(name, denoiser, "meta").config)
    parts = {**model.components, denoiser: model.components[denoiser].model_copy(update={"config": config})}
    return family_of(model.model_copy(update={"components": parts}), recipe, device)


def batch_of(name: str, side: int) -> Batch:
    (tokens, *width, pooled), shape = (
        TEXT[name],
        (1, 4 if name.startswith("sd") else 16, side // 8, side // 8),
    )
    return {
        "latents": torch.zeros(shape),
        "noise": torch.zeros(shape),
        "quantile": torch.zeros(1),
        "time_ids": torch.zeros(1, 6),
        "prompt_embeds": torch.zeros(1, tokens, *width),
        "prompt_mask": torch.ones(1, tokens, dtype=torch.bool),
        "pooled": torch.zeros(1, pooled),
        "control": torch.zeros(1, 3, side, side),
        "weight": torch.ones(()),
    }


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
            optimizations = (
                ["float8"] * float8 + ["fused" if fused else "plain"] + ["checkpointing"] * checkpointing
            )
            label = f"{name} {kind} {side}², {', '.join(optimizations)}"
            print(f"{label:48} {tally.operators:7,} operators {tally.peak / 2**30:6.1f} GiB", flush=True)


if __name__ == "__main__":
    main()
