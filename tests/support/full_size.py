"""Full-size families with their inputs, and a count of operators and live tensors."""

from __future__ import annotations

import tempfile
import weakref
from typing import Any

import torch
from architectures import build
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from safelight.configs import load_recipe
from safelight.models.defaults import with_defaults
from safelight.models.sources import find_model
from safelight.trainer.families import family_of
from safelight.trainer.families.base import Batch, Family, named_references

TEXT: dict[str, tuple[int, ...]] = {
    "sd15": (77, 768, 0),
    "sd21": (77, 1024, 0),
    "sdxl": (77, 2048, 1280),
    "flux": (512, 4096, 768),
}
TEXT |= {"anima": (512, 1024, 0), "krea2": (64, 12, 2560, 0), "z-image": (64, 2560, 0)}
TEXT |= {"flux3": (80, 20480, 0), "qwen-image": (64, 4096, 0)}
_LATENTS = {"sd15": (4, 8), "sd21": (4, 8), "sdxl": (4, 8), "flux3": (32, 8), "qwen-image": (64, 16)}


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


def full_size_family(
    name: str, device: torch.device, references: int = 0, **tables: dict[str, Any]
) -> Family:
    """The miniature's family, with the full-size denoiser's config. `tables` are those of a recipe."""
    needs_control = tables["method"]["kind"] == "lllite"
    dataset = {"path": tempfile.gettempdir(), **({"control": "control"} if needs_control else {})}
    dataset["references"] = ["before"] * references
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


def batch_of(name: str, side: int, references: int = 0) -> Batch:
    (tokens, *width, pooled), (channels, scale) = TEXT[name], _LATENTS.get(name, (16, 8))
    shape = 1, channels, side // scale, side // scale
    return {
        **named_references(torch.zeros(shape) for _ in range(references)),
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
