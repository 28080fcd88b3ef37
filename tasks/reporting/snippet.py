"""The model card's Python code, which loads the exported files into stock diffusers."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

from ...configs.locations import is_hub_id, is_url
from ...configs.method import EMBEDDINGS
from ...configs.recipe import Recipe
from ...models.info import BaseModelInfo

_FOLDER = "DiffusionPipeline.from_pretrained"
_DTYPE = "dtype = torch.bfloat16 if torch.cuda.is_available() else torch.float32"


def _spelled(location: str, recipe: Recipe) -> str:
    """A model's location as an expression. Cards get shared, so a far path keeps only its last name."""
    if is_hub_id(location):
        return repr(location)
    if location.startswith("miniature:"):
        return f"str(files('safelight.demo') / 'miniatures' / {location.partition(':')[2]!r})"
    path, out = Path(location), Path(home := recipe.export.side_copy_of or recipe.export.to)
    if not (is_url(location) or is_url(home)) and path.is_relative_to(out.parent):
        return repr(Path(os.path.relpath(path, out)).as_posix())
    return repr(f"path/to/{path.name}")


def _load(variable: str, loader: str, arguments: str) -> str:
    """Without a dtype, transformers keeps a file's precision and diffusers does not."""
    return f"{variable} = diffusers.{loader}({arguments}, torch_dtype=dtype)"


def _base_model(recipe: Recipe, model: BaseModelInfo, folder: str = "") -> list[str]:
    """`folder` is a copy of the base model's, to be loaded in its place."""
    family, settings = model.family, recipe.model
    source = repr(folder) if folder else _spelled(settings.source, recipe)
    denoiser = model.components[family.denoiser]
    configs = f", config={_spelled(settings.configs, recipe)}" if settings.configs else ""
    if family.is_modular:
        is_file = denoiser.prefix is not None
        folder = repr(family.hub_repository(model)) if is_file else source
        remark = "# diffusers cannot read this family's single files, so this is its base model."
        opening = [f"pipe = diffusers.ModularPipeline.from_pretrained({folder})"]
        if family.blocks_without_rewriting:
            kind, rewriting = family.blocks_without_rewriting
            opening = [
                f"blocks = diffusers.{kind}()",
                f"del blocks.sub_blocks[{rewriting!r}]  # which rewrites prompts with a large model",
                f"pipe = blocks.init_pipeline({folder})",
            ]
        return [
            *([remark] if is_file else []),
            *opening,
            "pipe.load_components(torch_dtype=dtype)  # to run, it needs torchvision",
        ]
    if denoiser.prefix is None:
        # Or diffusers would download, or look for, weights that training did without.
        is_fp16 = all(".fp16" in Path(file).name for file in denoiser.files)
        return [_load("pipe", _FOLDER, f"{source}, variant='fp16'" if is_fp16 else source)]
    if not family.is_flow and all(model.components[name].files == denoiser.files for name in family.encoders):
        return [_load("pipe", f"{family.pipeline}.from_single_file", source + configs)]
    stock = family.hub_repository(model)
    if denoiser.is_scaled:
        return [
            "# diffusers misreads scaled fp8 files. For a fine-tune, load its bf16 file instead.",
            _load("pipe", _FOLDER, repr(stock)),
        ]
    kind = family.components[family.denoiser].removeprefix("diffusers.")
    return [
        _load("denoiser", f"{kind}.from_single_file", source),
        _load("pipe", _FOLDER, f"{stock!r}, {family.denoiser}=denoiser"),
    ]


def _flow_checkpoint(recipe: Recipe, model: BaseModelInfo, path: str) -> list[str]:
    family = model.family
    is_file = model.components[family.denoiser].prefix is not None
    base = repr(family.hub_repository(model)) if is_file else _spelled(recipe.model.source, recipe)
    kind = family.components[family.denoiser].removeprefix("diffusers.")
    denoiser = _load(
        "denoiser", f"{kind}.from_single_file", f"{path!r}, config={base}, subfolder='transformer'"
    )
    if family.is_modular:
        return [denoiser, *_base_model(recipe, model), "pipe.update_components(transformer=denoiser)"]
    return [denoiser, _load("pipe", _FOLDER, f"{base}, transformer=denoiser")]


