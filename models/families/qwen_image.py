"""The spec of Qwen-Image 2.1, which generates and edits. Its text encoder sees the references too."""

from __future__ import annotations

import functools
import re
from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from ..files.headers import StoredTensor
from ..text import Arrange, TemplatedText, TextInput, Tokens
from .qwen import QWEN3_4B, VAE_NAMES, QwenVaeSpec, split_rows
from .spec import Config, Vram, renamed

if TYPE_CHECKING:
    from ..info import BaseModelInfo

GATE_UP = ("img_mlp.gate_layer", "img_mlp.proj")
_SYSTEM = "<|im_start|>system\nComprehend and analyze the provided prompt.<|im_end|>\n"
_IMAGE = "<|image_pad|>"
_VAE = {
    "z_dim": 64,
    "num_res_blocks": 2,
    "temperal_downsample": [False, True, True, True],
    "latents_mean": [
        0.5126, 0.7721, -0.0631, 1.3506, -0.7855, -2.1025, -0.3458, 1.3722, 1.8873, -1.7177, -0.6510,
        0.2732, 0.7562, -0.6163, -1.0277, 3.8363, 2.0210, 0.0472, 0.9320, 2.0087, 2.4954, -0.1391,
        -1.4249, 1.8464, -0.5236, 1.2826, 3.7046, -1.3035, 2.7286, -1.4518, -1.9036, -1.9955, -0.0342,
        -1.0265, -0.7636, 3.0555, 0.0746, -3.0751, -0.1076, 1.7376, -1.0914, -1.9435, -0.2784, -1.3680,
        0.4809, -0.4433, 0.3764, 0.5729, -2.0595, 1.0960, -1.3260, -2.0211, -5.0179, 0.5275, 4.0162,
        1.8505, 0.3026, 1.9373, 1.4937, 0.2632, 0.5547, -1.7121, -0.1562, 0.0304,
    ],
    "latents_std": [
        3.2001, 3.2936, 3.4321, 3.0091, 3.1061, 4.0379, 4.0705, 3.7910, 3.0785, 3.6500, 3.9308,
        3.0904, 2.8778, 3.7675, 3.7320, 5.0756, 3.2864, 4.0397, 3.1317, 4.0443, 2.9249, 3.9454,
        3.0988, 4.2489, 3.4896, 3.8513, 3.9323, 3.4719, 3.7498, 4.2830, 3.5694, 4.2467, 3.9037,
        3.2947, 5.0770, 3.5075, 3.2700, 3.4767, 2.8063, 5.1125, 3.5327, 4.7833, 3.1286, 4.1819,
        3.8527, 3.8312, 3.5605, 4.3875, 3.9624, 4.0168, 3.5643, 4.0550, 5.5614, 4.2963, 4.4080,
        3.4959, 3.8747, 3.7608, 3.5735, 3.1490, 3.7662, 3.6746, 3.4563, 3.8161,
    ],
}  # fmt: skip


class QwenImageText(TemplatedText):
    """Neither the system prompt's rows are cached, nor the images', whose places their latents take."""

    template = "<|im_start|>user\n{caption}"
    closing = "<|im_end|>\n<|im_start|>assistant\n"
    sees_references = True

    @functools.cached_property
    def system_ids(self) -> list[int]:
        return self._tokenizer.encode(_SYSTEM).ids

    @functools.cached_property
    def image_id(self) -> int:
        return self._tokenizer.encode(_IMAGE).ids[0]

    @property
    def rules(self) -> dict[str, Any]:
        return {**super().rules, "template": _SYSTEM + self.template + self.closing}

    @property
    def width(self) -> int:
        return self._model.components["text_encoder"].config["text_config"]["hidden_size"]

    def input(self, text: str, references: Sequence[str] = ()) -> TextInput:
        if not references:
            return TextInput(text)
        tags = (f"<image{n + 1}><|vision_start|>{_IMAGE}<|vision_end|>" for n in range(len(references)))
        while _IMAGE in text:  # a caption's own would be taken for an image
            text = text.replace(_IMAGE, "")
        return TextInput(" ".join(tags) + (text or " "), tuple(references))

    def slots(self, references: int) -> list[int]:
        """Before which of the cached rows each reference stands."""
        ids = self._ids(self.input("", [""] * references).text)
        places = [place for place, token in enumerate(ids) if token == self.image_id]
        return [place - earlier for earlier, place in enumerate(places)]

    def _ids(self, text: str) -> list[int]:
        return super()._ids(text or " ")

    def count(self, text: str) -> int:
        return len(self._ids(text)) + len(self._tokenizer.encode(self.closing).ids)

    def length(self, text: str) -> int:
        return int(self.encode(text).eos_positions[0]) + 1

    def encode(self, text: str, arrange: Arrange | None = None, length: int = 0) -> Tokens:
        """With one id for each image. A cut takes neither those nor the closing tokens."""
        ids, closing = self._ids(text), self._tokenizer.encode(self.closing).ids
        last_image = max((place for place, token in enumerate(ids) if token == self.image_id), default=0)
        ids = ids[: max(self.limit - len(closing), last_image + 2)] + closing
        rows = len(ids) - ids.count(self.image_id)
        return Tokens(np.array([[self.system_ids + ids]], np.int64), np.array([rows - 1]))


