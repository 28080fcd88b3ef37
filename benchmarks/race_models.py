"""The files that both sides of the race train on: full-size models with random weights."""

from __future__ import annotations

import json
import shutil
from pathlib import Path

import _support  # noqa: F401
import torch
import transformers
from architectures import write_random_model
from comfy_files import qwen_files, save
from safetensors.torch import load_file

from safelight.configs import load_recipe
from safelight.models.defaults import with_defaults
from safelight.models.sources import MINIATURES, find_model
from safelight.trainer.families import family_of

_CLIP = "openai_clip-vit-large-patch14"  # the folder in which sd-scripts looks before it asks the hub


def _checkpoint(configs: Path, folder: Path) -> dict[str, object]:
    recipe = load_recipe({"model": {"source": configs}, "datasets": [{"path": folder}]})
    model = find_model(recipe.model)
    family = family_of(model, with_defaults(recipe, model), torch.device("cpu"))
    tensors = family.single_file_tensors(family.load(model.components, torch.float16))
    tokenizer = transformers.CLIPTokenizer.from_pretrained(configs / "tokenizer")
    tokenizer.save_pretrained(folder / _CLIP)
    tokenizer.backend_tokenizer.model.save(str(folder / _CLIP))
    return {"source": save(folder / "model.safetensors", tensors)}


def _comfy_files(name: str, configs: Path, folder: Path) -> dict[str, object]:
    parts = {file.parent.name: load_file(file) for file in configs.glob("*/*.safetensors")}
    return qwen_files(folder, name, parts, json.loads((configs / "vae/config.json").read_text()), save)


def write_model(name: str, folder: Path, miniature: bool, device: str) -> None:
    """`model.json` is written last, and holds the recipe's `[model]`."""
    shutil.rmtree(folder, ignore_errors=True)
    configs = folder / "configs"
    if miniature:
        shutil.copytree(MINIATURES / name, configs)
    else:
        write_random_model(name, configs, device)
    table = _checkpoint(configs, folder) if name == "sd15" else _comfy_files(name, configs, folder)
    for weights in configs.glob("*/*.safetensors"):
        weights.unlink()
    (folder / "model.json").write_text(json.dumps(table | {"configs": str(configs)}))
