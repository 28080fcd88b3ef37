"""Finding a base model: on the hub, in a folder, in a single file, or among the miniatures."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...configs.errors import UserError
from ...configs.locations import PICKLES, is_hub_id
from ...configs.recipe import Model
from .description import FAMILIES, BaseModelInfo, Component, read_json, unsupported
from .hub import Repository, one_variant, variant_order
from .schedules import flow_schedule, noise_schedule
from .weights import Header, on_this_machine, pickle_refused, read_floats, read_header

MINIATURES = Path(__file__).parents[2] / "demo" / "miniatures"

_PIPELINES = {family.pipeline: name for name, family in reversed(FAMILIES.items())}
_SD2_PROBE = "model.diffusion_model.output_blocks.11.1.transformer_blocks.0.norm1.bias"

Announce = Callable[[str], None]


class _Layout:
    """A diffusers folder, on disk or on the hub."""

    def __init__(self, location: str, setting: str, revision: str | None = None) -> None:
        self.setting = setting
        self.repository = Repository(location, revision, setting) if is_hub_id(location) else None
        self.path = self.repository.folder if self.repository else _local(location, setting)

    def configs(self, subfolder: str) -> Path:
        if self.repository:
            self.repository.fetch_configs(subfolder)
        return self.path / subfolder

    def component(self, subfolder: str, variant: str | None, fetch: Announce | None) -> Component:
        folder = self.configs(subfolder)
        config = read_json(folder / "config.json")
        names = self.repository.names_in(subfolder) if self.repository else os.listdir(folder)
        weights = one_variant(names, variant_order(variant, from_hub=bool(self.repository)))
        if not weights:
            if pickled := [name for name in names if name.endswith(PICKLES)]:
                raise pickle_refused(self.setting, folder / pickled[0])
            raise UserError(f"{self.setting}: {folder} holds no .safetensors weights. Download it again.")
        if (shards := re.search(r"-of-(\d+)", weights[0])) and int(shards[1]) != len(weights):
            raise UserError(f"{self.setting}: {folder} lacks some of its weight files. Download it again.")
        if self.repository and not all((folder / name).exists() for name in weights):
            if fetch is None:
                return Component(folder=str(folder), config=config, files=())
            fetch(f"downloading the weights of {subfolder or 'the VAE'} from the hub")
            self.repository.fetch(subfolder, weights)
        for name in weights:
            read_header(folder / name, self.setting)
        return Component(folder=str(folder), config=config, files=tuple(str(folder / n) for n in weights))


def _local(location: str, setting: str) -> Path:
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


def find_model(settings: Model, fetch: Announce | None = None) -> BaseModelInfo:
    """Check the model's files. Weights come from the hub only if there is a `fetch` to announce it."""
    layout = _Layout(settings.source, "model.source", settings.revision)
    file = layout.path if layout.path.is_file() else None
    if file:
        header = read_header(file, "model.source")
        name = _family_of_file(file, header)
        layout = _Layout(settings.configs or _config_repository(name, file, header), "model.configs")
    elif settings.configs:
        raise UserError("model.configs is for a single-file model; remove it.")
    index, family_name = _family_of_folder(layout)
    family = FAMILIES[family_name]
    if file and family_name != name:
        raise UserError(
            f"model.configs: {layout.path} describes {family.title}, but {file.name} is "
            f"{FAMILIES[name].title}. Give a folder of the same family."
        )
    config = read_json(layout.configs("scheduler") / "scheduler_config.json")
    scheduler = flow_schedule(config, settings) if family.is_flow else noise_schedule(config, settings, file)
    components = {}
    for part, prefix in family.prefixes.items():
        if part == "vae" and settings.vae:
            components[part] = _replacement_vae(settings.vae, layout, fetch)
        elif file:
            components[part] = _in_file(file, prefix, layout.configs(part), "model.source")
        else:
            components[part] = layout.component(part, settings.variant, fetch)
    for encoder in family.encoders:
        layout.configs(encoder.replace("text_encoder", "tokenizer"))
    channels = components["vae"].config.get("latent_channels", 4) * family.patch**2
    if channels != components[family.denoiser].config.get("in_channels", 4):
        raise UserError(f"model.vae: this VAE's latents do not fit {family.title}. Use one made for it.")
    named = is_hub_id(settings.source) or settings.source.startswith("miniature:")
    return BaseModelInfo(
        label=settings.source if named else Path(settings.source).name,
        family_name=family_name,
        folder=str(layout.path),
        components=components,
        scheduler=scheduler,
        zeroes_negative=family_name == "sdxl" and index.get("force_zeros_for_empty_prompt", True),
    )


def _family_of_folder(layout: _Layout) -> tuple[dict[str, Any], str]:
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


def _family_of_file(file: Path, header: Header) -> str:
    first = header.tensors.get("model.diffusion_model.input_blocks.0.0.weight")
    if first and first["shape"][1] != 4:
        raise unsupported("model.source", f"{file} is an inpainting or editing model")
    for name, family in FAMILIES.items():
        needed = [prefix for part, prefix in family.prefixes.items() if part != "vae"]
        held = (any(tensor.startswith(prefix) for tensor in header.tensors) for prefix in needed)
        if all(needed) and all(held):
            return name
    is_lora = any("lora" in name for name in header.tensors)
    what = "a LoRA" if is_lora else "not a whole model of a known family"
    raise unsupported("model.source", f"{file} is {what}")


def _config_repository(family: str, file: Path, header: Header) -> str:
    # SD2 files do not say whether they are the 512 or the 768 model; this bias spreads wider in the latter.
    if (
        family == "sd2"
        and _SD2_PROBE in header.tensors
        and read_floats(file, header, _SD2_PROBE).std() <= 0.09
    ):
        return f"{FAMILIES[family].configs}-base"
    return FAMILIES[family].configs


def _in_file(file: Path, prefix: str, folder: Path, setting: str) -> Component:
    if not any(name.startswith(prefix) for name in read_header(file, setting).tensors):
        raise UserError(f"{setting}: {file} holds no VAE. Name one in model.vae.")
    return Component(
        folder=str(folder), config=read_json(folder / "config.json"), files=(str(file),), prefix=prefix
    )


def _replacement_vae(location: str, base: _Layout, fetch: Announce | None) -> Component:
    layout = _Layout(location, "model.vae")
    if not layout.path.is_file():
        subfolder = "vae" if (layout.path / "model_index.json").exists() else ""
        component = layout.component(subfolder, None, fetch)
        if component.config.get("_class_name") != "AutoencoderKL":
            raise UserError(f"model.vae: {location} is not an AutoencoderKL. Give a VAE made for the model.")
        return component
    names = read_header(layout.path, "model.vae").tensors
    prefixes = (
        prefix for prefix in ("first_stage_model.", "vae.", "") if f"{prefix}encoder.conv_in.weight" in names
    )
    if (prefix := next(prefixes, None)) is None:
        raise UserError(f"model.vae: {location} holds no VAE. Give a VAE made for the model.")
    return _in_file(layout.path, prefix, base.configs("vae"), "model.vae")