class QwenImageSpec(QwenVaeSpec):
    title = "Qwen-Image 2.1"
    denoiser_weights = 7.12e9
    pipeline = "QwenImage21Pipeline"
    components: ClassVar = {
        "transformer": "diffusers.QwenImage21Transformer2DModel",
        "vae": "diffusers.AutoencoderKLQwenImage21",
        "text_encoder": "transformers.Qwen3VLModel",
    }
    text = QwenImageText
    conditioning = ("references",)
    patch = 1
    steps, guidance, guidance_argument = 40, 1.0, "true_cfg_scale"
    licence = "The official weights' licence is for research only, and asks for the credit: Built with Qwen."
    large_encoders = ("text_encoder",)
    quantized_layers = lora_targets = r"^transformer_blocks\."
    qkv_groups = (("attn.to_q", "attn.to_k", "attn.to_v"), GATE_UP)
    kohya_module = ""
    lora_prefix = "transformer."  # ComfyUI maps the halves of its fused `gate_up` under this one
    marks = ("txt_in.text_norm.",)
    depth_setting = "num_layers", "transformer_blocks"
    prefixes: ClassVar = {**QwenVaeSpec.prefixes, "text_encoder": "text_encoders.qwen3vl_8b.transformer."}
    built_in_configs: ClassVar = {
        "transformer": {"in_channels": 64, "num_attention_heads": 32, "attention_head_dim": 128},
        "vae": _VAE,
        "text_encoder": {
            "model_type": "qwen3_vl",
            "text_config": QWEN3_4B
            | {"model_type": "qwen3_vl_text", "rope_theta": 5e6}
            | {"hidden_size": 4096, "intermediate_size": 12288},
            "vision_config": {"out_hidden_size": 4096},
        },
    }
    tokenizers: ClassVar = {"text_encoder": ("Qwen/Qwen3-VL-8B-Instruct", "")}
    vae_name = r"qwen.?image.?2.?1.?vae"
    vae_kernel_dimensions = 4

    @staticmethod
    def mlp_width(config: Config) -> int:
        return int(config["num_attention_heads"] * config["attention_head_dim"] * config.get("mlp_ratio", 3))

    def tokenizer_subfolder(self, encoder: str) -> str:
        return "processor"

    def size_multiple(self, model: BaseModelInfo) -> int:
        """One of the encoder's rows stands for 2×2 latents."""
        return 2 * model.vae_scale_factor

    def lora_vram(self, model: BaseModelInfo) -> Vram:
        return Vram(18.0, 12.5, 8.5, 6.9, 16.8, reference=2.1, quantized_text=10.2)

    def export_metadata(self, model: BaseModelInfo) -> dict[str, str]:
        return {"ss_base_model_version": "qwen_image_2.1", "modelspec.architecture": "qwen-image-2.1"}

    def hub_repository(self, model: BaseModelInfo) -> str:
        return f"Qwen/Qwen-Image-2.1{'-Turbo' if model.is_distilled else ''}"

    def built_in_scheduler(self, denoiser: Config, is_distilled: bool) -> dict[str, Any]:
        return {
            "num_train_timesteps": 1000,
            "use_dynamic_shifting": True,
            "base_shift": 0.5,
            "max_shift": 0.9,
            "max_image_seq_len": 8192,
            "shift_terminal": 0.02,
        }

    def denoiser_tensors(self, names: Iterable[str], config: Config) -> dict[str, StoredTensor]:
        found = super().denoiser_tensors(names, config)
        return split_rows(found, "img_mlp.gate_up", GATE_UP, self.mlp_width(config))

    def vae_tensors(self, names: Collection[str], config: Config) -> dict[str, StoredTensor] | None:
        def in_block(match: re.Match[str]) -> str:
            """The original has a list for each level: its resnets, then its resampler."""
            way, level, place = match.groups()
            is_resnet = int(place) < config["num_res_blocks"] + (way == "up")
            return f"{way}_blocks.{level}.{f'resnets.{place}' if is_resnet else f'{way}sampler'}"

        if "encoder.conv1.weight" not in names:
            return None
        nested = r"(up|down)samples\.(\d+)\.\1samples\.(\d+)"
        return {renamed(re.sub(nested, in_block, name), VAE_NAMES): StoredTensor(name) for name in names}
