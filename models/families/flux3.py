"""The spec of FLUX.3 klein, which generates and edits: eight hidden states of Qwen3-VL, and FLUX.2's VAE."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from ..files.headers import StoredTensor
from ..text import Arrange, TemplatedText, Tokens
from .krea2 import Krea2Spec
from .qwen import QwenTextSpec, split_rows
from .spec import Config, Vram, depth

if TYPE_CHECKING:
    from ..info import BaseModelInfo

QKV = ("attn.to_q", "attn.to_k", "attn.to_v")
_BASE, _DISTILLED = "black-forest-labs/flux-3-image-klein-base", "black-forest-labs/flux-3-image-klein"


class Flux3Text(TemplatedText):
    """One user turn. Its padding is cached and attended to, so each length has batches of its own."""

    template = "<|im_start|>user\n{caption}<|im_end|>\n<|im_start|>assistant\n"
    multiple = 80
    mixes_lengths = False
    layers = range(4, 33, 4)

    @property
    def width(self) -> int:
        return len(self.layers) * self._model.components["text_encoder"].config["text_config"]["hidden_size"]

    def length(self, text: str) -> int:
        return self.padded_length(super().length(text))

    def encode(self, text: str, arrange: Arrange | None = None, length: int = 0) -> Tokens:
        ids = self._ids(text)[: self.limit]
        padding = [self._tokenizer.token_to_id("<|endoftext|>")] * (-len(ids) % self.multiple)
        return Tokens(np.array([[ids + padding]], np.int64), np.array([len(ids) - 1]))


class Flux3Spec(QwenTextSpec):
    title = "FLUX.3 klein"
    denoiser_weights = 5.54e9
    pipeline = "Flux3ModularPipeline"
    components: ClassVar = {
        "transformer": "diffusers.Flux3Transformer2DModel",
        "vae": "diffusers.AutoencoderKLFlux2",
        "text_encoder": "transformers.Qwen3VLTextModel",  # without the vision tower
    }
    text = Flux3Text
    conditioning = ("references",)
    steps, distilled_steps, guidance = 50, 16, 3.5
    has_scheduler_config = False
    licence = "The official weights' licence, FLUX Kommunity, limits commercial use by revenue."
    blocks_without_rewriting = "Flux3AutoBlocks", "prompt_upsampler"
    large_encoders = ("text_encoder",)
    quantized_layers = lora_targets = r"^(single_transformer_blocks|txt_mode_blocks|mode_blocks\.\w+)\.\d+\."
    qkv_groups = (QKV,)
    kohya_module = ""
    marks = ("single_stream_modulations.",)
    spare_tensors = rf"{QwenTextSpec.spare_tensors}|^repa_projectors\."
    prefixes = Krea2Spec.prefixes
    vae_defaults: ClassVar = {
        "latent_channels": 32,
        "block_out_channels": [128, 256, 512, 512],
        "sample_size": 1024,
    }
    built_in_configs: ClassVar = {
        "transformer": {"in_channels": 128, "num_attention_heads": 24, "attention_head_dim": 128},
        "vae": vae_defaults,
        "text_encoder": Krea2Spec.built_in_configs["text_encoder"],
    }
    tokenizers = Krea2Spec.tokenizers
    vae_name = "flux.?[23]"
    original_names: ClassVar = {
        "^emb_in": "^x_embedders",
        "^txt_in": "^context_embedder",
        "^content_mode_blocks": "^mode_blocks",
        "^single_blocks": "^single_transformer_blocks",
        "^time_in.in_layer": "^timestep_embedder.linear_1",
        "^time_in.out_layer": "^timestep_embedder.linear_2",
        "^ref_time_in.in_layer": "^target_timestep_embedder.linear_1",
        "^ref_time_in.out_layer": "^target_timestep_embedder.linear_2",
        "^final_layer.image.linear": "^proj_out",
        "^final_layer.image.adaLN_modulation.1": "^norm_out.linear",
        **{f"{mode}.lin": f"{mode}.linear" for mode in ("image", "image_cond", "txt")},
        **{f"{letter}_proj": f"attn.to_{letter}" for letter in "qkv"},
        "attn_out": "attn.to_out.0",
        "norm.query_norm.scale": "attn.norm_q.weight",
        "norm.key_norm.scale": "attn.norm_k.weight",
        "mlp_in": "ff.linear_in",
        "mlp_out": "ff.linear_out",
    }

    def denoiser_channels(self, denoiser: Config) -> int:
        return super().denoiser_channels(denoiser) // self.patch**2

    def lora_vram(self, model: BaseModelInfo) -> Vram:
        return Vram(14.4, 10.3, 7.2, 6.0, 9.6, reference=1.8)

    def is_distilled(self, denoiser: Config) -> bool:
        return bool(denoiser.get("flow_map"))

    def why_untrainable(self, model: BaseModelInfo) -> str | None:
        if not self.is_distilled(model.components["transformer"].config):
            return None
        return (
            f"is the distilled {self.title}, which predicts whole jumps and cannot be trained. Train on "
            f"{_BASE}, whose LoRAs it loads, and name this one in model.evaluate_on"
        )

    def export_metadata(self, model: BaseModelInfo) -> dict[str, str]:
        return {"ss_base_model_version": "flux3", "modelspec.architecture": "flux-3-klein"}

    def hub_repository(self, model: BaseModelInfo) -> str:
        return _DISTILLED if model.is_distilled else _BASE

    def describes_folder(self, index: Config, config_of: Callable[[str], Config]) -> bool:
        return index.get("_class_name") in (self.pipeline, "Flux3DistilledModularPipeline")

    def config_from_names(self, component: str, names: Collection[str]) -> dict[str, Any]:
        if component != self.denoiser:
            return {}
        return {
            "num_layers": depth(names, "txt_mode_blocks"),
            "num_single_layers": depth(names, "single_blocks|single_transformer_blocks"),
            "flow_map": any(name.startswith(("ref_time_in.", "target_timestep_")) for name in names),
        }

    def built_in_scheduler(self, denoiser: Config, is_distilled: bool) -> dict[str, Any]:
        return {"num_train_timesteps": 1000, "shift": 6.93}

    def denoiser_tensors(self, names: Iterable[str], config: Config) -> dict[str, StoredTensor]:
        width = config["num_attention_heads"] * config["attention_head_dim"]
        found = split_rows(super().denoiser_tensors(names, config), "qkv", QKV, width)
        if "adaLN" in (last := found["norm_out.linear.weight"]).name:  # which has the shift first
            found["norm_out.linear.weight"] = last._replace(rows=(slice(width, None), slice(width)))
        return found
