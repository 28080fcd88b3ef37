"""Finding the models that score or caption images. One that cannot be had comes back as `missing`."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

from ..configs.errors import SafelightError, Stopped, UserError
from ..configs.locations import is_hub_id
from ..store.digests import Digests
from ..store.folder import Folder
from ..store.keys import key_of
from .files.components import read_json
from .files.headers import read_header
from .files.weights import on_this_machine
from .hub.downloads import DownloadListener
from .hub.repository import Repository, one_variant


@dataclass(frozen=True)
class Scorer:
    setting: str
    folder: str = ""
    digest: str | None = None
    missing: str | None = None
    """Why it cannot be used."""
    is_off: bool = False


def _lack(folder: Path) -> str | None:
    """What a scoring model's folder lacks. Another program may have cached only the files that it reads."""
    names = {file.name for file in folder.glob("*") if file.is_file()}
    if not (weights := one_variant(names, [None])):
        return ".safetensors weights"
    if (shards := re.search(r"-of-(\d+)", weights[0])) and int(shards[1]) != len(weights):
        return "some of its weights"
    if "config.json" not in names:
        return "config.json"
    if not names & {"preprocessor_config.json", "processor_config.json"}:
        return "preprocessor_config.json"
    has_tokenizer = names & {"tokenizer.json", "spiece.model"} or {"vocab.json", "merges.txt"} <= names
    if not has_tokenizer and "text_config" in read_json(folder / "config.json"):
        return "a tokenizer"
    return None


def _from_hub(name: str, setting: str, listener: DownloadListener | None) -> Path:
    import huggingface_hub as hub

    cached = hub.try_to_load_from_cache(name, "config.json")
    if isinstance(cached, str) and not _lack(Path(cached).parent):  # then the network is spared
        return Path(cached).parent
    if not listener:
        raise UserError(f"{setting}: {name} has yet to be downloaded.")
    repository = Repository(name, None, setting)
    repository.fetch_configs("")
    names = repository.names_in("")
    indexes = [file for file in names if ".safetensors.index." in file or file.endswith(".jinja")]
    repository.fetch([*indexes, *one_variant(names, [None])], listener)
    repository.remember()
    return repository.folder


def find_scorer(location: str, setting: str, digests: Digests, listener: DownloadListener | None) -> Scorer:
    """A model on the hub is downloaded only if there is a `listener` to tell of it."""
    if not location:
        return Scorer(setting, missing=f"{setting} is off.", is_off=True)
    try:
        path = (
            _from_hub(location, setting, listener)
            if is_hub_id(location)
            else on_this_machine(location, setting)
        )
        if lack := _lack(path):
            return Scorer(setting, missing=f"{setting}: {location} lacks {lack}.")
        for name in one_variant((file.name for file in path.iterdir()), [None]):
            read_header(path / name, setting)
    except Stopped:
        raise
    except SafelightError as error:
        return Scorer(setting, missing=str(error))
    except OSError as error:
        return Scorer(setting, missing=f"{setting}: {location} cannot be read ({error.strerror}).")
    names = sorted(
        file.name for file in path.glob("*") if file.suffix in (".safetensors", ".json", ".txt", ".jinja")
    )
    files = {name: digests.of_file(Folder(str(path)), name) for name in names}
    return Scorer(setting, str(path), key_of(files))
