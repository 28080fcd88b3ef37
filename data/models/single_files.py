"""Telling from a safetensors file's header what it holds: which denoiser, text encoder or VAE."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...configs.errors import UserError
from .description import FAMILIES, Component, unsupported
from .headers import Header, read_floats, read_header
from .quantization import refuse_unreadable

_DENOISER_PREFIXES = ("model.diffusion_model.", "diffusion_model.", "")
_SD2_PROBE = "output_blocks.11.1.transformer_blocks.0.norm1.bias"
_VAE_PROBE = "encoder.conv_in.weight"
_REFINER_CONDITION_WIDTH = 2560
# What has no place here, by a pattern that one of its tensors' names has.
_OTHER_KINDS = {
    r"lora_|\.lora\.|hada_w1|lokr_w1": "a LoRA",
    r"controlnet_|input_hint_block\.|lllite_": "a ControlNet",
    r"distilled_guidance_layer\.": "Chroma",
    r"double_stream_modulation_img\.": "FLUX.2",
    r"individual_token_refiner\.": "a Hunyuan model",
    r"joint_blocks\.|pos_embed\.proj\.": "Stable Diffusion 3",
    r"llm_adapter\.": "Anima",
    r"cap_embedder\.": "Z-Image or Lumina",
    r"transformer_blocks\.0\.img_mod\.": "Qwen-Image",
    r"double_stream_blocks\.": "HiDream",
    r"head\.modulation": "Wan",
}
VAE_NAMES = {"SD1 or SD2": r"vae-ft-(mse|ema)|kl-f8|stable-diffusion-v[12]", "SDXL": r"sd_?xl|diffusion-xl"}
_VAE_SCALES = {0.18215: "SD1 or SD2", 0.13025: "SDXL"}
_SD3_SCALE = 1.5305
_LEAST_LIKENESS = 0.3  # a cosine: a fine-tuned VAE is near 1, and one trained apart is near 0


class Denoiser(NamedTuple):
    family: str
    prefix: str


class TextEncoder(NamedTuple):
    kind: str
    """`CLIP` or `T5`."""
    width: int
    vocabulary: int

    @classmethod
    def of_config(cls, config: Mapping[str, Any]) -> TextEncoder:
        kind, width = ("T5", config["d_model"]) if "d_model" in config else ("CLIP", config["hidden_size"])
        return cls(kind, width, config["vocab_size"])

    def __str__(self) -> str:
        known = {("CLIP", 768): "CLIP-L", ("CLIP", 1024): "CLIP-H", ("CLIP", 1280): "CLIP-G"}
        name = {**known, ("T5", 4096): "T5-XXL"}.get(self[:2], f"a {self.kind} of width {self.width}")
        return f"a multilingual T5 (UMT5 or mT5) of width {self.width}" if self.vocabulary > 2e5 else name


def _shape(header: Header, *names: str, prefix: str = "") -> list[int] | None:
    return next((header.tensors[prefix + n]["shape"] for n in names if prefix + n in header.tensors), None)


def holds(header: Header, prefix: str) -> bool:
    return any(name.startswith(prefix) for name in header.tensors)


def _unet_family(file: Path, header: Header, prefix: str) -> str:
    if (_shape(header, "input_blocks.0.0.weight", "conv_in.weight", prefix=prefix) or [])[1:2] != [4]:
        raise unsupported("model.source", f"{file} is an inpainting or editing model")
    if {"edm_mean", "edm_vpred.sigma_max"} & header.tensors.keys():
        name = "Playground 2.5" if "edm_mean" in header.tensors else "CosXL"
        raise unsupported("model.source", f"{file} is marked as having an EDM noise schedule, like {name}")
    for name, family in FAMILIES.items():
        if family.denoiser == "unet" and all(holds(header, family.prefixes[e]) for e in family.encoders):
            return name
    if added := _shape(header, "label_emb.0.0.weight", "add_embedding.linear_1.weight", prefix=prefix):
        if added[-1] == _REFINER_CONDITION_WIDTH:
            raise unsupported("model.source", f"{file} is the SDXL refiner")
        return "sdxl"
    middle = "middle_block.1.proj_in.weight", "mid_block.attentions.0.proj_in.weight"
    return "sd2" if len(_shape(header, *middle, prefix=prefix) or []) == 2 else "sd1"


def denoiser_in(file: Path, header: Header) -> Denoiser:
    """The file's denoiser, whether or not its text encoders and VAE are there too."""
    for prefix in _DENOISER_PREFIXES:
        # By its last layer, which a ControlNet lacks. Merged checkpoints carry stray tensors of other kinds.
        if _shape(header, "out.2.weight", "conv_out.weight", prefix=prefix):
            refuse_unreadable(file, header, "model.source", prefix)
            return Denoiser(_unet_family(file, header, prefix), prefix)
    names = "\n".join(header.tensors)
    if kind := next((kind for pattern, kind in _OTHER_KINDS.items() if re.search(pattern, names)), None):
        raise unsupported("model.source", f"{file} is {kind}")
    for prefix in _DENOISER_PREFIXES:
        if any(holds(header, f"{prefix}single_{blocks}.") for blocks in ("blocks", "transformer_blocks")):
            refuse_unreadable(file, header, "model.source", prefix)
            inputs = _shape(header, "img_in.weight", "x_embedder.weight", prefix=prefix)
            outputs = _shape(header, "final_layer.linear.weight", "proj_out.weight", prefix=prefix)
            if not (inputs and outputs):
                raise unsupported("model.source", f"{file} is only a part of a FLUX transformer")
            if inputs[-1] != outputs[0]:
                raise unsupported("model.source", f"{file} is FLUX Fill, Canny or Depth, which take an image")
            return Denoiser("flux", prefix)
    if vae_prefix(header) is not None:
        raise UserError(f"model.source: {file} is a VAE. Name it in model.vae, and the denoiser here.")
    if text_encoder_in(header):
        raise UserError(
            f"model.source: {file} is a text encoder. List it in model.text_encoders, and the denoiser here."
        )
    raise unsupported("model.source", f"{file} is no model of a known family")


