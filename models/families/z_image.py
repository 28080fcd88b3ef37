"""The spec of Z-Image: a single-stream transformer on Qwen3's text and FLUX.1's latents."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, ClassVar

from ..files.headers import StoredTensor
from ..text import TemplatedText
from .flux import FluxSpec
from .qwen import QWEN3_4B, QwenTextSpec, split_rows
from .spec import Config, Vram

if TYPE_CHECKING:
    from ..info import BaseModelInfo

QKV = ("attention.to_q", "attention.to_k", "attention.to_v")


class ZImageText(TemplatedText):
    """Qwen3's chat template for one user turn, with thinking on."""

    template = "<|im_start|>user\n{caption}<|im_end|>\n<|im_start|>assistant\n"

    def attended_length(self, length: int) -> int:
        return self.padded_length(length)


class ZImageSpec(QwenTextSpec):
    title = "Z-Image"
    denoiser_weights = 6.15e9
    pipeline = "ZImagePipeline"
    components: ClassVar = {
        "transformer": "diffusers.ZImageTransformer2DModel",
        "vae": "diffusers.AutoencoderKL",
        "text_encoder": "transformers.Qwen3Model",
    }
    text = ZImageText
    steps, guidance, guidance_offset = 30, 5.0, 1
    large_encoders = ("text_encoder",)
    quantized_layers = r"^(layers|\w+_refiner)\.\d+\.(attention|feed_forward)\."
    lora_targets = r"^layers\.\d+\.(attention|feed_forward)\."
    qkv_groups = (QKV, ("feed_forward.w1", "feed_forward.w3"))
    kohya_module = "networks.lora_zimage"
    lora_prefix = "transformer."  # the original joins q, k and v, and ComfyUI maps diffusers' names
    stock_reads_lokr = True
    training_adapter = (
        "hf://ostris/zimage_turbo_training_adapter/zimage_turbo_training_adapter_v2.safetensors"
    )
    marks = ("cap_pad_token",)
    other_variants: ClassVar = {
        "siglip_embedder.": "Z-Image Omni, which also reads images",
        "dec_net.": "a Z-Image that works on pixels",
        "control_": "a Z-Image with a ControlNet",
    }
    spare_tensors = rf"{QwenTextSpec.spare_tensors}|^norm_final\.weight$"
    overflows_in_float16 = True
    depth_setting = "n_layers", "layers"
    prefixes: ClassVar = {
        "transformer": "model.diffusion_model.",
        "vae": "vae.",
        "text_encoder": "text_encoders.qwen3_4b.transformer.",
    }
    built_in_configs: ClassVar = {
        "transformer": {"in_channels": 16, "dim": 3840},
        "vae": FluxSpec.built_in_configs["vae"],
        "text_encoder": QWEN3_4B,
    }
    tokenizers: ClassVar = {"text_encoder": ("Qwen/Qwen3-4B", "")}
    vae_name = FluxSpec.vae_name + "|z.?image"
    vae_mismatch = FluxSpec.vae_mismatch
    original_names: ClassVar = {
        "^x_embedder": "^all_x_embedder.2-1",
        "^final_layer": "^all_final_layer.2-1",
        "attention.out": "attention.to_out.0",
        **{f"{letter}_norm": f"norm_{letter}" for letter in "qk"},
    }

    def lora_vram(self, model: BaseModelInfo) -> Vram:
        return Vram(16.1, 11.1, 7.8, 6.2, 9.2)

    def export_metadata(self, model: BaseModelInfo) -> dict[str, str]:
        return {"ss_base_model_version": "zimage", "modelspec.architecture": "z-image"}

    def hub_repository(self, model: BaseModelInfo) -> str:
        return "Tongyi-MAI/Z-Image-Turbo" if model.is_distilled else "Tongyi-MAI/Z-Image"

    def built_in_scheduler(self, denoiser: Config, is_distilled: bool) -> dict[str, Any]:
        return {"num_train_timesteps": 1000, "shift": 3.0 if is_distilled else 6.0}

    def denoiser_tensors(self, names: Iterable[str], config: Config) -> dict[str, StoredTensor]:
        return split_rows(super().denoiser_tensors(names, config), "attention.qkv", QKV, config["dim"])
