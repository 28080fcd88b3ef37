"""Finding the models that score pictures. One that cannot be had is no failure: its scores are missing."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from ...configs.errors import UserError
from ...configs.locations import is_hub_id
from ...store.digests import Digests
from ...store.folder import Folder
from ...store.keys import key_of
from .hub import Repository, one_variant
from .weights import on_this_machine


@dataclass(frozen=True)
class Scorer:
    setting: str
    folder: str = ""
    digest: str | None = None
    missing: str | None = None
    """Why it cannot be used."""


def _from_hub(name: str, setting: str, fetch: bool) -> Path:
    import huggingface_hub as hub

    # The weights are fetched last, so with them the rest is there too, and the network is spared.
    if isinstance(cached := hub.try_to_load_from_cache(name, "model.safetensors"), str):
        return Path(cached).parent
    if not fetch:
        raise UserError(f"{setting}: {name} has yet to be downloaded.")
    repository = Repository(name, None, setting)
    repository.fetch_configs("")
    names = repository.names_in("")
    indexes = [file for file in names if ".safetensors.index." in file]
    repository.fetch("", [*indexes, *one_variant(names, [None])])
    return repository.folder


def find_scorer(location: str, setting: str, digests: Digests, *, fetch: bool) -> Scorer:
    if not location:
        return Scorer(setting, missing=f"{setting} is off.")
    try:
        if is_hub_id(location):
            path = _from_hub(location, setting, fetch)
        else:
            path = on_this_machine(location, setting)
    except UserError as error:
        return Scorer(setting, missing=str(error).partition(" Check the")[0])
    except Exception as error:  # the hub's client raises many kinds
        return Scorer(
            setting, missing=f"{setting}: {location} could not be downloaded ({type(error).__name__})."
        )
    names = sorted(file.name for file in path.glob("*") if file.suffix in (".safetensors", ".json", ".txt"))
    if not any(name.endswith(".safetensors") for name in names):
        return Scorer(setting, missing=f"{setting}: there are no .safetensors weights at {location}.")
    files = {name: digests.of_file(Folder(str(path)), name) for name in names}
    return Scorer(setting, str(path), key_of(files))
