"""Locations in a recipe: local paths, fsspec URLs, hub ids and miniatures."""

from __future__ import annotations

import os
import posixpath
import re
from typing import Any

from .data import ALPHA
from .errors import UserError
from .recipe import Recipe

PICKLES = (".ckpt", ".bin", ".pt", ".pth")
_URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]+://")
SECRET_PARAMETERS = "sig|token|key|credential|pass|pwd|secret|auth|sas|session|jwt|code"
_CREDENTIALS = re.compile(rf"://[^/@]*:[^@]*@|://[^?#]*[?#].*({SECRET_PARAMETERS})", re.IGNORECASE)
# A user name is a token, but for the schemes in which it is a container or a login without its password.
_USER = re.compile(
    r"\b(?!(?:abfss?|wasbs?|az|adl|oci|s?ftp|ssh|smb|(?:web)?hdfs):)\w+://[^/@]+@", re.IGNORECASE
)
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def is_url(location: str) -> bool:
    return bool(_URL.match(location))


def has_credentials(location: str) -> bool:
    return bool(_CREDENTIALS.search(location) or _USER.search(location))


def is_hub_id(location: str) -> bool:
    """For the locations of a loaded recipe, where every path is absolute."""
    return bool(_HUB_ID.fullmatch(location))


def parent(location: str) -> str:
    return location.rpartition("/")[0] if is_url(location) else os.path.dirname(location)


def absolute(location: str, base: str = "", setting: str = "location") -> str:
    if has_credentials(location):
        raise UserError(f"{setting}: the URL holds credentials. Put them in the environment instead.")
    if re.search(r"[\x00-\x1f]", location):
        raise UserError(f"{setting}: {location!r} holds a control character. Write paths with /, not \\.")
    location = location.removeprefix("file://")
    if is_url(location):
        return location if location.endswith("://") else location.rstrip("/")
    location = os.path.expanduser(location)
    if is_url(base) and not os.path.isabs(location):
        scheme, _, path = base.partition("://")
        return f"{scheme}://{posixpath.normpath(posixpath.join(path, location))}"
    path = os.path.join(base, location)
    if "\\" in location and not os.path.exists(path):
        path = path.replace("\\", "/")  # a recipe written on Windows
    return os.path.abspath(path)


def contains(folder: str, location: str) -> bool:
    """Whether `location` is `folder` or lies inside it."""
    if not is_url(folder) and not is_url(location):
        folder, location = (os.path.realpath(path).replace(os.sep, "/") for path in (folder, location))
    return (location + "/").startswith(folder.rstrip("/") + "/")


def _names_a_model(source: str, base: str) -> bool:
    if source.startswith("miniature:"):
        return True
    on_disk = not is_url(base) and os.path.exists(os.path.join(base, source))
    return (
        is_hub_id(source) and not on_disk and not source.endswith((".safetensors", ".sft", ".gguf", *PICKLES))
    )


def anchored(recipe: Recipe, base: str) -> Recipe:
    """The recipe with every relative path taken from `base`."""
    settings = recipe.model_dump(mode="json", exclude_defaults=True)

    def anchor(table: dict[str, Any], prefix: str, *names: str) -> None:
        for name in names:
            if table.get(name):
                table[name] = absolute(table[name], base, prefix + name)

    def anchor_each(table: dict[str, Any], prefix: str, name: str) -> None:
        if name in table:
            table[name] = [absolute(location, base, prefix + name) for location in table[name]]

    settings["store"] = recipe.store
    settings.setdefault("export", {})["to"] = recipe.export.to
    anchor(settings, "", "store")
    anchor(settings["export"], "export.", "to", "side_copy_of")
    for name, source in settings["model"].items():
        if name in ("source", "vae", "configs", "evaluate_on") and not _names_a_model(source, base):
            anchor(settings["model"], "model.", name)
    anchor(settings["model"], "model.", "training_adapter")
    anchor_each(settings["model"], "model.", "text_encoders")
    for index, dataset in enumerate(settings["datasets"]):
        mask = () if dataset.get("mask") == ALPHA else ("mask",)
        anchor(dataset, f"datasets.{index}.", "path", "images", "control", *mask)
        anchor_each(dataset, f"datasets.{index}.", "references")
    served = recipe.autocaption and recipe.autocaption.endpoint and "autocaption.model"  # a name, and no path
    anchor(settings.get("autocaption", {}), "autocaption.", "endpoint")
    for table in ("evaluate", "autocaption", "curate", "automask"):
        for name, source in settings.get(table, {}).items():
            is_model = name.endswith(("model", "tagger")) and f"{table}.{name}" != served
            if is_model and not _names_a_model(source, base):
                anchor(settings[table], f"{table}.", name)
    anchor(settings.get("train", {}), "train.", "tensorboard")
    anchor(settings.get("prior", {}), "prior.", "path")
    anchor(settings.get("method", {}), "method.", "init")
    for token in settings.get("method", {}).get("tokens", ()):
        anchor(token, "method.tokens.", "file")
    for prompt in settings.get("evaluate", {}).get("prompts", ()):
        anchor(prompt, "evaluate.prompts.", "control")
        anchor_each(prompt, "evaluate.prompts.", "references")
    return Recipe.model_validate(settings)
