"""From all of a run's options to a recipe's settings."""

from __future__ import annotations

import re
from typing import Any

from ..errors import UserError
from .datasets import Find, import_datasets, import_prompts
from .options import CARRIED, NOT_NEEDED, flag, location, whole
from .reading import training_file
from .report import ImportReport

_SCHEDULES = {
    "constant": "constant",
    "constant_with_warmup": "constant",
    "linear": "linear",
    "cosine": "cosine",
}
_OPTIMIZERS = {"adamw": "adamw", "adamw8bit": "adamw8bit", "adafactor": "adafactor", "prodigy": "prodigy"}
# Where sd-scripts' defaults are not a recipe's, they are written out.
_DEFAULTS = {"train.learning_rate": 2e-6, "train.steps": 1600}
_LORA_DEFAULTS = {"method.rank": 4, "method.alpha": 1.0}
_ONLY_FOR = {"network_dim": ("lora", "lllite"), "cond_emb_dim": ("lllite",)}


def _kind(script: str, options: dict[str, Any]) -> str:
    if "lllite" in script or "cond_emb_dim" in options:
        return "lllite"
    if "textual_inversion" in script or "token_string" in options:
        return "textual_inversion"
    if re.search(r"control_?net|sd3|lumina|hunyuan", script):
        raise UserError(
            f"{script} trains something that Safelight does not: "
            "it has SD1/2, SDXL, FLUX and Anima, and LLLite for control."
        )
    return "lora" if "network" in script or options.keys() & {"network_module", "network_dim"} else "full"


def _spread_arguments(report: ImportReport) -> None:
    """`network_args` and its like hold options of their own."""
    for option in ("network_args", "optimizer_args", "lr_scheduler_args"):
        given = report.options.pop(option, None) or []
        for argument in [given] if isinstance(given, str) else given if isinstance(given, list) else []:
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
        "vectors": whole(report.take("num_vectors_per_token", "method.tokens", 1)),
    }
    file = report.take("weights", "method.tokens")
    word = report.take("init_word", "method.tokens", "thing")
    report.put("method.tokens", [token | ({"file": location(file)} if file else {"init": word})])


def _lora(report: ImportReport) -> None:
    for setting, value in _LORA_DEFAULTS.items():
        report.put(setting, value)
    module = report.take("network_module", "method.kind", "networks.lora")
    if not re.fullmatch(r"networks\.lora(_flux|_anima)?", str(module)):
        report.refuse("network_module", "a plain LoRA is trained instead")
    if report.is_on("network_args conv_dim", "method.conv, at method.rank"):
        report.put("method.conv", True)


def _text_encoders(report: ImportReport, kind: str, text_is_frozen: bool) -> None:
    if kind == "lora":
        trains_text = not (
            report.is_on("network_train_unet_only", "method.text_encoders")
            or flag(report.options.get("cache_text_encoder_outputs"))
            or text_is_frozen
            or str(report.options.get("text_encoder_lr")) in ("0", "0.0")
        )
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


def _training(report: ImportReport, kind: str) -> None:
    if report.is_on("use_8bit_adam", "train.optimizer"):
        report.options["optimizer_type"] = "AdamW8bit"
        source = "use_8bit_adam"
    else:
        source = "optimizer_type"
    if str(report.options.get("optimizer_type")).lower() == "adamw8bit" and kind != "full":
        report.carried[source] = report.options.pop("optimizer_type")
        report.skip(source, "an adapter's optimizer state is small, so plain AdamW is used")
    report.carry("optimizer_type", "train.optimizer", lambda name: _OPTIMIZERS[name.lower()])
    if "optimizer_args weight_decay" in report.options:
        decay = report.take("optimizer_args weight_decay", "train.weight_decay")
        report.put("train.weight_decay", float(decay))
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
        timesteps = [whole(report.take(name, "train.timestep_range", end)) for name, end in ends]
        report.put("train.timestep_range", timesteps)
    if str(report.options.get("log_with", "tensorboard")) == "tensorboard":
        report.take("log_with", "train.tensorboard")
        report.carry("logging_dir", "train.tensorboard", location)


def translate(script: str, options: dict[str, Any], launcher: list[str], find: Find) -> ImportReport:
    """`find` gives the path of a file that the options name."""
    in_file = training_file(find(options["config_file"])) if "config_file" in options else {}
    given = in_file | options
    report = ImportReport(given)
    kind = _kind(script, given)
    model = f"{script} {given.get('pretrained_model_name_or_path')} {given.get('network_module')}".lower()
    is_anima = script.startswith("anima_") or "qwen3" in given or "lora_anima" in model
    if "qwen3" in given:
        report.put("model.text_encoders", [location(report.take("qwen3", "model.text_encoders"))])
    report.take("config_file", "each of its options")
    _spread_arguments(report)
    for setting, value in _DEFAULTS.items():
        report.put(setting, value)
    import_datasets(report, find, kind == "lllite")
    import_prompts(report, find, kind == "lllite")
    _method(report, kind, "flux" in model or is_anima)
    _training(report, kind)
    if not report.is_on("enable_bucket", "buckets"):
        report.put("buckets.single", True)
    if is_anima or re.search("xl|flux|pony|illustrious", model) or kind == "lllite" or flag(given.get("v2")):
        report.skip("clip_skip", "only SD1 has a choice of layer")
    report.carry("clip_skip", "captions.clip_skip", whole)
    if "prior" in report.settings:  # sd-scripts takes one mean over both kinds of image, to the same ratio
        report.carry("prior_loss_weight", "prior.weight", float)
    else:
        report.skip("prior_loss_weight", "there are no class images")
    for option, (setting, convert) in CARRIED.items():
        report.carry(option, setting, convert)
    for winner, loser, option in (
        ("epochs", "steps", "max_train_steps"),
        ("save_every", "save_every_epochs", "save_every_n_epochs"),
    ):
        if winner in report.settings["train"] and report.settings["train"].pop(loser, None):
            report.skip(option, f"train.{winner} is set")
    for option, value in list(report.options.items()):
        if option in NOT_NEEDED or value in (False, "", 0):
            report.skip(option, NOT_NEEDED.get(option, "it is off"))
        else:
            report.refuse(option, "it has no equivalent")
    for option in launcher:
        report.not_needed[f"{option} (the launcher's)"] = (
            "no launcher is needed; [cluster] sets the number of GPUs"
        )
    if "source" not in report.settings.get("model", {}):
        raise UserError("The settings name no model. Add --pretrained_model_name_or_path.")
    return report
