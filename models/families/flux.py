"""The spec of FLUX.1, with the configs of its gated repositories and its tensors' original names."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from ..files import single_files
from ..files.components import Component
from ..files.headers import Header, StoredTensor
from ..files.quantization import BLOCKS, quantized_weights
from ..text import ClipAndT5
from .spec import Config, FamilySpec, Vram, depth, unsupported

if TYPE_CHECKING:
    from ..info import BaseModelInfo

_SD3_SCALE = 1.5305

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
"""Without what `config_from_names` finds, and without what is the libraries' default."""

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
OUTSIDE_BLOCKS = {
    "img_in": "x_embedder",
    "txt_in": "context_embedder",
    "final_layer.linear": "proj_out",
    **{
        f"{original}_in.{layer}_layer": f"time_text_embed.{name}_embedder.linear_{number}"
        for original, name in (("time", "timestep"), ("vector", "text"), ("guidance", "guidance"))
        for layer, number in (("in", 1), ("out", 2))
    },
}


def transformer_tensors(names: Iterable[str], width: int) -> dict[str, StoredTensor]:
    """Where each of diffusers' parameters lies in a file. A name that is not an original one is kept."""
    found = {}
    for name in names:
        path, _, leaf = name.rpartition(".")
        leaf = "weight" if leaf == "scale" else leaf
        block = re.fullmatch(r"(double|single)_blocks\.(\d+)\.(.+)", path)
        if block and (layers := (DOUBLE_BLOCK if block[1] == "double" else SINGLE_BLOCK).get(block[3])):
            blocks = "single_transformer_blocks" if block[1] == "single" else "transformer_blocks"
            stem = f"{blocks}.{block[2]}"
            for index, layer in enumerate(layers):
                rows = slice(index * width, None if layer == layers[-1] else (index + 1) * width)
                found[f"{stem}.{layer}.{leaf}"] = StoredTensor(name, (rows,))
        elif path == "final_layer.adaLN_modulation.1":  # shift then scale there, and scale then shift here
            found[f"norm_out.linear.{leaf}"] = StoredTensor(name, (slice(width, None), slice(width)))
        else:
            found[f"{OUTSIDE_BLOCKS.get(path, path)}.{leaf}"] = StoredTensor(name)
    return found


