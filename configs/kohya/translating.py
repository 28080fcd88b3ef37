"""From all of a run's options to a recipe's settings."""

from __future__ import annotations

import re
from typing import Any

from ..errors import UserError
from .datasets import Find, import_datasets, import_prompts
from .ledger import Ledger
from .options import CARRIED, NOT_NEEDED, flag, location, whole
from .reading import training_file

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
            "it has SD1/2, SDXL and FLUX, and LLLite for control."
        )
    return "lora" if "network" in script or options.keys() & {"network_module", "network_dim"} else "full"


def _spread_arguments(ledger: Ledger) -> None:
    """`network_args` and its like hold options of their own."""
    for option in ("network_args", "optimizer_args", "lr_scheduler_args"):
        given = ledger.options.pop(option, None) or []
        for argument in [given] if isinstance(given, str) else given if isinstance(given, list) else []:
            name, _, value = argument.partition("=")
            ledger.options[f"{option} {name}"] = value


def _method(ledger: Ledger, kind: str, is_flux: bool) -> None:
    ledger.put("method.kind", kind)
    for option in ("network_dim", "network_alpha", "network_dropout", "network_weights", "cond_emb_dim"):
        if kind not in _ONLY_FOR.get(option, ("lora",)) and option in ledger.options:
            ledger.refuse(option, f"it does not apply to {kind}")
    if kind == "textual_inversion":
        _token(ledger)
    if kind == "lora":
        _lora(ledger)
    _text_encoders(ledger, kind, is_flux)


def _token(ledger: Ledger) -> None:
    token = {
        "token": ledger.take("token_string", "method.tokens", "<token>"),
        "vectors": whole(ledger.take("num_vectors_per_token", "method.tokens", 1)),
    }
    file = ledger.take("weights", "method.tokens")
    word = ledger.take("init_word", "method.tokens", "thing")
    ledger.put("method.tokens", [token | ({"file": location(file)} if file else {"init": word})])


def _lora(ledger: Ledger) -> None:
    for setting, value in _LORA_DEFAULTS.items():
        ledger.put(setting, value)
    module = ledger.take("network_module", "method.kind", "networks.lora")
    if not re.fullmatch(r"networks\.lora(_flux)?", str(module)):
        ledger.refuse("network_module", "a plain LoRA is trained instead")
    if ledger.is_on("network_args conv_dim", "method.conv, at method.rank"):
        ledger.put("method.conv", True)


def _text_encoders(ledger: Ledger, kind: str, is_flux: bool) -> None:
    if kind == "lora":
        trains_text = not (
            ledger.is_on("network_train_unet_only", "method.text_encoders")
            or flag(ledger.options.get("cache_text_encoder_outputs"))
            or is_flux
            or str(ledger.options.get("text_encoder_lr")) in ("0", "0.0")
        )
    else:
        trains_text = kind == "full" and ledger.is_on("train_text_encoder", "method.text_encoders")
    for option in ("text_encoder_lr", "learning_rate_te", "learning_rate_te1"):
        if trains_text:
            ledger.carry(option, "method.text_encoder_learning_rate", float)
        else:
            ledger.skip(option, "the text encoders are not trained")
    if trains_text:
        ledger.put("method.text_encoders", True)
        if "unet_lr" in ledger.options and "learning_rate" in ledger.options:
            ledger.settings["method"].setdefault(
                "text_encoder_learning_rate", float(ledger.options["learning_rate"])
            )


def _training(ledger: Ledger, kind: str) -> None:
    if ledger.is_on("use_8bit_adam", "train.optimizer"):
        ledger.options["optimizer_type"] = "AdamW8bit"
        source = "use_8bit_adam"
    else:
        source = "optimizer_type"
    if str(ledger.options.get("optimizer_type")).lower() == "adamw8bit" and kind != "full":
        ledger.carried[source] = ledger.options.pop("optimizer_type")
        ledger.skip(source, "an adapter's optimizer state is small, so plain AdamW is used")
    ledger.carry("optimizer_type", "train.optimizer", lambda name: _OPTIMIZERS[name.lower()])
    if "optimizer_args weight_decay" in ledger.options:
        decay = ledger.take("optimizer_args weight_decay", "train.weight_decay")
        ledger.put("train.weight_decay", float(decay))
    if (
        ledger.options.get("lr_scheduler") == "cosine_with_restarts"
        and str(ledger.options.get("lr_scheduler_num_cycles", 1)) == "1"
    ):
        ledger.options["lr_scheduler"] = "cosine"
    if str(ledger.options.get("lr_scheduler_num_cycles")) == "1":
        ledger.skip("lr_scheduler_num_cycles", "one cycle is the default")
    ledger.carry("lr_scheduler", "train.schedule", _SCHEDULES.__getitem__)
    if ledger.options.keys() & {"min_timestep", "max_timestep"}:
        ends = (("min_timestep", 0), ("max_timestep", 1000))
        timesteps = [whole(ledger.take(name, "train.timestep_range", end)) for name, end in ends]
        ledger.put("train.timestep_range", timesteps)
    if str(ledger.options.get("log_with", "tensorboard")) == "tensorboard":
        ledger.take("log_with", "train.tensorboard")
        ledger.carry("logging_dir", "train.tensorboard", location)


def translate(script: str, options: dict[str, Any], launcher: list[str], find: Find) -> Ledger:
    """`find` gives the path of a file that the options name."""
    in_file = training_file(find(options["config_file"])) if "config_file" in options else {}
    given = in_file | options
    ledger = Ledger(given)
    kind = _kind(script, given)
    model = f"{script} {given.get('pretrained_model_name_or_path')} {given.get('network_module')}".lower()
    ledger.take("config_file", "each of its options")
    _spread_arguments(ledger)
    for setting, value in _DEFAULTS.items():
        ledger.put(setting, value)
    import_datasets(ledger, find, kind == "lllite")
    import_prompts(ledger, find, kind == "lllite")
    _method(ledger, kind, "flux" in model)
    _training(ledger, kind)
    if not ledger.is_on("enable_bucket", "buckets"):
        ledger.put("buckets.single", True)
    if re.search("xl|flux|pony|illustrious", model) or kind == "lllite" or flag(given.get("v2")):
        ledger.skip("clip_skip", "only SD1 has a choice of layer")
    ledger.carry("clip_skip", "captions.clip_skip", whole)
    if "prior" in ledger.settings:  # sd-scripts takes one mean over both kinds of image, to the same ratio
        ledger.carry("prior_loss_weight", "prior.weight", float)
    else:
        ledger.skip("prior_loss_weight", "there are no class images")
    for option, (setting, convert) in CARRIED.items():
        ledger.carry(option, setting, convert)
    for winner, loser, option in (
        ("epochs", "steps", "max_train_steps"),
        ("save_every", "save_every_epochs", "save_every_n_epochs"),
    ):
        if winner in ledger.settings["train"] and ledger.settings["train"].pop(loser, None):
            ledger.skip(option, f"train.{winner} is set")
    for option, value in list(ledger.options.items()):
        if option in NOT_NEEDED or value in (False, "", 0):
            ledger.skip(option, NOT_NEEDED.get(option, "it is off"))
        else:
            ledger.refuse(option, "it has no equivalent")
    for option in launcher:
        ledger.not_needed[f"{option} (the launcher's)"] = (
            "no launcher is needed; [cluster] sets the number of GPUs"
        )
    if "source" not in ledger.settings.get("model", {}):
        raise UserError("The settings name no model. Add --pretrained_model_name_or_path.")
    return ledger
