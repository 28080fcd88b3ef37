"""From the options of kohya's sd-scripts to a recipe's settings."""

from __future__ import annotations

import re
from typing import Any

from ..errors import UserError
from . import noise_levels
from .common import FLOWS, Find, finish, import_lokr, import_optimizer, unsupported_model
from .report import ImportReport
from .sd_scripts_datasets import import_datasets, import_prompts
from .sd_scripts_options import CARRIED, NEEDS, NEUTRAL, NOT_NEEDED
from .values import flag, is_off, location, whole

_SCHEDULES = {
    "constant": "constant",
    "constant_with_warmup": "constant",
    "linear": "linear",
    "cosine": "cosine",
}
# Where sd-scripts' defaults are not a recipe's, they are written out.
_DEFAULTS = {"train.learning_rate": 2e-6, "train.steps": 1600}
_LORA_DEFAULTS = {"method.rank": 4, "method.alpha": 1.0}
_LYCORIS_LOKR = "lycoris.kohya", "lokr"
_ONLY_FOR = {"network_dim": ("lora", "lllite"), "cond_emb_dim": ("lllite",)}


def _kind(script: str, options: dict[str, Any]) -> str:
    if "lllite" in script or "cond_emb_dim" in options:
        return "lllite"
    if "textual_inversion" in script or "token_string" in options:
        return "textual_inversion"
    if re.search(r"control_?net|sd3|lumina|hunyuan|leco", f"{script} {options.get('network_module')}"):
        raise unsupported_model(f"with {script or options['network_module']}")
    return "lora" if "network" in script or options.keys() & {"network_module", "network_dim"} else "full"


def _family(script: str, options: dict[str, Any], kind: str) -> str:
    """As far as the options tell. It decides which of them apply; a run goes by the model's files."""
    code = f"{script} {options.get('network_module')}"
    model = f"{code} {options.get('pretrained_model_name_or_path')}".lower()
    if "anima" in code or options.get("qwen3"):
        return "anima"
    if "flux" in code or options.get("t5xxl") or ("flux" in model and kind == "lora"):
        return "flux"
    if re.search("xl|pony|illustrious", model) or kind == "lllite" or flag(options.get("sdxl")):
        return "sdxl"
    return "sd2" if flag(options.get("v2")) else "sd1"


def _spread_arguments(report: ImportReport) -> None:
    """`network_args` and its like hold options of their own."""
    for option in ("network_args", "optimizer_args", "lr_scheduler_args"):
        given = report.options.pop(option, None) or []
        if not isinstance(given, str | list):
            continue
        for argument in [given] if isinstance(given, str) else given:
            name, _, value = argument.partition("=")
            report.options[f"{option} {name}"] = value


def _method(report: ImportReport, kind: str, text_is_frozen: bool) -> None:
    report.put("method.kind", kind)
    for option in ("network_dim", "network_alpha", "network_dropout", "network_weights", "cond_emb_dim"):
        if kind not in _ONLY_FOR.get(option, ("lora",)) and option in report.options:
            report.refuse(option, f"it does not apply to {kind}")
    if kind == "textual_inversion":
        _token(report)
    if kind == "lora":
        _lora(report)
    _text_encoders(report, kind, text_is_frozen)


def _token(report: ImportReport) -> None:
    token = {
        "token": report.take("token_string", "method.tokens", "<token>"),
        "vectors": report.take_number(whole, "num_vectors_per_token", "method.tokens", 1),
    }
    file = report.take("weights", "method.tokens")
    word = report.take("init_word", "method.tokens", "thing")
    report.put("method.tokens", [token | ({"file": location(file)} if file else {"init": word})])


def _lora(report: ImportReport) -> None:
    for setting, value in _LORA_DEFAULTS.items():
        report.put(setting, value)
    module = report.take("network_module", "method.kind", "networks.lora")
    if module == "lycoris.kohya" and report.options.get("network_args algo", "lora") in ("lora", "locon"):
        report.take("network_args algo", "method.kind")
    elif module == "networks.lokr" or (module, report.options.get("network_args algo")) == _LYCORIS_LOKR:
        report.take("network_args algo", "method.kind")
        import_lokr(report, "network_args factor", "network_args full_matrix")
    elif not re.fullmatch(r"networks\.lora(_flux|_anima)?", str(module)):
        report.refuse("network_module", "a plain LoRA is trained instead")
    if not is_off(conv := report.take("network_args conv_dim", "method.conv")):
        report.put("method.conv", True)
        if str(conv) != str(report.options.get("network_dim", 4)):
            report.notes.append(f"The convolutions get method.rank like the rest, and not a rank of {conv}.")


def _text_encoders(report: ImportReport, kind: str, text_is_frozen: bool) -> None:
    if isinstance(rates := report.options.get("text_encoder_lr"), list):
        report.options["text_encoder_lr"] = rates[0] if rates else None
    if kind == "lora":
        trains_text = not (
            report.is_on("network_train_unet_only", "method.text_encoders")
            or flag(report.options.get("cache_text_encoder_outputs"))
            or str(report.options.get("text_encoder_lr")) in ("0", "0.0")
        )
        if trains_text and text_is_frozen:
            trains_text = False
            if not is_off(report.options.get("text_encoder_lr")):
                report.refuse("text_encoder_lr", "this family's text encoders stay frozen")
    else:
        trains_text = kind == "full" and report.is_on("train_text_encoder", "method.text_encoders")
    for option in ("text_encoder_lr", "learning_rate_te", "learning_rate_te1"):
        if trains_text:
            report.carry(option, "method.text_encoder_learning_rate", float)
        else:
            report.skip(option, "the text encoders are not trained")
    if trains_text:
        report.put("method.text_encoders", True)
        if "unet_lr" in report.options and "learning_rate" in report.options:
            report.settings["method"].setdefault(
                "text_encoder_learning_rate", float(report.options["learning_rate"])
            )


