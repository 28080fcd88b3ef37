"""Finding a base model and each of its components: in a diffusers folder, or in single files."""

from __future__ import annotations

import contextlib
import shutil
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from ...configs.errors import UserError, some
from ...configs.locations import is_hub_id
from ...configs.recipe import Model
from . import flux, single_files
from .description import FAMILIES, BaseModelInfo, Component, read_json, unsupported
from .downloads import DownloadListener
from .headers import read_header
from .hub import hub_cache, not_enough_room
from .layouts import MINIATURES, Layout, checked_component
from .quantization import refuse_unreadable
from .schedules import flow_schedule, noise_schedule
from .single_files import TextEncoder
from .weights import on_this_machine

__all__ = ["MINIATURES", "IncompleteModel", "ModelFinder", "find_model"]

_PIPELINES = {family.pipeline: name for name, family in reversed(FAMILIES.items())}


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


def _family_of_folder(layout: Layout) -> tuple[dict[str, Any], str]:
    if not (layout.path / "model_index.json").is_file():
        raise UserError(
            f"{layout.setting}: {layout.path} has no model_index.json. "
            "Give the top folder of a diffusers model, or the path of a .safetensors file."
        )
    index = read_json(layout.path / "model_index.json")
    name = _PIPELINES.get(str(index.get("_class_name")))
    if name is None:
        raise unsupported(layout.setting, f"{layout.path} holds a {index.get('_class_name')}")
    if FAMILIES[name].denoiser != "unet":
        return index, name
    unet = read_json(layout.configs("unet") / "config.json")
    if unet.get("in_channels", 4) != 4:
        raise unsupported(layout.setting, f"{layout.path} holds an inpainting or editing model")
    return index, "sd2" if name == "sd1" and unet.get("use_linear_projection") else name


