"""From a job of ai-toolkit to a recipe's settings."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable
from typing import Any

from ..data import ALPHA
from ..errors import UserError
from ..locations import is_hub_id
from . import noise_levels
from .common import (
    EDITORS,
    FLOWS,
    Find,
    finish,
    import_lokr,
    import_optimizer,
    put_resolutions,
    share_settings,
    unsupported_model,
)
from .reading import flattened, prompt_lines
from .report import ImportReport, by_name
from .values import extension, flag, is_off, location, precision, whole

_FAMILIES = {name: name for name in ("sd1", "sd2", "sdxl", "flux", "anima", "krea2")}
_FAMILIES |= {"sd15": "sd1", "xl": "sdxl", "v2": "sd2", "zimage": "z-image", "qwen_image_2": "qwen-image"}
_SCHEDULES = {
    "constant": "constant",
    "constant_with_warmup": "constant",
    "linear": "linear",
    "cosine": "cosine",
}
_CARRIED: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "name": ("name", str),
    "training_folder": ("export.to", location),
    "training_seed": ("seed", whole),
    "trigger_word": ("captions.trigger", str),
    "model.name_or_path": ("model.source", location),
    "model.vae_path": ("model.vae", location),
    "model.is_v_pred": ("model.prediction", lambda _: "v_prediction"),
    "model.quantize": ("train.float8", flag),
    "save.dtype": ("export.precision", precision),
    "save.save_every": ("train.save_every", whole),
    "save.max_step_saves_to_keep": ("train.keep_checkpoints", whole),
    "train.steps": ("train.steps", whole),
    "train.batch_size": ("train.batch_size", whole),
    "train.lr": ("train.learning_rate", float),
    "train.unet_lr": ("train.learning_rate", float),
    "train.lr_scheduler": ("train.schedule", _SCHEDULES.__getitem__),
    "train.lr_scheduler_params.num_warmup_steps": ("train.warmup", whole),
    "train.dtype": ("train.precision", precision),
    "train.gradient_checkpointing": ("train.gradient_checkpointing", flag),
    "train.max_grad_norm": ("train.max_grad_norm", float),
    "train.min_snr_gamma": ("train.min_snr_gamma", float),
    "train.noise_offset": ("train.noise_offset", float),
    "train.train_text_encoder": ("method.text_encoders", flag),
    "sample.sample_every": ("train.sample_every", whole),
    "sample.sample_steps": ("evaluate.steps", whole),
    "sample.guidance_scale": ("evaluate.guidance", float),
    "sample.neg": ("evaluate.negative", str),
    "sample.seed": ("evaluate.seeds", lambda seed: [whole(seed)]),
}
_OF_A_LORA: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "network.linear": ("method.rank", whole),
    "network.rank": ("method.rank", whole),
    "network.alpha": ("method.alpha", float),
    "network.linear_alpha": ("method.alpha", float),
    "network.dropout": ("method.dropout", float),
    "network.conv": ("method.conv", flag),
    "network.pretrained_lora_path": ("method.init", location),
}
_SHARED: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "caption_dropout_rate": ("captions.dropout", float),
    "token_dropout_rate": ("captions.tag_dropout", float),
    "shuffle_tokens": ("captions.shuffle", flag),
    "keep_tokens": ("captions.keep_tags", whole),
    "trigger_word": ("captions.trigger", str),
    "flip_x": ("buckets.flip", flag),
    "square_crop": ("buckets.single", flag),
}
_NOT_NEEDED = by_name(
    {
        "caches are on by default, and are kept in the store": (
            "cache_* train.cache_* train.unload_text_encoder"
        ),
        "loading and memory are managed for you": (
            "device model.low_vram model.layer_offloading* model.quantize_te model.qtype_te "
            "model.text_encoder_bits num_workers prefetch_factor train.xformers train.sdp"
        ),
        "it is about the tool's log or interface": "logging.* log_dir performance_log_every sqlite_db_path",
        "the family is read from the model": "model.arch model.is_* train.noise_scheduler sample.sampler",
        "exports are always safetensors": "save.save_format",
        "it only changes which samples are drawn": (
            "sample.walk_seed sample.sample_start_step train.skip_first_sample train.force_first_sample"
        ),
        "it is for video": (
            "*fps shrink_video_to_frames do_i2v train.switch_boundary_every network.split_multi*"
        ),
    }
)
_NEUTRAL = {
    "train.train_unet": True,
    "train.content_or_style": "balanced",
    "train.loss_type": "mse",
    "model.qtype": "qfloat8",
    "sample.network_multiplier": 1,
    "sample.num_frames": 1,
    "num_frames": 1,
    "network_weight": 1,
    "loss_multiplier": 1,
    "buckets": True,
}


def is_job(tables: dict[str, Any]) -> bool:
    return isinstance(tables.get("config"), dict) and "process" in tables["config"]


def _family(options: dict[str, Any]) -> str:
    flags = [
        n.removeprefix("model.is_") for n, on in options.items() if n.startswith("model.is_") and flag(on)
    ]
    name = str(options.get("model.arch") or next((f for f in flags if f != "v_pred"), "sd1")).partition(":")[
        0
    ]
    if re.fullmatch(r"flux_?3(_image)?(_klein)?(_base)?", name):
        return "flux3"
    if name not in _FAMILIES:
        raise unsupported_model(name)
    return _FAMILIES[name]


def _method(report: ImportReport, family: str) -> None:
    if any(name.startswith("embedding.") for name in report.options):
        token = {
            "token": report.take("embedding.trigger", "method.tokens", "custom_embedding"),
            "init": report.take("embedding.init_words", "method.tokens", "*"),
            "vectors": report.take_number(whole, "embedding.tokens", "method.tokens", 4),
        }
        report.put("method.tokens", [token])
    if not any(name.startswith("network.") for name in report.options):
        return report.put("method.kind", "textual_inversion" if report.get("method.tokens") else "full")
    report.put("method.kind", "pivotal" if report.get("method.tokens") else "lora")
    if (network := str(report.take("network.type", "method.kind", "lora")).lower()) == "lokr":
        import_lokr(report, "network.lokr_factor", "network.lokr_full_rank")
    elif network not in ("lora", "locon", "lierla"):
        report.refuse("network.type", "a plain LoRA is trained instead")
    report.put("method.rank", 4)
    if family in FLOWS:
        for option in ("network.alpha", "network.linear_alpha", "network.conv", "network.conv_alpha"):
            report.skip(option, "ai-toolkit ignores it for this family")
    else:
        report.put("method.alpha", 1.0)
    for option, (setting, convert) in _OF_A_LORA.items():
        report.carry(option, setting, convert)
    return None


def _references(part: ImportReport, option: str) -> None:
    """They are one path or a list, or else numbered options. A gap would move the later ones up."""
    given = part.take(option, "references") or []
    numbered = [part.take(f"{option}_{number}", "references") for number in (1, 2, 3)]
    if any(later and not earlier for earlier, later in itertools.pairwise(numbered)):
        raise UserError(f"The settings skip a number among {option}_1 to {option}_3. Close the gap.")
    if paths := [*filter(None, numbered)] or (given if isinstance(given, list) else [given]):
        part.put("references", list(map(location, paths)))


def _datasets(report: ImportReport, edits: bool) -> None:
    datasets = []
    for options in report.take("datasets", "datasets", []):
        part = ImportReport(dict(options))
        path = location(part.take("folder_path", "path") or part.take("dataset_path", "path"))
        if part.is_on("is_reg", "prior") and not report.get("prior"):
            prompt = part.take("default_caption", "prior.prompt", "a photo")
            report.put(
                "prior", {"path": path, "prompt": prompt, "weight": float(options.get("network_weight", 1))}
            )
            continue
        if flag(options.get("is_reg")):
            report.unsupported[f"is_reg in {path}"] = "a recipe has one folder of class images"
            continue
        given = part.take("resolution", "resolution", 512)
        put_resolutions(part, [whole(side) for side in (given if isinstance(given, list) else [given])])
        for option, (setting, convert) in _SHARED.items():
            part.carry(option, setting, convert)
        shared, part.settings = flattened(part.settings), {"path": path}
        share_settings(report, shared, path)
        part.carry("num_repeats", "repeats", whole)
        part.carry("default_caption", "caption", str)
        if edits:
            _references(part, "control_path")
        part.carry("mask_path", "mask", location)
        part.carry("alpha_mask", "mask", lambda _: ALPHA)
        part.carry("caption_ext", "caption_extension", extension)
        part.account_for_rest(_NOT_NEEDED, _NEUTRAL)
        report.include(part, "datasets", "datasets.")
        report.carried |= {f"datasets.{o}": s for o, (s, _) in _SHARED.items() if o in part.carried}
        report.carried |= {"datasets.resolution": "buckets.resolution"}
        datasets.append(part.settings)
    report.put("datasets", datasets)


def _prompts(report: ImportReport, edits: bool) -> None:
    size = [
        report.take_number(whole, f"sample.{side}", "evaluate.prompts", 512) for side in ("width", "height")
    ]
    given = [
        *report.take("sample.prompts", "evaluate.prompts", []),
        *report.take("sample.samples", "evaluate.prompts", []),
    ]
    prompts = []
    for entry in given:
        options = dict(entry) if isinstance(entry, dict) else {"prompt": entry}
        options |= (prompt_lines(" ".join(str(options["prompt"]).split())) or [{"prompt": ""}])[0]
        text = options.pop("prompt").replace("[trigger]", report.get("captions.trigger") or "")
        part = ImportReport(options, {"prompt": text})
        part.put(
            "size",
            [
                part.take_number(whole, side, "size", n)
                for side, n in zip(("width", "height"), size, strict=True)
            ],
        )
        for option in ("neg", "negative_prompt"):
            part.carry(option, "negative", str)
        if edits:
            _references(part, "ctrl_img")
        part.carry("guidance_scale", "guidance", float)
        part.carry("sample_steps", "steps", whole)
        part.account_for_rest({}, _NEUTRAL)
        report.include(part, "evaluate.prompts", "sample.samples.")
        prompts.append(part.settings)
    if report.is_on("train.disable_sampling", "evaluate.prompts"):
        report.put("evaluate.prompts", [])
    elif prompts:
        report.put("evaluate.prompts", prompts)


def _training(report: ImportReport, find: Find) -> None:
    import_optimizer(report, "train.optimizer", "train.optimizer_params.")
    if report.get("train.optimizer") == "prodigy" and report.get("train.learning_rate") < 0.1:
        report.put("train.learning_rate", 1.0)  # as ai-toolkit does
    names = ("train.gradient_accumulation", "train.gradient_accumulation_steps")
    if (batches := max(report.take_number(whole, name, "train.accumulation", 1) for name in names)) > 1:
        report.put("train.accumulation", batches)
    if report.is_on("train.ema_config.use_ema", "method.ema"):
        report.put("method.ema", report.take_number(float, "train.ema_config.ema_decay", "method.ema", 0.999))
    else:
        report.skip("train.ema_config.ema_decay", "it is off")
    if report.get("method.text_encoders"):
        report.carry("train.text_encoder_lr", "method.text_encoder_learning_rate", float)
    kept = "train.diff_output_preservation"
    suits = report.get("captions.trigger") and not (report.get("method.tokens") or report.get("prior"))
    if suits and report.options.get(f"{kept}_class") and report.is_on(kept, "output_preservation"):
        report.carry(f"{kept}_class", "output_preservation.class_word", str)
        report.carry(f"{kept}_multiplier", "output_preservation.weight", float)
    for option in (kept, "train.blank_prompt_preservation"):
        for other in [name for name in report.options if name.startswith(f"{option}_")]:
            if is_off(report.options.get(option)):
                report.skip(other, "it is off")
    if adapter := report.take("model.assistant_lora_path", "model.training_adapter"):
        adapter = location(adapter)
        if is_hub_id("/".join(adapter.split("/")[:2])) and not find(adapter).exists():
            adapter = f"hf://{adapter}{'' if adapter.count('/') > 1 else '/pytorch_lora_weights.safetensors'}"
        report.put("model.training_adapter", adapter)


def translate(job: dict[str, Any], flags: dict[str, Any], find: Find) -> ImportReport:
    process, *others = job["config"]["process"]
    shared = {name: value for name, value in job["config"].items() if name != "process"}
    report = ImportReport(flattened(shared) | flattened(process) | flags, tool="ai-toolkit")
    kind = report.take("type", "method.kind")
    if kind not in ("sd_trainer", "diffusion_trainer", "ui_trainer") or "adapter" in process:
        raise unsupported_model("an image adapter" if "adapter" in process else f"with a {kind} process")
    if others:
        report.unsupported["the further processes"] = "a recipe is one job"
    family = _family(report.options)
    _method(report, family)
    report.put("train.learning_rate", 1e-6)
    for option, (setting, convert) in _CARRIED.items():
        report.carry(option, setting, convert)
    _training(report, find)
    if family in FLOWS:
        noise_levels.from_ai_toolkit(report)
    else:
        report.skip("train.timestep_type", "only flow models read it")
    _datasets(report, family in EDITORS)
    _prompts(report, family in EDITORS)
    if family == "qwen-image" and report.get("model.source") == "Comfy-Org/Qwen-Image-2.1":
        report.put("model.source", "Qwen/Qwen-Image-2.1")  # the same weights, in diffusers' layout
    report.account_for_rest(_NOT_NEEDED, _NEUTRAL)
    return finish(report, family)
