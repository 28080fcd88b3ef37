"""Writing each format, and proving that a stock pipeline which loads it is the trained model."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..configs.errors import SafelightError, some
from ..configs.method import export_path
from ..data.models.tokens import tokenizers_of
from .checkpoints import read_tensors
from .families import family_of
from .families.base import Batch, Family, Networks
from .formats import FORMATS
from .formats.base import Format, Weights
from .job import Workspace
from .methods import Method
from .methods.lora import adapted_layers
from .runtime import Runtime, free_memory

# Relative, by the coarser of the file's and the model's precision.
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 8e-2}
_FLOOR = 1e-5  # for each value: float16 cannot hold the digits of weights that have barely left zero
_SIDE = 128

Evidence = dict[str, Tensor]


def _prompts(family: Family, part: str) -> list[str]:
    tokens = family.recipe.method.tokens if part == "embeddings" else ()
    return ["a photo of a thing", *(f"a {token.token}" for token in tokens)]


def _fixed(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def _lora_evidence(networks: Networks) -> Evidence:
    """What each LoRA layer adds to fixed vectors."""
    found = {}
    for name, network in networks.items():
        for path, layer in adapted_layers(network):
            (adapter,) = layer.lora_A
            down = layer.lora_A[adapter].weight.cpu().double().flatten(1)
            up = layer.lora_B[adapter].weight.cpu().double().flatten(1)
            added = layer.scaling[adapter] * up @ (down @ _fixed(down.shape[1], 4).double())
            found[f"{name}.{path}"] = added.float()
    return found


def _evidence(family: Family, networks: Networks, method: Method | None, texts: list[Batch]) -> Evidence:
    """What the model makes of fixed inputs."""
    device, side = family.device, _SIDE // family.model.downscale
    if method:
        method.receive({"control": _fixed(1, 3, _SIDE, _SIDE).tanh().to(device)})
    conditions = {**texts[0], "placement": torch.tensor([[1024.0, 1024, 0, 0, 1024, 1024]], device=device)}
    noisy = _fixed(1, family.model.latent_channels, side, side).to(device)
    # Not the pooled state of a prompt with a new token: stock pipelines pool at that token, not at the end.
    found = {f"text {index}": text["states"][:, 1:] for index, text in enumerate(texts)}
    found["prediction"] = family.predict(networks, noisy, torch.tensor([600], device=device), conditions)
    return {name: tensor.float().cpu() for name, tensor in found.items()} | _lora_evidence(networks)


@torch.no_grad()
def _trained(
    workspace: Workspace, runtime: Runtime, part: str, weights: Weights
) -> tuple[Evidence, list[Batch]]:
    """With the text conditions that went into it."""
    # Stock pipelines always take the usual layer, so the two are compared there.
    recipe = workspace.recipe
    recipe = recipe.model_copy(update={"captions": recipe.captions.model_copy(update={"clip_skip": None})})
    family = family_of(workspace.model, recipe, runtime.device)
    networks = family.load(family.encoders, runtime.dtype)
    Method(family, networks, [part]).load(weights)
    encoded = map(tokenizers_of(workspace.model, recipe).encode, _prompts(family, part))
    with runtime.autocast():
        texts = [family.encode_tokens(networks, [tokens]) for tokens in encoded]
    found = _lora_evidence(networks)
    networks.clear()
    free_memory()
    networks = family.load([family.denoiser], runtime.dtype)
    method = Method(family, networks, [part])
    method.load(weights)
    with runtime.autocast():
        return found | _evidence(family, networks, method, texts), texts


@torch.no_grad()
def _reloaded(runtime: Runtime, form: Format, path: Path, texts: list[Batch]) -> Evidence:
    family, pipeline = form.family, form.open(path, runtime.dtype)
    method = form.apply(pipeline, path)
    names = family.denoiser, *family.encoders
    networks = {name: found for name in names if (found := getattr(pipeline, name))}
    with runtime.autocast():
        if len(networks) > 1:
            texts = [family.stock_conditions(pipeline, prompt) for prompt in _prompts(family, form.part)]
        return _evidence(family, networks, method, texts)


def compare(name: str, trained: Evidence, reloaded: Evidence, tolerance: float) -> float:
    """The relative difference in the prediction, if everything agrees."""
    if not all(tensor.isfinite().all() for tensor in trained.values()):
        raise SafelightError(
            "The trained model predicts NaN, so nothing was exported. Lower train.learning_rate."
        )

    def agrees(key: str) -> bool:
        if key not in trained:  # a fused layer's other parts, which must do nothing
            return not reloaded[key].any()
        if key not in reloaded or trained[key].shape != reloaded[key].shape:
            return False
        allowed = tolerance * trained[key].norm() + _FLOOR * trained[key].numel() ** 0.5
        return bool((reloaded[key] - trained[key]).norm() <= allowed)

    if wrong := [key for key in sorted(trained.keys() | reloaded.keys()) if not agrees(key)]:
        raise SafelightError(
            f"The {name} export, loaded into a stock pipeline, "
            f"differs from the trained model in {some(wrong, 3)}. Nothing was published. "
            'Try export.precision = "float32", or leave this format out of export.formats.'
        )
    return float((reloaded["prediction"] - trained["prediction"]).norm() / trained["prediction"].norm())


def export(workspace: Workspace, checkpoint: str, folder: str, metadata: dict[str, str]) -> dict[str, Any]:
    recipe, runtime = workspace.recipe, Runtime.of(workspace.recipe)
    family = family_of(workspace.model, recipe, runtime.device)
    weights = read_tensors(workspace.store, workspace.store.required(checkpoint))
    trained: dict[str, tuple[Evidence, list[Batch]]] = {}
    paths, differences = {}, {}
    for done, name in enumerate(recipe.export.formats):
        workspace.progress(done, len(recipe.export.formats), name)
        form = FORMATS[name](family, metadata)
        if form.part not in trained:
            trained[form.part] = _trained(workspace, runtime, form.part, weights)
            free_memory()
        paths[name] = export_path(name, recipe.name, recipe.method)
        form.write(weights, Path(folder, paths[name]))
        expected, texts = trained[form.part]
        reloaded = _reloaded(runtime, form, Path(folder, paths[name]), texts)
        free_memory()
        tolerance = max(_TOLERANCES[form.dtype], _TOLERANCES[runtime.dtype])
        differences[name] = compare(name, expected, reloaded, tolerance)
        workspace.end_if_stopped()
    workspace.progress(len(paths), len(paths))
    return {"paths": paths, "differences": differences}
