"""From a config or preset of OneTrainer to a recipe's settings."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Callable
from typing import Any

from ..errors import UserError
from . import noise_levels
from .common import (
    FLOWS,
    Find,
    finish,
    import_lokr,
    import_optimizer,
    put_resolutions,
    share_settings,
    unsupported_model,
)
from .reading import flattened, read_settings, read_text
from .report import ImportReport, by_name
from .values import flag, hub_file, location, precision, whole

_FAMILIES = {"STABLE_DIFFUSION_15": "sd1", "STABLE_DIFFUSION_XL_10_BASE": "sdxl", "FLUX_DEV_1": "flux"}
_FAMILIES |= {f"STABLE_DIFFUSION_2{n}{base}": "sd2" for n in "01" for base in ("", "_BASE")}
_FAMILIES |= {"ANIMA": "anima", "KREA_2": "krea2", "Z_IMAGE": "z-image"}
_KINDS = {"LORA": "lora", "FINE_TUNE": "full", "EMBEDDING": "textual_inversion"}
# A preset holds only what differs from these.
_DEFAULTS = {
    "model_type": "STABLE_DIFFUSION_15",
    "training_method": "FINE_TUNE",
    "learning_rate": 3e-6,
    "learning_rate_warmup_steps": 200,
    "epochs": 100,
    "resolution": "512",
    "text_encoder.train": True,
}
_CARRIED: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "base_model_name": ("model.source", hub_file),
    "vae.model_name": ("model.vae", hub_file),
    "force_v_prediction": ("model.prediction", lambda _: "v_prediction"),
    "force_epsilon_prediction": ("model.prediction", lambda _: "epsilon"),
    "rescale_noise_scheduler_to_zero_terminal_snr": ("model.zero_terminal_snr", flag),
    "output_dtype": ("export.precision", precision),
    "train_dtype": ("train.precision", precision),
    "epochs": ("train.epochs", whole),
    "batch_size": ("train.batch_size", whole),
    "gradient_accumulation_steps": ("train.accumulation", whole),
    "learning_rate": ("train.learning_rate", float),
    "learning_rate_scheduler": (
        "train.schedule",
        {n: n.lower() for n in ("CONSTANT", "LINEAR", "COSINE")}.__getitem__,
    ),
    "learning_rate_warmup_steps": ("train.warmup", whole),
    "clip_grad_norm": ("train.max_grad_norm", float),
    "offset_noise_weight": ("train.noise_offset", float),
}
_NOT_NEEDED = by_name(
    {
        "caches are on by default, and are kept in the store": "*cache* *_caching",
        "loading and memory are managed for you": (
            "*offload* *gradient_checkpointing *_device device_indexes dataloader_threads "
            "attention_mechanism "
            "compile *weight_dtype fallback_train_dtype quantization.* *gradient_reduce* offline_mode "
            "optimizer.fused* optimizer.foreach optimizer.stochastic_rounding"
        ),
        "every checkpoint can be resumed, by running the same command again": "*backup*",
        "it is about the tool's log or interface": (
            "*__version debug_* workspace_dir *tensorboard* cloud.* optimizer_defaults* layer_filter_* "
            "include_train_config prevent_overwrites save_filename_prefix name seed concept_stats* *.uuid"
        ),
        "samples are drawn, and the loss checked, at each checkpoint": (
            "sample_* non_ema_sampling validat* save_every* save_skip_first"
        ),
        "exports are safetensors, for ComfyUI and diffusers": (
            "output_model_format bundle_additional_embeddings"
        ),
        "credentials never go in a recipe": "secrets.*",
        "the chosen model, method or option does not read it": (
            "prior.* decoder* effnet_encoder.* unconditional_transformer.* text_encoder_[34]* frames oft_* "
            "lokr_* lora_* embedding.* ema_* huber_delta vb_loss_strength loss_weight_strength unmasked_* "
            "*.include *.train_embedding *.stop_training_after_unit *_sequence_length vae.* unet.* "
            "transformer.* text_encoder* *_max_strength *_max_angle *_variations text.tag_dropout_* "
            "text.caps_randomize_[mpl]* image.resolution_override text.keep_tags_count text.prompt_path"
        ),
    }
)
_NEUTRAL = {
    "mse_strength": 1,
    "learning_rate_cycles": 1,
    "timestep_shift": 1,
    "timestep_distribution": "UNIFORM",
    "loss_weight_fn": "CONSTANT",
    "loss_weight": 1,
    "text.tag_delimiter": ",",
    "optimizer.beta1": 0.9,
    "optimizer.beta2": 0.999,
    "optimizer.eps": 1e-8,
}
# The config holds the options of every optimizer; these are on by default, and belong to others than ours.
_OF_OTHER_OPTIMIZERS = """weight_decay_by_lr split_groups split_groups_mean factored
factored_fp32 use_stableadamw
d_limiter use_schedulefree rms_rescaling""".split()


def is_config(tables: dict[str, Any]) -> bool:
    return bool(tables.keys() & {"training_method", "base_model_name", "output_model_destination"})


def _entries(report: ImportReport, inline: str, named: str, setting: str, find: Find) -> list[ImportReport]:
    """The concepts or samples that are enabled. They are in the config, or in a file that it names."""
    entries, file = report.take(inline, setting), report.take(named, setting)
    if entries is None and file and not find(file).is_file():
        report.notes.append(f"{file} is not there, so its {inline} are left out.")
    elif entries is None and file:
        entries = read_settings(find(file))
    parts = (ImportReport(flattened(entry)) for entry in entries or ())
    return [part for part in parts if flag(part.options.pop("enabled", True))]


def _captions(part: ImportReport, find: Find) -> None:
    source = part.take("text.prompt_source", "template", "sample")
    if source == "filename":
        part.put("template", "{stem}")
    elif source == "concept":
        first, *others = read_text(find(part.take("text.prompt_path", "template"))).strip().split("\n")
        part.put("template", first)
        if others:
            part.refuse("text.prompt_path", "only its first line is used")
    else:
        part.put("lines", "alternatives")


def _datasets(report: ImportReport, find: Find) -> None:
    datasets, is_masked = [], report.is_on("masked_training", "datasets.mask")
    if is_masked:
        why = "a mask's black has no weight here"
        report.unsupported |= dict.fromkeys(("unmasked_probability", "unmasked_weight"), why)
        report.options = {
            name: value for name, value in report.options.items() if name not in report.unsupported
        }
    for part in _entries(report, "concepts", "concept_file_name", "datasets", find):
        path, kind = location(part.take("path", "path")), part.take("type", "held_out", "STANDARD")
        if kind == "PRIOR_PREDICTION":
            report.unsupported[f"the prior prediction of {path}"] = "[prior] trains on class images instead"
            continue
        part.carry("image.enable_random_flip", "buckets.flip", flag)
        part.carry("text.enable_tag_shuffling", "captions.shuffle", flag)
        if part.is_on("text.tag_dropout_enable", "captions.tag_dropout"):
            is_whole = part.take("text.tag_dropout_mode", "captions.tag_dropout", "FULL") == "FULL"
            part.carry("text.tag_dropout_probability", "captions.tag_dropout", float)
            if is_whole:
                part.refuse("text.tag_dropout_mode", "each tag is dropped by itself")
        if part.get("captions"):
            part.put(
                "captions.keep_tags", part.take_number(whole, "text.keep_tags_count", "captions.keep_tags", 1)
            )
        shared, part.settings = flattened(part.settings), {"path": path, "format": "folder"}
        share_settings(report, shared, path)
        part.settings |= (
            {"held_out": True} if kind == "VALIDATION" or part.is_on("validation_concept", "held_out") else {}
        )
        part.settings |= {"mask": path} if is_masked else {}
        part.settings |= {} if part.is_on("include_subdirectories", "exclude") else {"exclude": ["*/*"]}
        if part.take("balancing_strategy", "repeats", "REPEATS") == "REPEATS":
            part.carry("balancing", "repeats", whole)
        else:
            part.refuse("balancing", "repeats count whole passes, and not samples")
        _captions(part, find)
        part.account_for_rest(_NOT_NEEDED, _NEUTRAL)
        report.include(part, "datasets", "concepts.")
        report.carried |= {
            f"concepts.{n}": s for n, s in part.carried.items() if s.startswith(("buckets", "captions"))
        }
        datasets.append(part.settings)
    report.put("datasets", datasets)


def _prompts(report: ImportReport, find: Find) -> None:
    prompts, seeds = [], []
    for part in _entries(report, "samples", "sample_definition_file_name", "evaluate.prompts", find):
        part.put("prompt", part.take("prompt", "prompt", ""))
        part.carry("negative_prompt", "negative", str)
        part.carry("diffusion_steps", "steps", whole)
        part.carry("cfg_scale", "guidance", float)
        if part.options.keys() >= {"width", "height"}:
            part.put("size", [part.take_number(whole, side, "size") for side in ("width", "height")])
        seeds.append(part.take_number(whole, "seed", "seed", 42))
        report.include(part, "evaluate.prompts", "samples.")
        prompts.append(part.settings)
    if prompts:
        report.put(
            "evaluate",
            {"prompts": prompts, "seeds": [seed for seed in dict.fromkeys(seeds) if seed >= 0] or [0]},
        )


def _method(report: ImportReport, family: str) -> None:
    given = report.take("training_method", "method.kind")
    if given not in _KINDS:
        raise UserError(f"training_method is {given!r}. Safelight imports {', '.join(_KINDS)}.")
    report.put("method.kind", kind := _KINDS[given])
    if kind == "textual_inversion":
        token = {
            "token": report.take("embedding.placeholder", "method.tokens", "<embedding>"),
            "init": report.take("embedding.initial_embedding_text", "method.tokens", "*"),
            "vectors": report.take_number(whole, "embedding.token_count", "method.tokens", 1),
        }
        report.put("method.tokens", [token])
        return
    if report.is_on("text_encoder.train", "method.text_encoders"):
        report.put("method.text_encoders", True)
        report.carry("text_encoder.learning_rate", "method.text_encoder_learning_rate", float)
        if report.options.get("text_encoder.stop_training_after_unit") != "NEVER":
            report.refuse("text_encoder.stop_training_after", "the text encoders train to the end")
    if family == "sdxl":
        for name in ("train", "learning_rate"):
            first = report.get(
                "method.text_encoders" if name == "train" else "method.text_encoder_learning_rate"
            )
            if (report.take(f"text_encoder_2.{name}", "method.text_encoders", first) or None) != first:
                report.refuse(f"text_encoder_2.{name}", "both text encoders are trained alike")
    if kind == "full":
        report.skip("peft_type", "it is off")
        return
    report.put("method.rank", report.take_number(whole, "lora_rank", "method.rank", 16))
    report.put("method.alpha", report.take_number(float, "lora_alpha", "method.alpha", 1))
    report.carry("dropout_probability", "method.dropout", float)
    report.carry("lora_model_name", "method.init", location)
    others = [("peft_type", "LORA"), ("lora_decompose", False)]
    if report.options.get("peft_type") == "LOKR":
        import_lokr(report, "lokr_decompose_factor", "lokr_full_matrix")
        others = [("peft_type", "LOKR"), ("lokr_weight_decompose", False)]
    for option, plain in others:
        if report.take(option, "method.kind", plain) != plain:
            report.refuse(option, f"a plain {'LoKr' if 'lokr' in option else 'LoRA'} is trained instead")
    if report.take("layer_filter", "method.conv"):
        report.refuse(
            "layer_filter", "the projections of the transformer blocks are adapted; see method.targets"
        )
    elif family not in FLOWS:
        report.put("method.conv", True)


def _training(report: ImportReport, family: str) -> None:
    denoiser = "transformer" if family in FLOWS else "unet"
    report.carry(f"{denoiser}.learning_rate", "train.learning_rate", float)
    if report.get("method.kind") == "textual_inversion":
        report.carry("embedding_learning_rate", "train.learning_rate", float)
    elif not flag(report.options.get(f"{denoiser}.train", True)):
        report.refuse(f"{denoiser}.train", "the denoiser is always trained")
    if report.options.get(f"{denoiser}.stop_training_after_unit", "NEVER") != "NEVER":
        report.refuse(f"{denoiser}.stop_training_after", "the denoiser trains to the end")
    for name, plain in (("guidance_scale", 1), ("attention_mask", False)):
        if family == "flux" and report.options.get(f"transformer.{name}", plain) != plain:
            report.refuse(f"transformer.{name}", "it has no equivalent")
    report.carry(f"{denoiser}.model_name", "model.source", hub_file)
    if report.get("model.source") and f"{denoiser}.model_name" in report.carried:
        report.refuse(
            "base_model_name", "the denoiser's file is the model; set model.text_encoders and model.vae"
        )
    if re.search("_8|_4|8A8|GGUF", str(report.options.get(f"{denoiser}.weight_dtype"))):
        kinds = {"NFLOAT_4": "nf4", "INT_W8A8": "int8"}
        report.carry(f"{denoiser}.weight_dtype", "train.quantize", lambda name: kinds.get(name, "float8"))
    import_optimizer(report, "optimizer.optimizer", "optimizer.")
    for name in _OF_OTHER_OPTIMIZERS:
        report.skip(f"optimizer.{name}", "the chosen model, method or option does not read it")
    if report.take("ema", "method.ema", "OFF") != "OFF":
        report.put("method.ema", report.take_number(float, "ema_decay", "method.ema", 0.999))
    if report.options.get("loss_weight_fn") == "MIN_SNR_GAMMA":
        report.take("loss_weight_fn", "train.min_snr_gamma")
        report.put(
            "train.min_snr_gamma", report.take_number(float, "loss_weight_strength", "train.min_snr_gamma", 5)
        )
    ends = (("min_noising_strength", 0), ("max_noising_strength", 1))
    timesteps = [
        round(1000 * report.take_number(float, name, "train.timestep_range", end)) for name, end in ends
    ]
    if timesteps != [0, 1000]:
        report.put("train.timestep_range", timesteps)
    if skipped := report.take_number(whole, "text_encoder_layer_skip", "captions.clip_skip", 0):
        report.put("captions.clip_skip", skipped + 1)
        if family != "sd1":
            report.drop("captions.clip_skip", "only SD1 has a choice of layer")
    for part in ("text_encoder", "text_encoder_2"):
        report.carry(f"{part}.dropout_probability", "captions.dropout", float)
    unit = {"STEP": "train.save_every", "EPOCH": "train.save_every_epochs"}.get(
        report.options.get("save_every_unit", "")
    )
    if unit:
        report.carry("save_every", unit, whole)


def translate(config: dict[str, Any], flags: dict[str, Any], find: Find) -> ImportReport:
    report = ImportReport(_DEFAULTS | flattened(config) | flags, tool="OneTrainer")
    if not (family := _FAMILIES.get(given := report.take("model_type", "model.source"))):
        raise unsupported_model(given)
    _method(report, family)
    for option, (setting, convert) in _CARRIED.items():
        report.carry(option, setting, convert)
    _training(report, family)
    if family in FLOWS:
        noise_levels.from_onetrainer(report)
    sizes = str(report.take("resolution", "buckets.resolution")).lower()
    if "x" in sizes:
        report.put("buckets", {"resolution": [whole(side) for side in sizes.split("x")], "single": True})
    else:
        put_resolutions(report, [whole(side) for side in sizes.split(",")])
    if report.get("buckets.progressive"):
        report.notes.append(
            "An epoch shows each image at every resolution, so it is longer than OneTrainer's."
        )
    if not flag(report.take("aspect_ratio_bucketing", "buckets.single", True)):
        report.put("buckets.single", True)
    if destination := report.take("output_model_destination", "export.to"):
        folder, file = posixpath.split(location(destination))
        report.put("export.to", folder or "out")
        report.put("name", file.removesuffix(".safetensors"))
    _datasets(report, find)
    _prompts(report, find)
    report.account_for_rest(_NOT_NEEDED, _NEUTRAL)
    return finish(report, family)
