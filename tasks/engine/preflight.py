"""Checks of a recipe's locations, so that a run neither harms the user's files nor fails at its very end."""

from __future__ import annotations

import os
import re
from pathlib import Path

from ...configs.data import ALPHA
from ...configs.errors import UserError
from ...configs.locations import contains, is_url
from ...configs.method import EARLIER_SNAPSHOTS, KINDS, SNAPSHOTS, Method, export_path, numbered_path
from ...configs.recipe import Recipe
from ...models.files.headers import read_header
from ...models.files.lora_names import DOWN, lora_names
from ...models.files.weights import on_this_machine
from ...store.folder import Folder


def check_locations(recipe: Recipe) -> None:
    check_destinations(recipe)
    if recipe.method.init:
        _check_starting_lora(recipe.method.init, recipe.method)


def dataset_folders(recipe: Recipe) -> list[str]:
    folders = [dataset.path for dataset in recipe.datasets]
    folders += [url for d in recipe.datasets for url in (d.images, d.control, d.mask) if url and url != ALPHA]
    folders += [url for dataset in recipe.datasets for url in dataset.references]
    return [*folders, recipe.prior.path] if recipe.prior and recipe.prior.path else folders


def check_destinations(recipe: Recipe) -> None:
    written = {
        "store": recipe.store,
        "export.to": recipe.export.to,
        "train.tensorboard": recipe.train.tensorboard,
    }
    for setting, url in ((setting, url) for setting, url in written.items() if url):
        for folder in dataset_folders(recipe):
            if contains(folder, url):
                raise UserError(
                    f"{setting}: {url} lies inside the dataset {folder}, and nothing is ever written there. "
                    f"Move the recipe out of the dataset's folder, or set {setting} to another place."
                )
        if setting != "store" and contains(recipe.store, url):
            raise UserError(
                f"{setting} lies inside the store, where `gc` deletes files. Choose another folder."
            )
        if not is_url(url):
            if (drive := re.search(r"(?<=/)[a-zA-Z]:(?=/|$)", url)) and not os.path.exists(url):
                raise UserError(f"{setting}: {drive[0]} is a Windows drive. Give a path on this machine.")
            nearest = next(path for path in (Path(url), *Path(url).parents) if path.exists())
            if not nearest.is_dir() or not os.access(nearest, os.W_OK):
                raise UserError(
                    f"{setting}: {nearest} is not a folder that can be written to. Choose another."
                )
    _check_inputs_survive(recipe)


def model_files(recipe: Recipe) -> list[tuple[str, str]]:
    """Each setting that names weights to read, with its location."""
    named = [
        ("model.source", recipe.model.source),
        ("model.vae", recipe.model.vae),
        *(("model.text_encoders", file) for file in recipe.model.text_encoders),
        ("model.training_adapter", recipe.model.training_adapter),
        ("model.evaluate_on", recipe.model.evaluate_on),
        ("method.init", recipe.method.init),
        *(("method.tokens.file", token.file) for token in recipe.method.tokens),
    ]
    return [(setting, location) for setting, location in named if location]


def _check_inputs_survive(recipe: Recipe) -> None:
    out, formats = Folder(recipe.export.to), recipe.export.formats or KINDS[recipe.method.kind].formats
    names = [export_path(name, recipe.name, recipe.method) for name in formats]
    for setting, location in model_files(recipe):
        # A file of `export.also` is ours, and so goes when the next version is published.
        steps = map(int, re.findall(r"-(\d{6,10})\b", location))
        numbered = [numbered_path(name, recipe.name, step) for step in steps for name in names]
        if recipe.export.snapshots:
            numbered += [f"{folder}/{name}" for folder in (SNAPSHOTS, EARLIER_SNAPSHOTS) for name in numbered]
        if any(contains(out.location(name), location) for name in (*names, *numbered)):
            raise UserError(
                f"export.to: the export would overwrite {location}, which is {setting}. "
                "Choose another folder, or copy that file elsewhere."
            )


def _check_starting_lora(location: str, method: Method) -> None:
    tensors = read_header(on_this_machine(location, "method.init"), "method.init").tensors
    names = lora_names(tensors, location, "method.init", method.adapter or "")
    ranks = [tensors[name]["shape"][0] for spelt, name in names.items() if spelt.endswith(DOWN)]
    is_fused = any("qkv." in name or "_linear1." in name for name in tensors)  # then only torch can tell
    if method.rank and max(ranks) > method.rank and not is_fused:
        raise UserError(f"method.init: {location} has rank {max(ranks)}. Set method.rank to at least that.")