def config_repository(file: Path, header: Header, denoiser: Denoiser) -> str:
    """The hub repository with the configs and tokenizers of a Stable Diffusion file."""
    repository, probe = FAMILIES[denoiser.family].configs, denoiser.prefix + _SD2_PROBE
    # SD2 files do not say whether they are the 512 or the 768 model; this bias spreads wider in the latter.
    if denoiser.family == "sd2" and probe in header.tensors:
        bias = read_floats(file, header, probe)
        return f"{repository}-base" if bias is not None and bias.std() <= 0.09 else repository
    return repository


def text_encoder_in(header: Header) -> TextEncoder | None:
    """The text encoder of a file that holds one and nothing else."""
    clip = "text_model.embeddings.token_embedding.weight", "embeddings.token_embedding.weight"
    if shape := _shape(header, *clip, "token_embedding.weight"):
        return TextEncoder("CLIP", shape[-1], shape[0])
    shape = _shape(header, "shared.weight", "encoder.embed_tokens.weight")
    is_whole = _shape(header, "encoder.final_layer_norm.weight")
    return TextEncoder("T5", shape[-1], shape[0]) if shape and is_whole else None


def is_long_clip(header: Header) -> bool:
    positions = (
        e for name, e in header.tensors.items() if re.search(r"^(?!vis).*position(al)?_embedding", name)
    )
    return any(entry["shape"][:1] != [77] for entry in positions)


def vae_prefix(header: Header) -> str | None:
    return next((p for p in ("first_stage_model.", "vae.", "") if p + _VAE_PROBE in header.tensors), None)


def latent_channels(header: Header, prefix: str) -> int | None:
    shape = _shape(header, "decoder.conv_in.weight", prefix=prefix)
    return shape[1] if shape and len(shape) == 4 else None


def _first_layer(vae: Component) -> np.ndarray | None:
    for file in vae.files:
        if (name := (vae.prefix or "") + _VAE_PROBE) in (header := read_header(file)).tensors:
            return read_floats(file, header, name)
    return None


def _are_unrelated(vae: Component, own: Component) -> bool:
    first, second = _first_layer(vae), _first_layer(own)
    if first is None or second is None or first.shape != second.shape:
        return False
    return bool((first * second).sum() < _LEAST_LIKENESS * np.linalg.norm(first) * np.linalg.norm(second))


def _said(vae: Component) -> str:
    """What a VAE's file says it is for: in its metadata, or else in its name."""
    return str(
        read_header(vae.files[0]).metadata.get("modelspec.architecture") or Path(vae.files[0]).name
    ).lower()


def vae_mismatch(vae: Component, family: str, own: Component | None) -> str | None:
    """Why a VAE of the right shapes has other latents than the model. Several families' look alike."""
    if FAMILIES[family].denoiser != "unet":
        is_sd3 = vae.config.get("scaling_factor") == _SD3_SCALE if vae.prefix is None else "sd3" in _said(vae)
        return "is a VAE for SD3" if is_sd3 else None
    if vae.prefix is None:
        made_for = _VAE_SCALES.get(vae.config.get("scaling_factor", 0.18215))
    else:
        made_for = next((k for k, pattern in VAE_NAMES.items() if re.search(pattern, _said(vae))), None)
    if made_for and (made_for == "SDXL") != (family == "sdxl"):
        return f"is a VAE for {made_for}"
    if vae.prefix is not None and own and _are_unrelated(vae, own):
        return "has weights unrelated to those of the model's own VAE (if it does fit, give it as a folder)"
    return None
