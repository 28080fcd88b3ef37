"""Finding a base model and each of its components: in a diffusers folder, or in single files."""

from __future__ import annotations

import contextlib
import itertools
import re
import shutil
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from ..configs.errors import UserError, some
from ..configs.locations import is_hub_id
from ..configs.recipe import Model
from .families import FAMILIES
from .families.spec import unsupported
from .files import single_files
from .files.components import Component, read_json
from .files.folders import MINIATURES, ModelFolder, checked_component
from .files.headers import Header, read_header
from .files.quantization import quantized_weights
from .files.single_files import TextEncoder
from .files.weights import on_this_machine
from .hub.downloads import DownloadListener
from .hub.repository import hub_cache, not_enough_room
from .info import BaseModelInfo, distilled_by_name
from .schedulers import flow_schedule, noise_schedule

__all__ = ["MINIATURES", "IncompleteModel", "ModelFinder", "find_model"]

_DENOISER_PREFIXES = ("model.diffusion_model.", "model.diffusion_model.net.", "diffusion_model.", "net.", "")
# Some all-in-one files have Stable Diffusion's names for the other parts.
_OLDER_PREFIXES = {"vae.": "first_stage_model.", "text_encoders.": "cond_stage_model."}


class IncompleteModel(UserError):
    """The source is a single file without some of the components, and the recipe names no others."""


def find_model(settings: Model, listener: DownloadListener | None = None) -> BaseModelInfo:
    """Check the model's files. Weights come from the hub only if there is a `listener` to tell of it."""
    finder = ModelFinder(settings)
    model = finder.describe()
    if listener and not model.is_fetched:
        finder.download(listener)
        model = finder.describe()
    return model


def _family_of_folder(folder: ModelFolder) -> tuple[dict[str, Any], str]:
    if not folder.index:
        raise UserError(
            f"{folder.setting}: {folder.path} has no model_index.json. "
            "Give the top folder of a diffusers model, or the path of a .safetensors file."
        )
    index = read_json(folder.index)

    def config_of(part: str) -> dict[str, Any]:
        return read_json(folder.configs(part) / "config.json")

    name = next((name for name, spec in FAMILIES.items() if spec.describes_folder(index, config_of)), None)
    if name is None:
        raise unsupported(folder.setting, f"{folder.path} holds a {index.get('_class_name')}")
    if FAMILIES[name].denoiser == "unet" and config_of("unet").get("in_channels") != 4:
        raise unsupported(folder.setting, f"{folder.path} holds an inpainting or editing model")
    return index, name


def _family_of_file(file: Path, header: Header, setting: str) -> tuple[str, str]:
    """The family of a single file's denoiser, and the prefix of its tensors."""
    for (name, spec), prefix in itertools.product(FAMILIES.items(), _DENOISER_PREFIXES):
        if spec.describes_file(file, header, prefix):
            return name, prefix
    if kind := single_files.other_kind(header):
        raise unsupported(setting, f"{file} is {kind}")
    if single_files.vae_prefix(header) is not None:
        raise UserError(f"{setting}: {file} is a VAE. Name it in model.vae, and the denoiser here.")
    if single_files.text_encoder_in(header):
        raise UserError(
            f"{setting}: {file} is a text encoder. List it in model.text_encoders, and the denoiser here."
        )
    raise unsupported(setting, f"{file} is no model of a known family")


