"""The spec of Anima: a Cosmos transformer, with a conditioner between it and Qwen3."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from tokenizers import Tokenizer

from ..files.headers import StoredTensor
from ..text import Arrange, TextSpec, Tokens, saved_tokenizer
from .qwen import QWEN3_4B, VAE, QwenVaeSpec
from .spec import Config, Vram

if TYPE_CHECKING:
    from ..info import BaseModelInfo

_MULTIPLE = 64
_NOT_THE_DENOISER = re.compile(r"^(llm_adapter\.|pos_embedder\.|accum_)|_extra_state$")


class QwenAndT5(TextSpec):
    """Qwen's tokens, and T5's, for each of which the conditioner gives a row. Only those rows are cached."""

    padding = "mask"

    @functools.cached_property
    def _tokenizers(self) -> list[Tokenizer]:
        return list(map(saved_tokenizer, self._folders))

    @property
    def _conditioner(self) -> Config:
        return self._model.components["text_conditioner"].config

    @property
    def min_length(self) -> int:
        """Up to this length, the denoiser attends to the rows of zeros after a caption too."""
        return int(self._conditioner["min_sequence_length"])

    @property
    def rules(self) -> dict[str, Any]:
        return {"max_tokens": self.limit}

    @property
    def width(self) -> int:
        return int(self._conditioner["target_dim"])

    def count(self, text: str) -> int:
        return max(len(tokenizer.encode(text).ids) for tokenizer in self._tokenizers)

    def length(self, text: str) -> int:
        return min(len(self._tokenizers[1].encode(text).ids), self.limit)

    def padded_length(self, length: int) -> int:
        return length + -length % _MULTIPLE

    def encode(self, text: str, arrange: Arrange | None = None, length: int = 0) -> Tokens:
        qwen, (*words, eos) = (tokenizer.encode(text).ids for tokenizer in self._tokenizers)
        rows = qwen[: self.limit], [*words[: self.limit - 1], eos]
        ids = np.array([[row + [0] * (self.limit - len(row))] for row in rows], np.int64)
        return Tokens(ids, np.array([len(row) - 1 for row in rows]))


class AnimaSpec(QwenVaeSpec):
    title = "Anima"
    denoiser_weights = 1.96e9
    pipeline = "AnimaModularPipeline"
    components: ClassVar = {
        "transformer": "diffusers.CosmosTransformer3DModel",
        "vae": "diffusers.AutoencoderKLQwenImage",
        "text_encoder": "transformers.Qwen3Model",
        "text_conditioner": "diffusers.AnimaTextConditioner",
    }
    text = QwenAndT5
    steps, guidance = 30, 4.0
    quantized_layers = r"^transformer_blocks\.\d+\.(attn|ff)"
    lora_targets = quantized_layers
    qkv_groups = (("attn1.to_q", "attn1.to_k", "attn1.to_v"),)
    cross_attention_kv = ("attn2.to_k", "attn2.to_v")
    kohya_module = "networks.lora_anima"
    marks = ("llm_adapter.",)
    depth_setting = "num_layers", "blocks"
    prefixes: ClassVar = {**QwenVaeSpec.prefixes, "text_conditioner": "{denoiser}llm_adapter."}
    denoiser_prefix = "net."
    built_in_configs: ClassVar = {
        "transformer": {
            "in_channels": 16,
            "num_attention_heads": 16,
            "rope_scale": [1.0, 4.0, 4.0],
            "extra_pos_embed_type": None,
        },
        "vae": VAE,
        "text_encoder": QWEN3_4B
        | {
            "hidden_size": 1024,
            "intermediate_size": 3072,
            "num_hidden_layers": 28,
            "num_attention_heads": 16,
        },
        "text_conditioner": {"target_dim": 1024, "min_sequence_length": 512},
    }
    tokenizers: ClassVar = {
        "text_encoder": ("Qwen/Qwen3-0.6B", ""),
        "text_conditioner": ("google-t5/t5-small", ""),
    }
    original_names: ClassVar = {
        "^blocks": "^transformer_blocks",
        **{
            f"adaln_modulation_{part}.{layer}": f"norm{number}.linear_{layer}"
            for number, part in enumerate(("self_attn", "cross_attn", "mlp"), 1)
            for layer in (1, 2)
        },
        "self_attn": "attn1",
        "cross_attn": "attn2",
        **{f"{letter}_proj": f"to_{letter}" for letter in "qkv"},
        **{f"{letter}_norm": f"norm_{letter}" for letter in "qk"},
        "output_proj": "to_out.0",
        "mlp.layer1": "ff.net.0.proj",
        "mlp.layer2": "ff.net.2",
        "^x_embedder.proj.1": "^patch_embed.proj",
        "^t_embedder.1": "^time_embed.t_embedder",
        "^t_embedding_norm": "^time_embed.norm",
        **{f"^final_layer.adaln_modulation.{layer}": f"^norm_out.linear_{layer}" for layer in (1, 2)},
        "^final_layer.linear": "^proj_out",
    }

    @property
    def encoders(self) -> list[str]:
        """The conditioner stays frozen, so its output can be cached."""
        return ["text_encoder", "text_conditioner"]

    def tokenizer_subfolder(self, encoder: str) -> str:
        return "tokenizer" if encoder == "text_encoder" else "t5_tokenizer"

    def lora_vram(self, model: BaseModelInfo) -> Vram:
        return Vram(6.9, 5.5, 4.5, 3.7, 3.0)

    def export_metadata(self, model: BaseModelInfo) -> dict[str, str]:
        return {"ss_base_model_version": "anima", "modelspec.architecture": "anima"}

    def hub_repository(self, model: BaseModelInfo) -> str:
        return "circlestone-labs/Anima-Base-v1.0-Diffusers"

    def built_in_scheduler(self, denoiser: Config, is_distilled: bool) -> dict[str, Any]:
        return {"num_train_timesteps": 1000, "shift": 3.0}

    def denoiser_tensors(self, names: Iterable[str], config: Config) -> dict[str, StoredTensor]:
        return super().denoiser_tensors([n for n in names if not _NOT_THE_DENOISER.search(n)], config)