class ModelFinder:
    """Making one settles the family, and where the configs come from. It downloads no weights."""

    def __init__(self, settings: Model) -> None:
        self._settings, self._layouts = settings, list[Layout]()
        source = self._open(settings.source, "model.source", settings.revision)
        self._file = file = source.path if source.path.is_file() else None
        self._base: Layout | None = source
        """The folder of configs and tokenizers; None for FLUX's built-in configs."""
        self._index: dict[str, Any] = {}
        if file:
            self._header = read_header(file, "model.source")
            self._denoiser = single_files.denoiser_in(file, self._header)
            self.family_name = self._denoiser.family
            configs = settings.configs or single_files.config_repository(file, self._header, self._denoiser)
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

    def _open(self, location: str, setting: str, revision: str | None = None) -> Layout:
        self._layouts.append(Layout(location, setting, revision))
        return self._layouts[-1]

    def config(self, part: str) -> dict[str, Any]:
        return read_json(self._base.configs(part) / "config.json") if self._base else flux.CONFIGS[part]

    def absent_from_source(self) -> list[str]:
        """The components that a single file does not hold."""
        parts = [part for part in self.family.prefixes if part != self.family.denoiser] if self._file else []
        return [part for part in parts if not single_files.holds(self._header, self.family.prefixes[part])]

    def describe(self) -> BaseModelInfo:
        settings, family = self._settings, self.family
        for layout in self._layouts:
            layout.lacking.clear()
        replaced = self._text_encoders() | ({"vae": self._replacement_vae(self._vae)} if self._vae else {})
        self._refuse_absent([part for part in self.absent_from_source() if part not in replaced])
        components = {part: replaced.get(part) or self._own(part) for part in family.prefixes}
        denoiser = components[family.denoiser].config
        channels = components["vae"].config.get("latent_channels", 4) * family.patch**2
        if channels != denoiser.get("in_channels", 4):
            raise self._wrong_vae("has latents of another shape")
        named = is_hub_id(settings.source) or settings.source.startswith("miniature:")
        model = BaseModelInfo(
            label=settings.source if named else Path(settings.source).name,
            family_name=self.family_name,
            folder=str(self._base.path) if self._base else "",
            components=components,
            tokenizers={encoder: str(self._tokenizer(encoder)) for encoder in family.encoders},
            scheduler=self._scheduler(denoiser),
            zeroes_negative=self.family_name == "sdxl"
            and self._index.get("force_zeros_for_empty_prompt", True),
        )
        for layout in self._layouts:
            if layout.repository:
                layout.repository.remember()
        return model

    def bytes_to_download(self) -> int:
        """The size of the weights that the last `describe` found lacking."""
        total = 0
        for layout in self._layouts:
            if layout.lacking and layout.repository:
                if layout.repository.offline_because:
                    raise layout.not_downloaded(some(layout.lacking, 3))
                total += layout.repository.bytes_to_download(layout.lacking)
        return total

    def download(self, listener: DownloadListener) -> None:
        needed, free = self.bytes_to_download(), shutil.disk_usage(hub_cache()).free
        if needed > free:
            raise not_enough_room(f"the model needs {decimal(needed)}, and {decimal(free)} is free")
        for layout in self._layouts:
            if layout.lacking and (repository := layout.repository):
                size = repository.bytes_to_download(layout.lacking)
                listener.note(
                    f"Downloading {decimal(size) if size > 0 else 'the weights'} of {repository.name}."
                )
                repository.fetch(layout.lacking, listener)

    def _scheduler(self, denoiser: dict[str, Any]) -> dict[str, Any]:
        if not self._base:
            return flow_schedule(flux.scheduler_config(denoiser["guidance_embeds"]), self._settings)
        config = read_json(self._base.configs("scheduler") / "scheduler_config.json")
        if self.family.is_flow:
            return flow_schedule(config, self._settings)
        return noise_schedule(config, self._settings, self._file)

    def _tokenizer(self, encoder: str) -> Path:
        if self._base:
            return self._base.configs(encoder.replace("text_encoder", "tokenizer"))
        repository, subfolder = flux.TOKENIZERS[encoder]
        return self._open(repository, "model.configs").configs(subfolder)

    def _own(self, part: str) -> Component:
        if not self._file:
            assert self._base
            return self._base.component(part, self._settings.variant)
        prefix = self._denoiser.prefix if part == self.family.denoiser else self.family.prefixes[part]
        return self._in_file(self._file, prefix, part, "model.source")

    def _in_file(self, file: Path, prefix: str, part: str, setting: str) -> Component:
        config = self.config(part)
        if self.family_name == "flux":
            names = [
                name.removeprefix(prefix) for name in read_header(file).tensors if name.startswith(prefix)
            ]
            config = config | flux.read_from_names(part, names)
        folder = self._base.path / part if self._base else None
        return checked_component([file], folder, config, setting, prefix)

    def _refuse_absent(self, parts: list[str]) -> None:
        encoders = " and ".join(str(TextEncoder.of_config(self.config(p))) for p in parts if p != "vae")
        fixes = [f"list {encoders} in model.text_encoders"] * bool(encoders)
        fixes += ["name a VAE in model.vae"] * ("vae" in parts)
        if fixes:
            raise IncompleteModel(
                f"model.source: {self._file} is only a part of {self.family.title}; {', and '.join(fixes)}."
            )

    def _text_encoders(self) -> dict[str, Component]:
        """Each file takes the place that its kind and width fit, in whatever order they are listed."""
        setting, found = "model.text_encoders", dict[str, Component]()
        for location in self._settings.text_encoders:
            places = {TextEncoder.of_config(self.config(part)): part for part in self.family.encoders}
            needs = f"{self.family.title} needs {' and '.join(map(str, places))}."
            file = on_this_machine(location, setting)
            header = read_header(file, setting)
            refuse_unreadable(file, header, setting)
            encoder = single_files.text_encoder_in(header)
            if encoder is None:
                raise UserError(f"{setting}: {file} is not a whole CLIP or T5 text encoder. {needs}")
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

    def _replacement_vae(self, layout: Layout) -> Component:
        if layout.path.is_file():
            header = read_header(layout.path, "model.vae")
            if (prefix := single_files.vae_prefix(header)) is None:
                raise self._wrong_vae("holds no VAE of this family's kind")
            vae = self._in_file(layout.path, prefix, "vae", "model.vae")
            if single_files.latent_channels(header, prefix) != vae.config.get("latent_channels", 4):
                raise self._wrong_vae("has latents of another shape")
        else:
            vae = layout.component("vae" if (layout.path / "model_index.json").exists() else "", None)
            if vae.config.get("_class_name") != "AutoencoderKL":
                raise self._wrong_vae("is not an AutoencoderKL")
        if why := single_files.vae_mismatch(vae, self.family_name, self._own_vae_if_local()):
            raise self._wrong_vae(why)
        return vae

    def _own_vae_if_local(self) -> Component | None:
        if "vae" not in self.absent_from_source() and not is_hub_id(self._settings.source):
            with contextlib.suppress(UserError):  # it may be replaced for that very reason
                return self._own("vae")
        return None
