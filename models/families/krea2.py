"""The spec of Krea 2: a single-stream transformer on twelve hidden states of Qwen3-VL."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from ..text import Arrange, TemplatedText, Tokens
from .qwen import QWEN3_4B, VAE, QwenVaeSpec
from .spec import Config, Vram

if TYPE_CHECKING:
    from ..info import BaseModelInfo

_TURBO_MU = 1.15


class Krea2Text(TemplatedText):
    """The system prompt's rows are dropped, and the closing tokens follow even a caption that is cut."""

    template = (
        "<|im_start|>system\nDescribe the image by detailing the color, shape, size, texture, quantity, "
        "text, spatial relationships of the objects and background:<|im_end|>\n<|im_start|>user\n{caption}"
    )
    closing = "<|im_end|>\n<|im_start|>assistant\n"
    dropped = 34

    @property
    def layers(self) -> list[int]:
        """The hidden states that are stacked, of which 0 is the embedding."""
        return list(self._model.pipeline_options.get("text_encoder_select_layers") or range(2, 36, 3))

    @property
    def rules(self) -> dict[str, Any]:
        return {**super().rules, "template": self.template + self.closing, "layers": self.layers}

    @property
    def width(self) -> int:
        return len(self.layers) * self._model.components["text_encoder"].config["text_config"]["hidden_size"]

    def count(self, text: str) -> int:
        return len(self._ids(text)) - self.dropped + len(self._tokenizer.encode(self.closing).ids)

    def encode(self, text: str, arrange: Arrange | None = None, length: int = 0) -> Tokens:
        closing = self._tokenizer.encode(self.closing).ids
        ids = self._ids(text)[: self.dropped + self.limit - len(closing)] + closing
        return Tokens(np.array([[ids]], np.int64), np.array([len(ids) - self.dropped - 1]))


class Krea2Spec(QwenVaeSpec):
    title = "Krea 2"
    denoiser_weights = 12.82e9
    pipeline = "Krea2Pipeline"
    pipeline_options = ("text_encoder_select_layers",)
    components: ClassVar = {
        "transformer": "diffusers.Krea2Transformer2DModel",
        "vae": "diffusers.AutoencoderKLQwenImage",
        "text_encoder": "transformers.Qwen3VLTextModel",  # without the vision tower
    }
    text = Krea2Text
    steps, guidance, guidance_offset = 28, 5.5, 1
    large_encoders = ("text_encoder",)
    quantized_layers = r"^transformer_blocks\."
    lora_targets = "."  # every linear layer, as its authors advise
    qkv_groups = (("attn.to_q", "attn.to_gate"), ("attn.to_k", "attn.to_v"), ("ff.gate", "ff.up"))
    kohya_module = "networks.lora_krea2"
    training_adapter = "hf://ostris/krea2_turbo_training_adapter/krea2_turbo_training_adapter_v1.safetensors"
    marks = ("txtfusion.", "text_fusion.")
    spare_tensors = rf"{QwenVaeSpec.spare_tensors}|^last\.(up|down)\.weight$"
    depth_setting = "num_layers", "blocks|transformer_blocks"
    prefixes: ClassVar = {**QwenVaeSpec.prefixes, "text_encoder": "text_encoders.qwen3vl_4b.transformer."}
    built_in_configs: ClassVar = {
        "transformer": {"in_channels": 64},
        "vae": VAE,
        "text_encoder": {
            "model_type": "qwen3_vl",
            "text_config": QWEN3_4B | {"model_type": "qwen3_vl_text", "rope_theta": 5e6},
        },
    }
    tokenizers: ClassVar = {"text_encoder": ("Qwen/Qwen3-VL-4B-Instruct", "")}
    original_names: ClassVar = {
        "^blocks": "^transformer_blocks",
        "^txtfusion": "^text_fusion",
        "^first": "^img_in",
        "^tmlp.0": "^time_embed.linear_1",
        "^tmlp.2": "^time_embed.linear_2",
        "^tproj.1": "^time_mod_proj",
        "^txtmlp.0.scale": "^txt_in.norm.weight",
        "^txtmlp.1": "^txt_in.linear_1",
        "^txtmlp.3": "^txt_in.linear_2",
        "^last.linear": "^final_layer.linear",
        "^last.norm.scale": "^final_layer.norm.weight",
        "^last.modulation.lin": "^final_layer.scale_shift_table",
        **{f"attn.w{letter}": f"attn.to_{letter}" for letter in "qkv"},
        "attn.wo": "attn.to_out.0",
        "attn.gate": "attn.to_gate",
        **{f"qknorm.{letter}norm.scale": f"norm_{letter}.weight" for letter in "qk"},
        "mlp": "ff",
        "prenorm.scale": "norm1.weight",
        "postnorm.scale": "norm2.weight",
        "mod.lin": "scale_shift_table",
    }

    def denoiser_channels(self, denoiser: Config) -> int:
        return super().denoiser_channels(denoiser) // self.patch**2

    def lora_vram(self, model: BaseModelInfo) -> Vram:
        return Vram(30.1, 20.1, 13.6, 11.5, 9.6)

    def export_metadata(self, model: BaseModelInfo) -> dict[str, str]:
        return {"ss_base_model_version": "krea2", "modelspec.architecture": "krea-2"}

    def hub_repository(self, model: BaseModelInfo) -> str:
        return f"krea/Krea-2-{'Turbo' if model.is_distilled else 'Raw'}"

    def built_in_scheduler(self, denoiser: Config, is_distilled: bool) -> dict[str, Any]:
        return {
            "num_train_timesteps": 1000,
            "use_dynamic_shifting": True,
            "base_shift": 0.5,
            "max_shift": 1.15,
        }

    def settled_scheduler(self, config: Config, is_distilled: bool) -> dict[str, Any]:
        if is_distilled and config.get("use_dynamic_shifting"):  # Turbo's shift is the same at every size
            return {**config, "use_dynamic_shifting": False, "shift": math.exp(_TURBO_MU)}
        return {"max_image_seq_len": 6400, **config}
