"""Stable Diffusion's tensors under the names of its original code, which single files and kohya use."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

_UNET_TOP = {
    "time_embedding.linear_1": "time_embed.0",
    "time_embedding.linear_2": "time_embed.2",
    "add_embedding.linear_1": "label_emb.0.0",
    "add_embedding.linear_2": "label_emb.0.2",
    "conv_in": "input_blocks.0.0",
    "conv_norm_out": "out.0",
    "conv_out": "out.2",
}
_RESNET = {
    "norm1": "in_layers.0",
    "conv1": "in_layers.2",
    "norm2": "out_layers.0",
    "conv2": "out_layers.3",
    "time_emb_proj": "emb_layers.1",
    "conv_shortcut": "skip_connection",
}
_VAE_ATTENTION = {"group_norm": "norm", "to_q": "q", "to_k": "k", "to_v": "v", "to_out.0": "proj_out"}
OPEN_CLIP = {
    "embeddings.position_embedding.weight": "positional_embedding",
    "embeddings.token_embedding": "token_embedding",
    "final_layer_norm": "ln_final",
    "encoder.layers": "transformer.resblocks",
    "layer_norm": "ln_",
    "self_attn": "attn",
    "fc1": "c_fc",
    "fc2": "c_proj",
}


def unet_path(path: str, config: Mapping[str, Any]) -> str:
    """The original path of a UNet's module."""
    if path in _UNET_TOP:
        return _UNET_TOP[path]
    match = re.fullmatch(r"(down|mid|up)_blocks?\.(?:(\d+)\.)?(\w+)\.(\d+)\.(.+)", path)
    if not match:
        raise ValueError(f"{path} has no original name")
    side, block, kind, layer, rest = match[1], int(match[2] or 0), match[3], int(match[4]), match[5]
    stride, is_attention = config.get("layers_per_block", 2) + 1, int(kind == "attentions")
    rest = _RESNET[rest] if kind == "resnets" else rest
    if side == "mid":
        return f"middle_block.{2 * layer + is_attention}.{rest}"
    if kind == "downsamplers":
        return f"input_blocks.{stride * (block + 1)}.0.op"
    if kind == "upsamplers":
        place = 2 if "Attn" in config["up_block_types"][block] else 1
        return f"output_blocks.{stride * (block + 1) - 1}.{place}.conv"
    if side == "down":
        return f"input_blocks.{stride * block + layer + 1}.{is_attention}.{rest}"
    return f"output_blocks.{stride * block + layer}.{is_attention}.{rest}"


def unet_tensors(tensors: Mapping[str, Tensor], config: Mapping[str, Any]) -> dict[str, Tensor]:
    parts = {name: name.rpartition(".") for name in tensors}
    return {f"{unet_path(path, config)}.{leaf}": tensors[name] for name, (path, _, leaf) in parts.items()}


def vae_tensors(tensors: Mapping[str, Tensor], config: Mapping[str, Any]) -> dict[str, Tensor]:
    last, renamed = len(config["block_out_channels"]) - 1, {}
    for name, tensor in tensors.items():
        if match := re.search(r"mid_block\.attentions\.0\.(.+)\.", name):
            name = name.replace(match[0], f"mid.attn_1.{_VAE_ATTENTION[match[1]]}.")
            tensor = tensor[..., None, None] if tensor.ndim == 2 else tensor  # these were 1×1 convolutions
        name = re.sub(r"mid_block\.resnets\.(\d)", lambda found: f"mid.block_{int(found[1]) + 1}", name)
        name = re.sub(r"up_blocks\.(\d+)", lambda found: f"up.{last - int(found[1])}", name)
        name = name.replace("down_blocks", "down").replace("resnets", "block").replace("samplers.0", "sample")
        renamed[name.replace("conv_shortcut", "nin_shortcut").replace("conv_norm_out", "norm_out")] = tensor
    return renamed


def clip_tensors(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"text_model.{name.removeprefix('text_model.')}": tensor for name, tensor in tensors.items()}


def open_clip_tensors(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    renamed = {}
    for original, tensor in tensors.items():
        name = original.removeprefix("text_model.")
        for old, new in OPEN_CLIP.items():
            name = name.replace(old, new)
        if name == "text_projection.weight":
            renamed["text_projection"] = tensor.T
        elif ".q_proj." in name:
            stacked = [tensors[original.replace(".q_proj.", f".{letter}_proj.")] for letter in "qkv"]
            renamed[name.replace("q_proj.", "in_proj_")] = torch.cat(stacked)
        elif not re.search(r"\.[kv]_proj\.", name):
            renamed[name] = tensor
    if "text_projection" not in renamed:
        # SD2 never runs its last layer or its projection, so diffusers drops them; other loaders want them.
        width = renamed["ln_final.weight"]
        renamed["text_projection"] = torch.eye(len(width), dtype=width.dtype)
        for name in [name for name in renamed if ".resblocks.22." in name]:
            renamed.setdefault(name.replace(".22.", ".23."), renamed[name].clone())
    return renamed