class FluxSpec(FamilySpec):
    title = "FLUX"
    denoiser_weights = 11.9e9
    pipeline = "FluxPipeline"
    components: ClassVar = {
        "transformer": "diffusers.FluxTransformer2DModel",
        "vae": "diffusers.AutoencoderKL",
        "text_encoder": "transformers.CLIPTextModel",
        "text_encoder_2": "transformers.T5EncoderModel",
    }
    text = ClipAndT5
    patch = 2
    guidance = 3.5
    large_encoders = ("text_encoder_2",)
    lora_targets = r"transformer_blocks\.(?!.*\.norm)"
    qkv_groups = (DOUBLE_BLOCK["img_attn.qkv"], DOUBLE_BLOCK["txt_attn.qkv"])
    kohya_module = "networks.lora_flux"
    prefixes: ClassVar = {
        "transformer": "model.diffusion_model.",
        "vae": "vae.",
        "text_encoder": "text_encoders.clip_l.transformer.",
        "text_encoder_2": "text_encoders.t5xxl.transformer.",
    }
    built_in_configs = CONFIGS
    tokenizers: ClassVar = {
        "text_encoder": ("stabilityai/stable-diffusion-xl-base-1.0", "tokenizer"),
        "text_encoder_2": ("google-t5/t5-small", ""),
    }
    vae_name = r"^ae\b|flux"

    @staticmethod
    def width(config: Config) -> int:
        return int(config["attention_head_dim"] * config["num_attention_heads"])

    @staticmethod
    def _variant(model: BaseModelInfo) -> str:
        return "dev" if model.takes_guidance else "schnell"

    def denoiser_channels(self, denoiser: Config) -> int:
        return super().denoiser_channels(denoiser) // self.patch**2

    def max_tokens(self, model: BaseModelInfo) -> int:
        return 32 if model.is_toy else 512 if model.takes_guidance else 256

    def sampler_settings(self, model: BaseModelInfo) -> dict[str, float]:
        return super().sampler_settings(model) if model.takes_guidance else {"steps": 4, "guidance": 1.0}

    def lora_vram(self, model: BaseModelInfo) -> Vram:
        return Vram(27.2, 16.9, 11.0, 9.5, 10.9)

    def distillation(self, model: BaseModelInfo) -> str | None:
        is_schnell = not (model.takes_guidance or model.is_toy)
        return "has no guidance input, like FLUX.1 schnell, which is distilled" if is_schnell else None

    def export_metadata(self, model: BaseModelInfo) -> dict[str, str]:
        return {"ss_base_model_version": "flux1", "modelspec.architecture": f"flux-1-{self._variant(model)}"}

    def hub_repository(self, model: BaseModelInfo) -> str:
        return f"black-forest-labs/FLUX.1-{self._variant(model)}"

    def describes_file(self, file: Path, header: Header, prefix: str) -> bool:
        stems = f"{prefix}single_blocks.", f"{prefix}single_transformer_blocks."
        if not any(single_files.holds(header, stem) for stem in stems) or single_files.other_kind(header):
            return False
        if single_files.holds(header, f"{prefix}single_stream_modulations."):  # FLUX.3's
            return False
        quantized_weights(file, header, "model.source", prefix)
        inputs = single_files.shape_of(header, "img_in.weight", "x_embedder.weight", prefix=prefix)
        outputs = single_files.shape_of(header, "final_layer.linear.weight", "proj_out.weight", prefix=prefix)
        if not (inputs and outputs):
            raise unsupported("model.source", f"{file} is only a part of a FLUX transformer")
        if not 0 <= inputs[-1] - outputs[0] < max(BLOCKS.values()):  # a quantised weight may be padded
            raise unsupported("model.source", f"{file} is FLUX Fill, Canny or Depth, which take an image")
        # Its tensors are dev's, name for name.
        if "kontext" in f"{file.name} {header.metadata.get('modelspec.architecture')}".lower():
            raise unsupported(
                "model.source", f"{file} is, by its name or metadata, FLUX.1 Kontext, which edits"
            )
        return True

    def config_from_names(self, component: str, names: Collection[str]) -> dict[str, Any]:
        if component == "transformer":
            return {
                "num_layers": depth(names, "double_blocks|transformer_blocks"),
                "num_single_layers": depth(names, "single_blocks|single_transformer_blocks"),
                "guidance_embeds": any(re.search(r"guidance_(in|embedder)\.", name) for name in names),
            }
        if component == "text_encoder":
            return {
                "num_hidden_layers": depth(names, r"(?:text_model\.)?encoder\.layers|transformer\.resblocks")
            }
        return {"num_layers": depth(names, r"encoder\.block")} if component == "text_encoder_2" else {}

    def built_in_scheduler(self, denoiser: Config, is_distilled: bool) -> dict[str, Any]:
        """The scheduler of dev, which shifts by resolution, or of schnell."""
        return {
            "num_train_timesteps": 1000,
            "shift": 3.0 if denoiser["guidance_embeds"] else 1.0,
            "use_dynamic_shifting": denoiser["guidance_embeds"],
            "base_image_seq_len": 256,
            "max_image_seq_len": 4096,
            "base_shift": 0.5,
            "max_shift": 1.15,
        }

    def denoiser_tensors(self, names: Iterable[str], config: Config) -> dict[str, StoredTensor]:
        return transformer_tensors(names, self.width(config))

    def vae_mismatch(self, vae: Component, own: Component | None) -> str | None:
        if vae.prefix is None:
            is_sd3 = vae.config.get("scaling_factor") == _SD3_SCALE
        else:
            is_sd3 = "sd3" in single_files.declared_architecture(vae)
        return "is a VAE for SD3" if is_sd3 else None
