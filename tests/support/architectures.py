"""The configs of the full-size models, and models made from them with random weights."""

from __future__ import annotations

import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers

from safelight.models.sources import MINIATURES

_CLIP = {"vocab_size": 49408, "eos_token_id": 2}
_CLIP_L = {
    **_CLIP,
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
}
_CLIP_G = {
    **_CLIP,
    "hidden_size": 1280,
    "intermediate_size": 5120,
    "num_hidden_layers": 32,
    "num_attention_heads": 20,
    "projection_dim": 1280,
    "hidden_act": "gelu",
}
_CLIP_H = {
    **_CLIP,
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 23,
    "num_attention_heads": 16,
    "hidden_act": "gelu",
}
_T5_XXL = {
    "d_model": 4096,
    "d_ff": 10240,
    "num_layers": 24,
    "num_heads": 64,
    "feed_forward_proj": "gated-gelu",
}
_VAE = {
    "down_block_types": ("DownEncoderBlock2D",) * 4,
    "up_block_types": ("UpDecoderBlock2D",) * 4,
    "block_out_channels": (128, 256, 512, 512),
    "layers_per_block": 2,
    "sample_size": 1024,
}
_SD21_UNET = {
    "attention_head_dim": (5, 10, 20, 20),
    "cross_attention_dim": 1024,
    "use_linear_projection": True,
    "upcast_attention": True,
    "sample_size": 96,
}
_SDXL_UNET = {
    "block_out_channels": (320, 640, 1280),
    "attention_head_dim": (5, 10, 20),
    "cross_attention_dim": 2048,
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
    "up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
    "transformer_layers_per_block": (1, 2, 10),
    "use_linear_projection": True,
    "sample_size": 128,
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 256,
    "projection_class_embeddings_input_dim": 2816,
}
_FLUX_VAE = {
    "latent_channels": 16,
    "shift_factor": 0.1159,
    "use_quant_conv": False,
    "use_post_quant_conv": False,
}
_ANIMA = {"num_attention_heads": 16, "rope_scale": (1.0, 4.0, 4.0), "extra_pos_embed_type": None}
_QWEN_4B = {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36, "num_key_value_heads": 8}
_QWEN_8B = _QWEN_4B | {"hidden_size": 4096, "intermediate_size": 12288}
_QWEN_06B = _QWEN_4B | {
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
}
ARCHITECTURES: dict[str, dict[str, tuple[Any, dict[str, Any]]]] = {
    "sd15": {
        "unet": (diffusers.UNet2DConditionModel, {"cross_attention_dim": 768, "sample_size": 64}),
        "vae": (diffusers.AutoencoderKL, _VAE),
        "text_encoder": (transformers.CLIPTextModel, _CLIP_L),
    },
    "sd21": {
        "unet": (diffusers.UNet2DConditionModel, _SD21_UNET),
        "vae": (diffusers.AutoencoderKL, _VAE),
        "text_encoder": (transformers.CLIPTextModel, _CLIP_H),
    },
    "sdxl": {
        "unet": (diffusers.UNet2DConditionModel, _SDXL_UNET),
        "vae": (diffusers.AutoencoderKL, _VAE),
        "text_encoder": (transformers.CLIPTextModel, _CLIP_L),
        "text_encoder_2": (transformers.CLIPTextModelWithProjection, _CLIP_G),
    },
    "flux": {
        "transformer": (diffusers.FluxTransformer2DModel, {"guidance_embeds": True}),
        "vae": (diffusers.AutoencoderKL, {**_VAE, "latent_channels": 16, "shift_factor": 0.1159}),
        "text_encoder": (transformers.CLIPTextModel, _CLIP_L),
        "text_encoder_2": (transformers.T5EncoderModel, _T5_XXL),
    },
    "anima": {
        "transformer": (diffusers.CosmosTransformer3DModel, _ANIMA),
        "vae": (diffusers.AutoencoderKLQwenImage, {}),
        "text_encoder": (transformers.Qwen3Model, _QWEN_06B),
        "text_conditioner": (diffusers.AnimaTextConditioner, {}),
    },
    "krea2": {
        "transformer": (diffusers.Krea2Transformer2DModel, {}),
        "vae": (diffusers.AutoencoderKLQwenImage, {}),
        "text_encoder": (transformers.Qwen3VLModel, {"text_config": _QWEN_4B, "vision_config": {"depth": 1}}),
    },
    "z-image": {
        "transformer": (diffusers.ZImageTransformer2DModel, {}),
        "vae": (diffusers.AutoencoderKL, {**_VAE, **_FLUX_VAE}),
        "text_encoder": (transformers.Qwen3Model, _QWEN_4B),
    },
    "flux3": {
        "transformer": (diffusers.Flux3Transformer2DModel, {}),
        "vae": (diffusers.AutoencoderKLFlux2, {}),
        "text_encoder": (transformers.Qwen3VLModel, {"text_config": _QWEN_4B, "vision_config": {"depth": 1}}),
    },
    "qwen-image": {
        "transformer": (diffusers.QwenImage21Transformer2DModel, {}),
        "vae": (diffusers.AutoencoderKLQwenImage21, {}),
        "text_encoder": (
            transformers.Qwen3VLModel,
            {"text_config": _QWEN_8B, "vision_config": {"out_hidden_size": 4096}},
        ),
    },
}


def build(model: str, component: str, device: str) -> Any:
    kind, config = ARCHITECTURES[model][component]
    with torch.device(device):
        return kind(kind.config_class(**config)) if component.startswith("text_encoder") else kind(**config)


def write_random_model(model: str, folder: Path, device: str, components: Sequence[str] = ()) -> None:
    """A diffusers folder with those components at full size, or else all. The rest is the miniature's."""
    shutil.copytree(MINIATURES / model, folder)
    torch.manual_seed(0)
    for component in components or ARCHITECTURES[model]:
        shutil.rmtree(folder / component)
        build(model, component, device).bfloat16().save_pretrained(folder / component)
    if model == "krea2":  # the miniature reads other layers of its text encoder
        index = json.loads((path := folder / "model_index.json").read_text())
        path.write_text(json.dumps(index | {"text_encoder_select_layers": None}))
