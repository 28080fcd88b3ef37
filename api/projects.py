"""A new project: a folder with a recipe, from photos, from the demo, or from another trainer's settings."""

from __future__ import annotations

import re
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath

from ..configs import UserError
from ..configs.loading import MAX_RECIPE_BYTES
from ..configs.locations import contains
from ..store.events import Listener
from .datasets.uploads import Upload, add_files
from .demo import prepare_demo
from .recipes.editing import change_setting
from .recipes.importing import Imported, import_settings
from .recipes.init import NewRecipe, init

MODELS = {
    "stabilityai/stable-diffusion-xl-base-1.0": "SDXL, for a GPU of 8 GB",
    "black-forest-labs/FLUX.1-dev": "FLUX.1, for a GPU of 12 GB; needs `hf auth login`",
    "miniature:sdxl": "A toy that trains in a minute without a GPU",
}
"""Some to start with."""


def _inside(folder: Path, location: str) -> str:
    if not contains(str(folder), location):
        raise UserError(f"{location} is a link that leads outside {folder}. Choose another name.")
    return location


def project_folder(workspace: Path, name: str) -> Path:
    """It may be there already, as long as it has no recipe."""
    if not re.fullmatch(r"\w(?:[\w .-]{0,58}[\w-])?", name) or PureWindowsPath(name).is_reserved():
        raise UserError("The name becomes a folder's. Use up to 60 letters, digits, spaces and dashes.")
    folder = Path(_inside(workspace, str(workspace / name)))
    if folder.is_file() or (folder / "recipe.toml").exists() or (folder / "recipe.toml").is_symlink():
        raise UserError(f"There is a project named {name} already. Choose another name.")
    return folder


def demo_project(workspace: Path) -> Path:
    """Its recipe. A new one gets previews, as there is a page to show them on."""
    for name in ("demo", "demo/pictures", "demo/recipe.toml"):
        _inside(workspace, str(workspace / name))
    is_new = not (workspace / "demo/recipe.toml").exists()
    recipe = prepare_demo(workspace / "demo")
    if is_new:
        change_setting(str(recipe), "train.sample_every=100")
    return recipe


def new_photos(folder: Path, uploads: Sequence[Upload], given: str) -> str:
    """The project's dataset: the folder that is `given`, or else one with the uploads."""
    if given and uploads:
        raise UserError("Add photos, or name a folder that has them, but not both.")
    if given:
        return given
    photos = folder / "photos"
    added = add_files(str(photos), uploads, lambda location: _inside(folder, location))
    if not photos.is_dir():  # it may be from a first try, whose model was refused
        kinds = " None of those files is an image." if added.passed_over else ""
        raise UserError(f"Add some photos first.{kinds}")
    return str(photos)


def new_project(
    folder: Path, photos: str, model: str, trigger: str, autocaption: bool, listener: Listener
) -> NewRecipe:
    return init(
        photos,
        model.strip().strip('"'),  # Windows copies a path with its quotes
        folder / "recipe.toml",
        name=folder.name,
        trigger=trigger.strip() or None,
        autocaption=autocaption,
        listener=listener,
    )


def imported_project(folder: Path, files: Sequence[Upload], command: str) -> Imported:
    """The first file has the settings, and the others are those that it names. None is kept."""
    if bool(files) == bool(command.strip()):
        raise UserError("Choose a file of settings, or paste a command. One of the two is needed.")
    with tempfile.TemporaryDirectory() as scratch:
        (place := Path(scratch, "settings", "given")).mkdir(parents=True)
        paths = [place / (PureWindowsPath(each.name).name.strip(". ")[-100:] or "settings") for each in files]
        for upload, path in zip(files, paths, strict=True):
            if upload.file.seek(0, 2) > MAX_RECIPE_BYTES:
                raise UserError(f"{path.name} is too large to be a trainer's settings. Choose another file.")
            upload.file.seek(0)
            with path.open("wb") as file:
                shutil.copyfileobj(upload.file, file)
        if not files:
            (pasted := place / "command.txt").write_text(command, "utf-8", "replace")
        try:
            return import_settings([str(paths[0] if files else pasted)], folder / "recipe.toml")
        except UserError as error:
            raise UserError(str(error).replace(str(place / "x")[:-1], "")) from None