def _training(report: ImportReport) -> None:
    if report.is_on("use_8bit_adam", "train.optimizer"):
        report.skip("optimizer_type", "use_8bit_adam overrides it")
        report.options["use_8bit_adam"] = "AdamW8bit"
    option = "use_8bit_adam" if "use_8bit_adam" in report.options else "optimizer_type"
    if str(report.options.get(option)).lower() == "adafactor":
        report.options.setdefault("optimizer_args relative_step", True)
    import_optimizer(report, option, "optimizer_args ")
    if (
        report.options.get("lr_scheduler") == "cosine_with_restarts"
        and str(report.options.get("lr_scheduler_num_cycles", 1)) == "1"
    ):
        report.options["lr_scheduler"] = "cosine"
    if str(report.options.get("lr_scheduler_num_cycles")) == "1":
        report.skip("lr_scheduler_num_cycles", "one cycle is the default")
    report.carry("lr_scheduler", "train.schedule", _SCHEDULES.__getitem__)
    if report.options.keys() & {"min_timestep", "max_timestep"}:
        ends = (("min_timestep", 0), ("max_timestep", 1000))
        timesteps = [whole(report.take(name, "train.timestep_range") or end) for name, end in ends]
        if timesteps != [0, 1000]:
            report.put("train.timestep_range", timesteps)
    if str(report.options.get("log_with", "tensorboard")) == "tensorboard":
        report.take("log_with", "train.tensorboard")
        report.carry("logging_dir", "train.tensorboard", location)
    elif is_off(report.options["log_with"]):
        report.skip("logging_dir", "it is off")
    elif report.options["log_with"] == "wandb":
        report.carry("log_with", "train.report_to", lambda name: [name])
        report.skip("logging_dir", "Weights & Biases keeps the logs")


def _warmup(report: ImportReport) -> None:
    """Below 1 it is a share of the steps."""
    given, steps = report.options.get("lr_warmup_steps"), report.get("train.steps")
    if not is_off(given) and (share := float(given or 0)) < 1:
        if not steps:
            why = f"train.warmup counts steps; set it to {share:.0%} of those that `safelight plan` shows"
            return report.refuse("lr_warmup_steps", why)
        report.options["lr_warmup_steps"] = round(share * steps)
    return report.carry("lr_warmup_steps", "train.warmup", whole)


def _model_files(report: ImportReport, family: str) -> None:
    names = {"anima": ["qwen3"], "flux": ["clip_l", "t5xxl"]}.get(family, [])
    if files := [location(file) for name in names if (file := report.take(name, "model.text_encoders"))]:
        report.put("model.text_encoders", files)
    report.carry("ae", "model.vae", location)
    if family == "flux":
        report.skip("max_token_length", "FLUX goes by t5xxl_max_token_length")


def translate(
    script: str, options: dict[str, Any], launcher: list[str], find: Find, *, from_gui: bool = False
) -> ImportReport:
    report = ImportReport(dict(options))
    kind = _kind(script, options)
    family = _family(script, options, kind)
    _model_files(report, family)
    report.take("config_file", "each of its options")
    _spread_arguments(report)
    for setting, value in _DEFAULTS.items():
        report.put(setting, value)
    import_datasets(report, find, kind == "lllite")
    import_prompts(report, find, kind == "lllite", inline=from_gui)
    _method(report, kind, family in FLOWS)
    _training(report)
    if family in FLOWS:
        noise_levels.from_sd_scripts(report, family)
    if family == "anima":
        report.put("export.formats", ["kohya", "sd-scripts"])
    if not report.is_on("enable_bucket", "buckets"):
        report.put("buckets.single", True)
    if family != "sd1":
        report.skip("clip_skip", "only SD1 has a choice of layer")
    report.carry("clip_skip", "captions.clip_skip", whole)
    if "prior" in report.settings:  # sd-scripts takes one mean over both kinds of image, to the same ratio
        report.carry("prior_loss_weight", "prior.weight", float)
    else:
        report.skip("prior_loss_weight", "there are no class images")
    for option in (option for option, other in NEEDS.items() if is_off(report.options.get(other))):
        report.skip(option, "it is off")
    for option, (setting, convert) in CARRIED.items():
        report.carry(option, setting, convert)
    for winner, loser, option in (
        ("epochs", "steps", "max_train_steps"),
        ("save_every", "save_every_epochs", "save_every_n_epochs"),
    ):
        if winner in report.settings["train"] and report.settings["train"].pop(loser, None):
            report.skip(option, f"train.{winner} is set")
    _warmup(report)
    report.account_for_rest(NOT_NEEDED, NEUTRAL)
    for option in launcher:
        why = "no launcher is needed; [cluster] sets the number of GPUs"
        report.not_needed[f"{option} (the launcher's)"] = why
    if not from_gui and not report.get("datasets"):
        raise UserError("The settings name no images. Add --train_data_dir or --dataset_config.")
    if not from_gui and not report.get("model.source"):
        raise UserError("The settings name no model. Add --pretrained_model_name_or_path.")
    return finish(report, family)