def _replacement_vae(recipe: Recipe, model: BaseModelInfo) -> list[str]:
    vae, settings = model.components["vae"], recipe.model
    if not settings.vae or model.family.is_flow:  # each has only the one
        return []
    location = _spelled(settings.vae, recipe)
    if vae.prefix is None:
        if Path(vae.folder).with_name("model_index.json").exists():
            location += ", subfolder='vae'"
        return [_load("pipe.vae", "AutoencoderKL.from_pretrained", location)]
    is_file = model.components[model.family.denoiser].prefix is not None
    configs = _spelled(settings.configs or (model.family.configs if is_file else settings.source), recipe)
    return [
        _load("pipe.vae", "AutoencoderKL.from_single_file", f"{location}, config={configs}, subfolder='vae'")
    ]


def embeddings_folder(paths: Mapping[str, str]) -> str:
    path = paths.get("embedding", EMBEDDINGS)
    return path.rpartition("/")[0] if path.endswith(".safetensors") else path


def _embeddings(recipe: Recipe, model: BaseModelInfo, folder: str) -> list[str]:
    lines = []
    for token in recipe.method.tokens:
        file = f"{folder}/{token.stem}.safetensors"
        if len(model.family.encoders) == 1:
            lines.append(f"pipe.load_textual_inversion({file!r}, token={token.token!r})")
            continue
        for key, n in (("clip_l", ""), ("clip_g", "_2")):
            parts = f"text_encoder=pipe.text_encoder{n}, tokenizer=pipe.tokenizer{n}"
            lines.append(
                f"pipe.load_textual_inversion(load_file({file!r})[{key!r}], token={token.token!r}, {parts})"
            )
    return lines


def loading_code(recipe: Recipe, model: BaseModelInfo, paths: Mapping[str, str]) -> list[str]:
    """Lines to be run in the folder of the exports. They leave the pipeline in `pipe`."""
    if "pipeline" in paths and model.family.is_flow:
        lines = _base_model(recipe, model, paths["pipeline"])
    elif "pipeline" in paths:
        lines = [_load("pipe", _FOLDER, repr(paths["pipeline"]))]
    elif "checkpoint" in paths and model.family.is_flow:
        lines = _flow_checkpoint(recipe, model, paths["checkpoint"])
    elif "checkpoint" in paths:
        lines = [_load("pipe", f"{model.family.pipeline}.from_single_file", repr(paths["checkpoint"]))]
    else:
        lines = [*_base_model(recipe, model), *_replacement_vae(recipe, model)]
    if model.predicts_v and "pipeline" not in paths:
        names = "prediction_type", "rescale_betas_zero_snr", "timestep_spacing"
        options = ", ".join(f"{name}={model.scheduler[name]!r}" for name in names)
        lines.append(
            f"pipe.scheduler = diffusers.EulerDiscreteScheduler.from_config(pipe.scheduler.config, {options})"
        )
    if lora := paths.get("diffusers") or paths.get("kohya"):
        lines.append(f"pipe.load_lora_weights('.', weight_name={lora!r})")
    lines += _embeddings(recipe, model, embeddings_folder(paths))
    if skipped := (recipe.captions.clip_skip or 1) - 1:
        lines.append(f"del pipe.text_encoder.encoder.layers[-{skipped}:]  # clip skip {skipped + 1}")
    imports = {
        "files(": "from importlib.resources import files",
        "diffusers.": "import diffusers",
        "torch_dtype": "import torch",
        "load_file(": "from safetensors.torch import load_file",
    }
    return [*(line for use, line in imports.items() if use in "".join(lines)), "", _DTYPE, *lines]