class ModelFinder:
    """Finds a model's components. The constructor settles the family, and downloads no weights."""

    def __init__(self, settings: Model, setting: str = "model.source") -> None:
        self._settings, self._setting, self._folders = settings, setting, list[ModelFolder]()
        source = self._open(settings.source, setting, settings.revision)
        self._file = file = source.path if source.path.is_file() else None
        self._base: ModelFolder | None = source
        """The folder of configs and tokenizers; None if the configs are built in."""
        self._index: dict[str, Any] = {}
        if file:
            self._header = read_header(file, setting)
            self.family_name, self._prefix = _family_of_file(file, self._header, setting)
            spec = FAMILIES[self.family_name]
            configs = settings.configs or spec.config_repository(file, self._header, self._prefix)
            self._base = self._open(configs, "model.configs") if configs else None
        elif settings.configs:
            raise UserError("model.configs is for a single-file model; remove it.")
        if self._base:
            self._index, described = _family_of_folder(self._base)
            if file and described != self.family_name:
                raise UserError(
                    f"model.configs: {self._base.path} describes {FAMILIES[described].title}, but "
                    f"{file.name} is {FAMILIES[self.family_name].title}. Give a folder of the same family."
                )
            self.family_name = described
        self.family = FAMILIES[self.family_name]
        self._vae = self._open(settings.vae, "model.vae") if settings.vae else None
        self._adapter = self._open_adapter(settings.training_adapter) if settings.training_adapter else None
        self._other = self._open_other(settings.evaluate_on) if settings.evaluate_on else None

    def _open_adapter(self, location: str) -> tuple[ModelFolder, str]:
        """A hub file goes into the hub's cache, so that it also serves without a network."""
        on_hub = re.fullmatch(r"hf://([\w.-]+/[\w.-]+)/(.+)", location)
        folder = ModelFolder(on_hub[1] if on_hub else location, "model.training_adapter", any_layout=True)
        self._folders.append(folder)
        return folder, on_hub[2] if on_hub else ""

    def _open_other(self, location: str) -> ModelFinder:
        configs = self._settings.configs if location.lower().endswith((".safetensors", ".sft")) else None
        other = ModelFinder(Model(source=location, configs=configs), "model.evaluate_on")
        if other.family is not self.family:
            raise UserError(
                f"model.evaluate_on: {location} is {other.family.title}, and model.source is "
                f"{self.family.title}. Give a model of the same family."
            )
        self._folders += other._folders
        return other

    def _open(self, location: str, setting: str, revision: str | None = None) -> ModelFolder:
        self._folders.append(ModelFolder(location, setting, revision))
        return self._folders[-1]

    def config(self, part: str) -> dict[str, Any]:
        if self._base:
            return read_json(self._base.configs(part) / "config.json")
        return self.family.built_in_configs[part]

    def absent_from_source(self) -> list[str]:
        """The components that a single file does not hold."""
        parts = [part for part in self.family.prefixes if part != self.family.denoiser] if self._file else []
        return [part for part in parts if not single_files.holds(self._header, self._prefix_of(part))]

    def describe(self) -> BaseModelInfo:
        family = self.family
        for folder in self._folders:
            folder.lacking.clear()
        replaced = self._text_encoders() | ({"vae": self._replacement_vae(self._vae)} if self._vae else {})
        self._refuse_absent([part for part in self.absent_from_source() if part not in replaced])
        components = {part: replaced.get(part) or self._own(part) for part in family.components}
        denoiser = components[family.denoiser].config
        if family.latent_channels(components["vae"].config) != family.denoiser_channels(denoiser):
            raise self._wrong_vae("has latents of another shape")
        model = BaseModelInfo(
            **self._traits(denoiser),
            family_name=self.family_name,
            folder=str(self._base.path) if self._base else "",
            components=components,
            tokenizers={encoder: str(self._tokenizer(encoder)) for encoder in family.encoders},
            zeroes_negative=self.family_name == "sdxl"
            and self._index.get("force_zeros_for_empty_prompt", True),
            pipeline_options={
                name: self._index[name] for name in family.pipeline_options if name in self._index
            },
        )
        added: dict[str, Any] = {"training_adapter": self._training_adapter()}
        if other := self._other:
            swapped = {**components, family.denoiser: other._own(family.denoiser)}
            traits = other._traits(swapped[family.denoiser].config)
            added["evaluate_on"] = model.model_copy(update={**traits, "components": swapped})
        for folder in self._folders:
            if folder.repository:
                folder.repository.remember()
        return model.model_copy(update=added)

    def _traits(self, denoiser: dict[str, Any]) -> dict[str, Any]:
        """The fields of `BaseModelInfo` that follow the denoiser."""
        source = self._settings.source
        label = source if is_hub_id(source) or source.startswith("miniature:") else Path(source).name
        marked = self._settings.distilled
        if marked is None:
            marked = self.family.is_distilled(denoiser)
        if marked is None and not self._file:
            marked = self._index.get("is_distilled")
        is_distilled = bool(distilled_by_name(label)) if marked is None else bool(marked)
        return {
            "label": label,
            "is_distilled": is_distilled,
            "is_distillation_guessed": marked is None,
            "scheduler": self._scheduler(denoiser, is_distilled),
        }

    def _training_adapter(self) -> Component | None:
        if not self._adapter:
            return None
        folder, name = self._adapter
        adapter = folder.file(name)
        if adapter.files and single_files.other_kind(read_header(adapter.files[0])) != "a LoRA":
            raise UserError(f"model.training_adapter: {adapter.files[0]} holds no LoRA. Give a LoRA's file.")
        return adapter

    def bytes_to_download(self) -> int:
        """The size of the weights that the last `describe` found lacking."""
        total = 0
        for folder in self._folders:
            if folder.lacking and folder.repository:
                if folder.repository.offline_because:
                    raise folder.not_downloaded(some(folder.lacking, 3))
                total += folder.repository.bytes_to_download(folder.lacking)
        return total

    def download(self, listener: DownloadListener) -> None:
        needed, free = self.bytes_to_download(), shutil.disk_usage(hub_cache()).free
        if needed > free:
            raise not_enough_room(f"the model needs {decimal(needed)}, and {decimal(free)} is free")
        for folder in self._folders:
            if folder.lacking and (repository := folder.repository):
                size = repository.bytes_to_download(folder.lacking)
                listener.note(
                    f"Downloading {decimal(size) if size > 0 else 'the weights'} of {repository.name}."
                )
                repository.fetch(folder.lacking, listener)

    def _scheduler(self, denoiser: dict[str, Any], is_distilled: bool) -> dict[str, Any]:
        if self._base and self.family.has_scheduler_config:
            config = read_json(self._base.configs("scheduler") / "scheduler_config.json")
        else:
            config = self.family.built_in_scheduler(denoiser, is_distilled)
        if self.family.is_flow:
            return flow_schedule(self.family.settled_scheduler(config, is_distilled), self._settings)
        return noise_schedule(config, self._settings, self._file)

    def _tokenizer(self, encoder: str) -> Path:
        if self._base:
            return self._base.configs(self.family.tokenizer_subfolder(encoder))
        repository, subfolder = self.family.tokenizers[encoder]
        return self._open(repository, "model.configs").configs(subfolder)

    def _own(self, part: str) -> Component:
        if not self._file:
            assert self._base
            return self._base.component(part, self._settings.variant)
        return self._in_file(self._file, self._prefix_of(part), part, self._setting)

    def _prefix_of(self, part: str) -> str:
        if part == self.family.denoiser:
            return self._prefix
        usual = self.family.prefixes[part].format(denoiser=self._prefix)
        older = [
            old + usual.removeprefix(new) for new, old in _OLDER_PREFIXES.items() if usual.startswith(new)
        ]
        return next((prefix for prefix in (usual, *older) if single_files.holds(self._header, prefix)), usual)

    def _in_file(self, file: Path, prefix: str, part: str, setting: str) -> Component:
        names = [name.removeprefix(prefix) for name in read_header(file).tensors if name.startswith(prefix)]
        config = self.config(part) | self.family.config_from_names(part, names)
        configs = self._base.path / part if self._base else None
        return checked_component([file], configs, config, setting, prefix)

    def _refuse_absent(self, parts: list[str]) -> None:
        encoders = " and ".join(str(TextEncoder.of_config(self.config(p))) for p in parts if p != "vae")
        fixes = [f"list {encoders} in model.text_encoders"] if encoders else []
        if "vae" in parts:
            fixes.append("name a VAE in model.vae")
        if fixes:
            raise IncompleteModel(
                f"model.source: {self._file} is only a part of {self.family.title}; {', and '.join(fixes)}."
            )

    def _text_encoders(self) -> dict[str, Component]:
        """Each file takes the place that its kind and width fit, in whatever order they are listed."""
        setting, found = "model.text_encoders", dict[str, Component]()
        for location in self._settings.text_encoders:
            parts = [part for part in self.family.encoders if part.startswith("text_encoder")]
            places = {TextEncoder.of_config(self.config(part)): part for part in parts}
            needs = f"{self.family.title} needs {' and '.join(map(str, places))}."
            file = on_this_machine(location, setting)
            header = read_header(file, setting)
            quantized_weights(file, header, setting)
            encoder = single_files.text_encoder_in(header)
            if encoder is None:
                raise UserError(f"{setting}: {file} is not a whole CLIP, T5 or Qwen3 text encoder. {needs}")
            if single_files.is_long_clip(header):
                raise UserError(f"{setting}: {file} is Long-CLIP, which reads more than 77 tokens. {needs}")
            if encoder not in places:
                raise UserError(f"{setting}: {file} is {encoder}, of {encoder.vocabulary:,} tokens. {needs}")
            if places[encoder] in found:
                raise UserError(f"{setting}: two of the files are {encoder}. {needs}")
            found[places[encoder]] = self._in_file(file, "", places[encoder], setting)
        return found

    def _wrong_vae(self, why: str) -> UserError:
        vae = self._settings.vae or "the model's VAE"
        return UserError(f"model.vae: {vae} {why}. Use one made for {self.family.title}.")

    def _replacement_vae(self, folder: ModelFolder) -> Component:
        if folder.path.is_file():
            header = read_header(folder.path, "model.vae")
            if (prefix := single_files.vae_prefix(header)) is None:
                raise self._wrong_vae("holds no VAE of this family's kind")
            vae = self._in_file(folder.path, prefix, "vae", "model.vae")
            channels = single_files.latent_channels(header, prefix, self.family.vae_kernel_dimensions)
            if channels != self.family.latent_channels(vae.config):
                raise self._wrong_vae("has latents of another shape")
        else:
            vae = folder.component("vae" if folder.index else "", None)
            if vae.config.get("_class_name") != (kind := self.family.components["vae"].partition(".")[2]):
                raise self._wrong_vae(f"is not an {kind}")
        if why := self.family.vae_mismatch(vae, self._own_vae_if_local()):
            raise self._wrong_vae(why)
        return vae

    def _own_vae_if_local(self) -> Component | None:
        if "vae" not in self.absent_from_source() and not is_hub_id(self._settings.source):
            with contextlib.suppress(UserError):  # it may be replaced for that very reason
                return self._own("vae")
        return None
