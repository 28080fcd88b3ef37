"""Finding the models that look at images. One that cannot be had comes back as `missing`."""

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

TAG_LIST = "selected_tags.csv"
SIGLIPS = ("siglip", "siglip2")
TEXT_AND_IMAGE = ("clip", *SIGLIPS, "metaclip_2", "altclip", "chinese_clip")
_DINOS = ("dinov2", "dinov2_with_registers")
IMAGE_ONLY = (*_DINOS, "dinov3_vit", "vit", "resnet", "convnext", "convnextv2", "swin")
# By setting, the `model_type`s whose use is tested against their publishers'. Any other could score wrongly.
_MODEL_TYPES = {
    "evaluate.subject_model": IMAGE_ONLY + TEXT_AND_IMAGE,
    "evaluate.prompt_model": TEXT_AND_IMAGE,
    "curate.model": SIGLIPS,
    "automask.model": ("sam",),
    "automask.subject_model": _DINOS,
}


class WrongModel(UserError):
    """The setting cannot use a model of this type."""


@dataclass(frozen=True)
class Scorer:
    setting: str
    folder: str = ""
    digest: str | None = None
    """Of its files, and of the way that it is used."""
    model_type: str = ""
    missing: str | None = None
    """Why it cannot be used."""
    is_off: bool = False


def _lack(folder: Path, setting: str) -> str | None:
    """What a scoring model's folder lacks. Another program may have cached only the files that it reads."""
    names = {file.name for file in folder.glob("*") if file.is_file()}
    if not (weights := one_variant(names, [None])):
        return ".safetensors weights"
    if (shards := re.search(r"-of-(\d+)", weights[0])) and int(shards[1]) != len(weights):
        return "some of its weights"
    if "config.json" not in names:
        return "config.json"
    if setting == "autocaption.tagger":
        return None if TAG_LIST in names else TAG_LIST
    if not names & {"preprocessor_config.json", "processor_config.json"}:
        return "preprocessor_config.json"
    has_tokenizer = names & {"tokenizer.json", "spiece.model"} or {"vocab.json", "merges.txt"} <= names
    if not has_tokenizer and "text_config" in read_json(folder / "config.json"):
        return "a tokenizer"
    if "tokenizer_config.json" in names and "spiece.model" not in names:
        tokenizer = read_json(folder / "tokenizer_config.json").get("tokenizer_class")
        return "spiece.model" if tokenizer == "SiglipTokenizer" else None
    return None


def _model_type(folder: Path, location: str, setting: str) -> str:
    found = str(read_json(folder / "config.json").get("model_type", "unknown"))
    if found not in (accepted := _MODEL_TYPES.get(setting, (found,))):
        raise WrongModel(
            f"{setting}: {location} is a model of the type {found[:40]}, which cannot be used here. "
            f"Choose one of the type {', '.join(accepted)}, or remove the setting."
        )
    return found


def _digest(folder: Path, setting: str, model_type: str, digests: Digests) -> str:
    suffixes = ".safetensors", ".json", ".txt", ".jinja"
    names = sorted(file.name for file in folder.glob("*") if file.suffix in suffixes or file.name == TAG_LIST)
    files = {name: digests.of_file(Folder(str(folder)), name) for name in names}
    # Release 0.2 gave SigLIP unpadded text, and took ViT's features from a pooler that is never trained.
    was_misused = model_type == "vit" or (model_type in SIGLIPS and setting == "evaluate.prompt_model")
    return key_of([files, "as published"] if was_misused else files)


def _from_hub(name: str, setting: str, listener: DownloadListener | None) -> Path:
    import huggingface_hub as hub

    cached = hub.try_to_load_from_cache(name, "config.json")
    if isinstance(cached, str) and not _lack(Path(cached).parent, setting):  # then the network is spared
        return Path(cached).parent
    if not listener:
        raise UserError(f"{setting}: {name} has yet to be downloaded.")
    repository = Repository(name, None, setting)
    repository.fetch_configs("")
    _model_type(repository.folder, name, setting)  # before its weights are downloaded
    names = repository.names_in("")
    indexes = [file for file in names if ".safetensors.index." in file or file.endswith(".jinja")]
    others = [file for file in names if file in ("spiece.model", TAG_LIST)]
    repository.fetch([*indexes, *others, *one_variant(names, [None])], listener)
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
        if lack := _lack(path, setting):
            return Scorer(setting, missing=f"{setting}: {location} lacks {lack}.")
        model_type = _model_type(path, location, setting)
        for name in one_variant((file.name for file in path.iterdir()), [None]):
            read_header(path / name, setting)
    except Stopped:
        raise
    except SafelightError as error:
        return Scorer(setting, missing=str(error))
    except OSError as error:
        return Scorer(setting, missing=f"{setting}: {location} cannot be read ({error.strerror}).")
    return Scorer(setting, str(path), _digest(path, setting, model_type, digests), model_type)


def check_model_type(location: str, setting: str) -> None:
    """Refuse a model on this machine that the setting cannot use. Nothing is downloaded or hashed."""
    config: object = Path(location, "config.json")
    if is_hub_id(location):
        import huggingface_hub as hub

        config = hub.try_to_load_from_cache(location, "config.json")
    try:
        if isinstance(config, str | Path):
            _model_type(Path(config).parent, location, setting)
    except WrongModel:
        raise
    except (UserError, OSError):
        pass  # `find_scorer` says why it is missing
