"""A folder in the diffusers layout: on disk, at a URL, on the hub, or among the miniatures."""

from __future__ import annotations

import os
import re
from pathlib import Path

from ...configs.errors import UserError
from ...configs.locations import PICKLES, is_hub_id
from ...store.keys import key_of
from ..hub.repository import INDEXES, Repository, one_variant, variant_order
from .components import Component, read_json
from .headers import pickle_refused, read_header
from .quantization import quantized_weights, scale_of
from .weights import on_this_machine

MINIATURES = Path(__file__).parents[2] / "demo" / "miniatures"


def checked_component(
    files: list[Path], folder: Path | None, config: dict, setting: str, prefix: str | None = None
) -> Component:
    """A component whose files are intact, and in a format that can be read."""
    is_scaled, formats = False, {}
    for file in files:
        header = read_header(file, setting)
        for name, stored in quantized_weights(file, header, setting, prefix or "").items():
            is_scaled |= bool(scale_of(name, header.tensors))
            if stored.rotation or header.tensors[name]["dtype"] == "U8":
                formats[name.removeprefix(prefix or "")] = list(stored)
    return Component(
        folder=str(folder or ""),
        config=config,
        files=tuple(map(str, files)),
        prefix=prefix,
        is_scaled=is_scaled,
        formats_digest=key_of(formats) if formats else None,
    )


def local_path(location: str, setting: str) -> Path:
    if location.startswith("miniature:"):
        known = {f"miniature:{path.name}": path for path in sorted(MINIATURES.iterdir())}
        if location not in known:
            raise UserError(f"{setting}: there is no {location}. Use {' or '.join(known)}.")
        return known[location]
    path = on_this_machine(location, setting)
    if not path.exists():
        raise UserError(
            f"{setting}: there is no model at {path}. Give a hub id (owner/name), a diffusers folder "
            "or a .safetensors file; a relative path starts from the recipe's folder."
        )
    return path


class ModelFolder:
    """`path` is a file if the location names a single file."""

    def __init__(
        self, location: str, setting: str, revision: str | None = None, *, any_layout: bool = False
    ) -> None:
        self.setting, self.repository = setting, None
        if is_hub_id(location):
            self.repository = Repository(location, revision, setting, any_layout=any_layout)
        self.path = self.repository.folder if self.repository else local_path(location, setting)
        self.lacking: list[str] = []
        """The weights that `component` has found to be still on the hub."""

    @property
    def index(self) -> Path | None:
        """The file that lists a pipeline's components."""
        return next((self.path / name for name in INDEXES if (self.path / name).is_file()), None)

    def file(self, name: str) -> Component:
        """One file of weights, by its name in a hub repository."""
        if (repository := self.repository) and repository.missing([name]):
            if name not in repository.files and not repository.offline_because:
                raise UserError(f"{self.setting}: {repository.name} has no {name}. Check its spelling.")
            self.lacking.append(name)
            return Component(folder="", config={}, files=())
        return checked_component([self.path / name], None, {}, self.setting)

    def configs(self, subfolder: str) -> Path:
        if repository := self.repository:
            repository.fetch_configs(subfolder)
            if repository.offline_because and not repository.names_in(subfolder):
                raise self.not_downloaded(subfolder)
        return self.path / subfolder

    def not_downloaded(self, what: str) -> UserError:
        assert self.repository
        return UserError(
            f"{self.setting}: {self.repository.name} is not all on this machine (it lacks {what}), and "
            f"{self.repository.offline_because}. Run the same command once the hub can be reached."
        )

    def component(self, subfolder: str, variant: str | None) -> Component:
        folder, repository = self.configs(subfolder), self.repository
        config = read_json(folder / "config.json")
        names = repository.names_in(subfolder) if repository else os.listdir(folder)
        weights = one_variant(names, variant_order(variant, from_hub=bool(repository)))
        shards = re.search(r"-of-(\d+)", weights[0]) if weights else None
        if not weights or (shards and int(shards[1]) != len(weights)):
            if repository and repository.offline_because:
                self.lacking.append(f"the weights of {subfolder or 'the VAE'}")
                return Component(folder=str(folder), config=config, files=())
            if weights:
                raise UserError(
                    f"{self.setting}: {folder} lacks some of its weight files. Download it again."
                )
            if pickled := [name for name in names if name.endswith(PICKLES)]:
                raise pickle_refused(self.setting, folder / pickled[0])
            raise UserError(f"{self.setting}: {folder} holds no .safetensors weights. Download it again.")
        if repository and (missing := repository.missing(f"{subfolder}/{n}".lstrip("/") for n in weights)):
            self.lacking += missing
            return Component(folder=str(folder), config=config, files=())
        return checked_component([folder / name for name in weights], folder, config, self.setting)
