"""The kohya_ss GUI's saved JSON, turned into the options that the GUI would hand to sd-scripts."""

from __future__ import annotations

import re
from typing import Any

from . import reading, sd_scripts
from .common import Find, unsupported_model
from .report import ImportReport
from .values import flag, is_off, location

_RENAMED = {
    "optimizer": "optimizer_type",
    "max_resolution": "resolution",
    "lora_network_weights": "network_weights",
    "sdxl_no_half_vae": "no_half_vae",
    "sdxl_checkbox": "sdxl",
    "batch_size": "vae_batch_size",
    "image_folder": "train_data_dir",
    "create_buckets": "enable_bucket",
}
_MODULES = {
    "Standard": "networks.lora",
    "Kohya LoCon": "networks.lora",
    "LyCORIS/LoCon": "networks.lora",
    "LoCon": "networks.lora",
    "LyCORIS/LoKr": "networks.lokr",
    "Flux1": "networks.lora_flux",
    "Anima": "networks.lora_anima",
}
_OTHER_FAMILIES = ("sd3", "lumina", "hunyuan_image")
# The GUI saves every field, also those that the chosen model and method hide.
_OF_FLOWS = """ae clip_l t5xxl t5xxl_max_token_length t5xxl_lr apply_t5_attn_mask
discrete_flow_shift guidance_scale
timestep_sampling model_prediction_type""".split()
_OF_LYCORIS = """LyCORIS_preset factor use_cp use_tucker use_scalar decompose_both
train_on_input constrain rescaled
unit train_norm rank_dropout_scale bypass_mode dora_wd""".split()
_OF_THE_GUI = re.compile(
    r"model_list|num_machines|num_processes|multi_gpu|gpu_ids|main_process_port"
    r"|dynamo_\w+|extra_accelerate\w+"
    r"|noise_offset_type|\w+_checkbox|save_as_bool|lowvram|t5xxl_(dtype|device)|train_dir|full_path"
    r"|create_caption|generate_\w+|use_latent_files|\w+_metadata_filename"
    r"|weighting_scheme|logit_\w+|mode_scale"
)


def is_gui_file(saved: dict[str, Any]) -> bool:
    return bool(saved.keys() & {"LoRA_type", "max_resolution", "lr_warmup", "epoch"})


def _words(text: Any) -> list[str]:
    return reading.command_words(f"--first {text or ''}")[1:]


def _family(saved: dict[str, Any]) -> str:
    kind = str(saved.get("LoRA_type", "")).lower()
    for family in (*_OTHER_FAMILIES, "flux1", "anima"):
        if flag(saved.get(f"{family}_checkbox")) or kind.startswith(family[:5]):
            return family
    return "sdxl" if flag(saved.get("sdxl") or saved.get("sdxl_checkbox")) else ""


def _network(options: dict[str, Any], hidden: list[str]) -> None:
    kind = options.pop("LoRA_type", "Standard")
    options["network_module"] = _MODULES.get(kind, kind)
    if kind in ("Standard", "Flux1", "Anima"):
        hidden += ["conv_dim", "conv_alpha"]
    else:
        options["network_args"] = [f"conv_dim={options.pop('conv_dim', 0)}"]
    if kind == "LyCORIS/LoKr":
        options["network_args"].append(f"factor={options.pop('factor', -1)}")
        options["network_args"].append(f"full_matrix={options.pop('full_matrix', False)}")
    hidden += [] if kind.startswith("LyCORIS") else _OF_LYCORIS
    text, unet = (not is_off(options.get(name)) for name in ("text_encoder_lr", "unet_lr"))
    if text != unet:
        options["network_train_unet_only" if unet else "network_train_text_encoder_only"] = True
    for name in ("text_encoder_lr", "unet_lr"):  # at 0 the GUI leaves them out, and learning_rate counts
        if is_off(options.get(name)):
            hidden.append(name)


def _length(options: dict[str, Any], hidden: list[str]) -> None:
    """`epoch` counts only where the GUI works out the steps itself."""
    others = ("max_train_epochs", "max_train_steps", "dataset_config")
    if all(is_off(options.get(name)) for name in others) and "epoch" in options:
        options["max_train_epochs"] = options.pop("epoch")
    percent = options.pop("lr_warmup", 0)
    if is_off(options.get("lr_warmup_steps")) and not is_off(percent):
        options["lr_warmup_steps"] = min(float(percent) / 100, 0.99)
    hidden.append("epoch")
    if options.get("lr_scheduler") == "constant":
        hidden.append("lr_warmup_steps")


def translate(saved: dict[str, Any], flags: dict[str, Any], find: Find) -> ImportReport:
    if (family := _family(saved)) in _OTHER_FAMILIES:
        raise unsupported_model(family)
    options: dict[str, Any] = {}
    hidden = [] if family == "flux1" else list(_OF_FLOWS)
    for name, value in saved.items():
        owner = re.match(r"(sdxl|flux1|anima|sd3|lumina|hunyuan_image)_(?!checkbox)(.*)", name)
        if isinstance(value, str) and value.startswith("put "):  # a preset's "put the full path to ... here"
            value = ""
        if owner and owner[1] == family:
            name = owner[2]
            hidden = [each for each in hidden if each != name]
        elif owner or _OF_THE_GUI.fullmatch(name) or name.startswith("huber_"):
            hidden.append(name)
        name = name if name in hidden else _RENAMED.get(name, name)
        options[name] = options[name] if name in options and is_off(value) else value
    options["sdxl"] = family == "sdxl"
    for name in options.keys() & {"optimizer_args", "lr_scheduler_args"}:
        options[name] = _words(options[name]) if isinstance(options[name], str) else options[name]
    if "image_folder" in saved and saved.get("train_dir") and is_off(saved.get("dataset_config")):
        options["in_json"] = f"{location(saved['train_dir'])}/{saved.get('latent_metadata_filename')}"
    else:
        hidden.append("dataset_repeats")
    is_multires = saved.get("noise_offset_type") == "Multires"
    hidden += ["noise_offset", "adaptive_noise_scale"] if is_multires else ["multires_noise_iterations"]
    hidden += ["learning_rate_te"] if family == "sdxl" else ["learning_rate_te1", "learning_rate_te2"]
    if options.keys() & {"LoRA_type", "network_dim"}:
        _network(options, hidden)
    elif "image_folder" not in saved and "token_string" not in saved:  # DreamBooth trains the text encoder
        options["train_text_encoder"] = family != "sdxl" or not is_off(options.get("learning_rate_te1"))
    _length(options, hidden)
    extra = reading.command_line(_words(options.pop("additional_parameters", "")))[1]
    used = {name: value for name, value in options.items() if name not in hidden} | extra | flags
    report = sd_scripts.translate("", used, [], find, from_gui=True)
    report.not_needed |= {name: "it is off" for name in options if name not in used}
    report.tool = "the kohya_ss GUI"
    return report
