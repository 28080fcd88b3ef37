"""Telling from a safetensors file's header what it holds: which denoiser, text encoder or VAE."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .components import Component
from .headers import Header, read_floats, read_header
from .quantization import unpacked_shape

_VAE_PROBE = "encoder.conv_in.weight"
# What has no place here, by a pattern that one of its tensors' names has.
_OTHER_KINDS = {
    r"lora_|\.lora\.|hada_w1|lokr_w1": "a LoRA",
    r"controlnet_|input_hint_block\.|lllite_": "a ControlNet",
    r"distilled_guidance_layer\.": "Chroma",
    r"double_stream_modulation_img\.": "FLUX.2",
    r"individual_token_refiner\.": "a Hunyuan model",
    r"joint_blocks\.|pos_embed\.proj\.": "Stable Diffusion 3",
    r"cap_embedder\.": "Lumina",
    r"transformer_blocks\.0\.img_mod\.": "a Qwen-Image from before 2.1",
    r"double_stream_blocks\.": "HiDream",
    r"head\.modulation": "Wan",
}
_QWEN = {"qwen3": "Qwen3", "qwen3_vl": "Qwen3-VL"}
_LEAST_LIKENESS = 0.3  # a cosine: a fine-tuned VAE is near 1, and one trained apart is near 0


class TextEncoder(NamedTuple):
    kind: str
    """`CLIP`, `T5`, `Qwen3` or `Qwen3-VL`."""
    width: int
    vocabulary: int

    @classmethod
    def of_config(cls, config: Mapping[str, Any]) -> TextEncoder:
        if (kind := _QWEN.get(config.get("model_type", ""))) is not None:
            config = config.get("text_config", config)
            return cls(kind, config["hidden_size"], config["vocab_size"])
        kind, width = ("T5", config["d_model"]) if "d_model" in config else ("CLIP", config["hidden_size"])
        return cls(kind, width, config["vocab_size"])

    def __str__(self) -> str:
        known = {("CLIP", 768): "CLIP-L", ("CLIP", 1024): "CLIP-H", ("CLIP", 1280): "CLIP-G"}
        known |= {
            ("Qwen3", 1024): "Qwen3 0.6B",
            ("Qwen3", 2560): "Qwen3 4B",
            ("Qwen3-VL", 2560): "Qwen3-VL 4B",
            ("Qwen3-VL", 4096): "Qwen3-VL 8B",
        }
        name = {**known, ("T5", 4096): "T5-XXL"}.get(self[:2], f"a {self.kind} of width {self.width}")
        return f"a multilingual T5 (UMT5 or mT5) of width {self.width}" if self.vocabulary > 2e5 else name


def shape_of(header: Header, *names: str, prefix: str = "") -> list[int] | None:
    return next((unpacked_shape(header, prefix + n) for n in names if prefix + n in header.tensors), None)


def holds(header: Header, prefix: str) -> bool:
    return any(name.startswith(prefix) for name in header.tensors)


def other_kind(header: Header) -> str | None:
    """The name of the unsupported kind of model that the file holds, if it is a known one."""
    names = "\n".join(header.tensors)
    return next((kind for pattern, kind in _OTHER_KINDS.items() if re.search(pattern, names)), None)


def text_encoder_in(header: Header) -> TextEncoder | None:
    """The text encoder of a file that holds one and nothing else."""
    clip = "text_model.embeddings.token_embedding.weight", "embeddings.token_embedding.weight"
    if shape := shape_of(header, *clip, "token_embedding.weight"):
        return TextEncoder("CLIP", shape[-1], shape[0])
    for prefix in ("", "model.", "language_model.", "model.language_model."):
        shape = shape_of(header, "embed_tokens.weight", prefix=prefix)
        if shape and holds(header, f"{prefix}layers.0.self_attn.q_norm."):
            sees = holds(header, "visual.") or holds(header, "model.visual.")
            return TextEncoder("Qwen3-VL" if sees else "Qwen3", shape[-1], shape[0])
    shape = shape_of(header, "shared.weight", "encoder.embed_tokens.weight")
    is_whole = shape_of(header, "encoder.final_layer_norm.weight")
    return TextEncoder("T5", shape[-1], shape[0]) if shape and is_whole else None


def is_long_clip(header: Header) -> bool:
    positions = (
        e
        for name, e in header.tensors.items()
        if re.search(r"^(?!.*vis(ion|ual)).*position(al)?_embedding", name)
    )
    return any(entry["shape"][:1] != [77] for entry in positions)


def vae_prefix(header: Header) -> str | None:
    prefixes = "first_stage_model.", "vae.", ""
    return next((p for p in prefixes if shape_of(header, _VAE_PROBE, "encoder.conv1.weight", prefix=p)), None)


def latent_channels(header: Header, prefix: str, kernel_dimensions: int) -> int | None:
    shape = shape_of(header, "decoder.conv_in.weight", "decoder.conv1.weight", prefix=prefix)
    # An image's kernel may be stored as a video's that is one frame deep.
    return shape[1] if shape and 2 + sum(side > 1 for side in shape[2:]) == kernel_dimensions else None


def _first_layer(vae: Component) -> np.ndarray | None:
    for file in vae.files:
        if (name := (vae.prefix or "") + _VAE_PROBE) in (header := read_header(file)).tensors:
            return read_floats(file, header, name)
    return None


def are_unrelated(vae: Component, own: Component) -> bool:
    first, second = _first_layer(vae), _first_layer(own)
    if first is None or second is None or first.shape != second.shape:
        return False
    return bool((first * second).sum() < _LEAST_LIKENESS * np.linalg.norm(first) * np.linalg.norm(second))


def declared_architecture(vae: Component) -> str:
    """What a VAE's file says it is for: in its metadata, or else in its name."""
    return str(
        read_header(vae.files[0]).metadata.get("modelspec.architecture") or Path(vae.files[0]).name
    ).lower()
