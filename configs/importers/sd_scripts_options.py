"""What becomes of sd-scripts' options. One that is neither listed here nor translated is unsupported."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .report import by_name
from .values import flag, location, precision, sides, whole

CARRIED: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "pretrained_model_name_or_path": ("model.source", location),
    "vae": ("model.vae", location),
    "v_parameterization": ("model.prediction", lambda _: "v_prediction"),
    "zero_terminal_snr": ("model.zero_terminal_snr", flag),
    "output_name": ("name", str),
    "output_dir": ("export.to", location),
    "save_precision": ("export.precision", precision),
    "seed": ("seed", whole),
    "resolution": ("buckets.resolution", sides),
    "min_bucket_reso": ("buckets.min_side", whole),
    "max_bucket_reso": ("buckets.max_side", whole),
    "bucket_reso_steps": ("buckets.step", whole),
    "bucket_no_upscale": ("buckets.upscale", lambda value: not flag(value)),
    "flip_aug": ("buckets.flip", flag),
    "shuffle_caption": ("captions.shuffle", flag),
    "keep_tokens": ("captions.keep_tags", whole),
    "keep_tokens_separator": ("captions.keep_separator", str),
    "caption_dropout_rate": ("captions.dropout", float),
    "caption_tag_dropout_rate": ("captions.tag_dropout", float),
    "max_token_length": ("captions.max_tokens", whole),
    "t5xxl_max_token_length": ("captions.max_tokens", whole),
    "qwen3_max_token_length": ("captions.max_tokens", whole),
    "t5_max_token_length": ("captions.max_tokens", whole),
    "validation_split": ("validation.share", float),
    "max_train_steps": ("train.steps", whole),
    "max_train_epochs": ("train.epochs", whole),
    "train_batch_size": ("train.batch_size", whole),
    "batch_size": ("train.batch_size", whole),
    "gradient_accumulation_steps": ("train.accumulation", whole),
    "learning_rate": ("train.learning_rate", float),
    "unet_lr": ("train.learning_rate", float),
    "max_grad_norm": ("train.max_grad_norm", float),
    "min_snr_gamma": ("train.min_snr_gamma", float),
    "noise_offset": ("train.noise_offset", float),
    "mixed_precision": ("train.precision", precision),
    "gradient_checkpointing": ("train.gradient_checkpointing", flag),
    "fp8_base": ("train.float8", flag),
    "fp8_base_unet": ("train.float8", flag),
    "torch_compile": ("train.compile", flag),
    "save_every_n_steps": ("train.save_every", whole),
    "save_every_n_epochs": ("train.save_every_epochs", whole),
    "save_last_n_epochs": ("train.keep_checkpoints", whole),
    "sample_every_n_steps": ("train.sample_every", whole),
    "network_dim": ("method.rank", whole),
    "network_alpha": ("method.alpha", float),
    "network_dropout": ("method.dropout", float),
    "network_weights": ("method.init", location),
    "cond_emb_dim": ("method.control_dim", whole),
}

_NOT_NEEDED = {
    "caches are on by default, and are kept in the store": (
        "cache_latents cache_latents_to_disk cache_text_encoder_outputs cache_text_encoder_outputs_to_disk "
        "cache_info skip_cache_check vae_batch_size text_encoder_batch_size"
    ),
    "attention is always PyTorch's fused one": (
        "xformers sdpa mem_eff_attn diffusers_xformers attn_mode split_attn"
    ),
    "loading and memory are managed for you": (
        "persistent_data_loader_workers max_data_loader_n_workers highvram lowram "
        "vae_chunk_size vae_disable_cache disable_mmap_load_safetensors num_cpu_threads_per_process"
    ),
    "frozen weights are in half precision anyway, and trained ones stay float32": "full_bf16 full_fp16",
    "the VAE changes precision by itself when it has to": "no_half_vae",
    "every checkpoint can be resumed, by running the same command again": (
        "save_state save_state_on_train_end save_last_n_epochs_state save_last_n_steps_state"
    ),
    "exports are always safetensors": "save_model_as use_safetensors",
    "the family is read from the model": "v2 sdxl sdxl_checkbox",
    "the export's title is the recipe's name": "metadata_title",
    "the base model is always sampled beside the checkpoints": "sample_at_first",
    "they only describe the file or the log": (
        "training_comment metadata_author metadata_description metadata_license metadata_tags log_prefix "
        "log_tracker_name log_config"
    ),
    "credentials never go in a recipe": "huggingface_token wandb_api_key",
}
NOT_NEEDED = by_name(_NOT_NEEDED)

# sd-scripts reads these from a dataset's file, for each dataset or subset; a recipe has one value for all.
SHARED_BY_DATASETS = (
    "resolution batch_size enable_bucket min_bucket_reso max_bucket_reso bucket_reso_steps bucket_no_upscale "
    "flip_aug shuffle_caption keep_tokens keep_tokens_separator caption_dropout_rate "
    "caption_tag_dropout_rate "
    "validation_split"
).split()

# sd-scripts' defaults, where they ask for nothing that a recipe would not do.
NEUTRAL = {
    "loss_type": "l2",
    "lr_scheduler_power": 1,
    "lr_scheduler_num_cycles": 1,
    "guidance_scale": 1,
    "sigmoid_scale": 1,
    "logit_std": 1,
    "weighting_scheme": "uniform",
    "model_prediction_type": "raw",
    "network_multiplier": 1,
    "train_blocks": "all",
    "caption_separator": ",",
}
# Options that only have an effect beside another.
NEEDS = {
    "multires_noise_discount": "multires_noise_iterations",
    "ip_noise_gamma_random_strength": "ip_noise_gamma",
    "noise_offset_random_strength": "noise_offset",
    "adaptive_noise_scale": "noise_offset",
}
