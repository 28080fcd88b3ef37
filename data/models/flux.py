"""FLUX.1 without its gated repositories: its configs, and its tensors' names in Black Forest Labs' code."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from typing import Any

from .headers import Stored

TOKENIZERS = {
    "text_encoder": ("stabilityai/stable-diffusion-xl-base-1.0", "tokenizer"),
    "text_encoder_2": ("google-t5/t5-small", ""),
}
"""For each text encoder, an ungated hub repository and subfolder with the vocabulary that FLUX uses."""

CONFIGS: dict[str, dict[str, Any]] = {
    "transformer": {
        "in_channels": 64,
        "num_attention_heads": 24,
        "attention_head_dim": 128,
        "joint_attention_dim": 4096,
        "pooled_projection_dim": 768,
    },
    "vae": {
        "down_block_types": ["DownEncoderBlock2D"] * 4,
        "up_block_types": ["UpDecoderBlock2D"] * 4,
        "block_out_channels": [128, 256, 512, 512],
        "layers_per_block": 2,
        "latent_channels": 16,
        "sample_size": 1024,
        "scaling_factor": 0.3611,
        "shift_factor": 0.1159,
        "use_quant_conv": False,
        "use_post_quant_conv": False,
    },
    "text_encoder": {
        "model_type": "clip_text_model",
        "vocab_size": 49408,
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_attention_heads": 12,
        "hidden_act": "quick_gelu",
        "eos_token_id": 2,
    },
    "text_encoder_2": {
        "model_type": "t5",
        "vocab_size": 32128,
        "d_model": 4096,
        "d_ff": 10240,
        "d_kv": 64,
        "num_heads": 64,
        "feed_forward_proj": "gated-gelu",
    },
}
"""Without what `read_from_names` finds, and without what is the libraries' default."""

# Each original layer, and the layers of diffusers that it holds one after another.
DOUBLE_BLOCK = {
    "img_attn.qkv": ("attn.to_q", "attn.to_k", "attn.to_v"),
    "txt_attn.qkv": ("attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj"),
    "img_attn.proj": ("attn.to_out.0",),
    "txt_attn.proj": ("attn.to_add_out",),
    "img_mlp.0": ("ff.net.0.proj",),
    "img_mlp.2": ("ff.net.2",),
    "txt_mlp.0": ("ff_context.net.0.proj",),
    "txt_mlp.2": ("ff_context.net.2",),
    "img_mod.lin": ("norm1.linear",),
    "txt_mod.lin": ("norm1_context.linear",),
    "img_attn.norm.query_norm": ("attn.norm_q",),
    "img_attn.norm.key_norm": ("attn.norm_k",),
    "txt_attn.norm.query_norm": ("attn.norm_added_q",),
    "txt_attn.norm.key_norm": ("attn.norm_added_k",),
}
SINGLE_BLOCK = {
    "linear1": ("attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp"),
    "linear2": ("proj_out",),
    "modulation.lin": ("norm.linear",),
    "norm.query_norm": ("attn.norm_q",),
    "norm.key_norm": ("attn.norm_k",),
}
_OUTSIDE_BLOCKS = {
    "img_in": "x_embedder",
    "txt_in": "context_embedder",
    "final_layer.linear": "proj_out",
    **{
        f"{original}_in.{layer}_layer": f"time_text_embed.{name}_embedder.linear_{number}"
        for original, name in (("time", "timestep"), ("vector", "text"), ("guidance", "guidance"))
        for layer, number in (("in", 1), ("out", 2))
    },
}


def scheduler_config(takes_guidance: bool) -> dict[str, Any]:
    """dev's, which shifts by resolution, or schnell's."""
    return {
        "num_train_timesteps": 1000,
        "shift": 3.0 if takes_guidance else 1.0,
        "use_dynamic_shifting": takes_guidance,
        "base_image_seq_len": 256,
        "max_image_seq_len": 4096,
        "base_shift": 0.5,
        "max_shift": 1.15,
    }


def read_from_names(component: str, names: Collection[str]) -> dict[str, Any]:
    """The part of a config that differs between FLUX files: the depth, and dev's guidance input."""

    def depth(pattern: str) -> int:
        return len({match[1] for name in names if (match := re.match(rf"(?:{pattern})\.(\d+)\.", name))})

    if component == "transformer":
        return {
            "num_layers": depth("double_blocks|transformer_blocks"),
            "num_single_layers": depth("single_blocks|single_transformer_blocks"),
            "guidance_embeds": any(re.search(r"guidance_(in|embedder)\.", name) for name in names),
        }
    if component == "text_encoder":
        return {"num_hidden_layers": depth(r"(?:text_model\.)?encoder\.layers|transformer\.resblocks")}
    return {"num_layers": depth(r"encoder\.block")} if component == "text_encoder_2" else {}


def transformer_tensors(names: Iterable[str], width: int) -> dict[str, Stored]:
    """Where each of diffusers' parameters lies in a file. A name that is not an original one is kept."""
    found = {}
    for name in names:
        path, _, leaf = name.rpartition(".")
        leaf = "weight" if leaf == "scale" else leaf
        block = re.fullmatch(r"(double|single)_blocks\.(\d+)\.(.+)", path)
        if block and (layers := (DOUBLE_BLOCK if block[1] == "double" else SINGLE_BLOCK).get(block[3])):
            stem = f"{'single_' * (block[1] == 'single')}transformer_blocks.{block[2]}"
            for index, layer in enumerate(layers):
                rows = slice(index * width, None if layer == layers[-1] else (index + 1) * width)
                found[f"{stem}.{layer}.{leaf}"] = Stored(name, (rows,))
        elif path == "final_layer.adaLN_modulation.1":  # shift then scale there, and scale then shift here
            found[f"norm_out.linear.{leaf}"] = Stored(name, (slice(width, None), slice(width)))
        else:
            found[f"{_OUTSIDE_BLOCKS.get(path, path)}.{leaf}"] = Stored(name)
    return found
