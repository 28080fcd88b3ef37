"""What the families that read captions with a Qwen3 model share, and the Qwen-Image VAE."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from ..files import single_files
from ..files.headers import Header, StoredTensor
from ..files.quantization import quantized_weights
from .spec import Config, FamilySpec, depth, renamed, unsupported

if TYPE_CHECKING:
    from ..info import BaseModelInfo

QWEN3_4B = {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rope_theta": 1e6,
}
VAE = {
    "z_dim": 16,
    "num_res_blocks": 2,
    "temperal_downsample": [False, True, True],
    "latents_mean": [
        -0.7571, -0.7089, -0.9113, 0.1075, -0.1745, 0.9653, -0.1517, 1.5508,
        0.4134, -0.0715, 0.5517, -0.3632, -0.1922, -0.9497, 0.2503, -0.2921,
    ],
    "latents_std": [
        2.8184, 1.4541, 2.3275, 2.6558, 1.2196, 1.7708, 2.6052, 2.0743,
        3.2687, 2.1526, 2.8652, 1.5579, 1.6382, 1.1253, 2.8251, 1.916,
    ],
}  # fmt: skip
VAE_NAMES = {
    "^conv1": "^quant_conv",
    "^conv2": "^post_quant_conv",
    **{f"^{half}.conv1": f"^{half}.conv_in" for half in ("encoder", "decoder")},
    "downsamples": "down_blocks",
    "middle.0": "mid_block.resnets.0",
    "middle.1": "mid_block.attentions.0",
    "middle.2": "mid_block.resnets.1",
    "head.0": "norm_out",
    "head.2": "conv_out",
    "residual.0": "norm1",
    "residual.2": "conv1",
    "residual.3": "norm2",
    "residual.6": "conv2",
    "shortcut": "conv_shortcut",
}


def split_rows(
    tensors: Mapping[str, StoredTensor], fused: str, layers: Sequence[str], rows: int
) -> dict[str, StoredTensor]:
    """With each tensor of the layer `fused` as those of `layers`, which have that many rows each."""
    found = {}
    for name, stored in tensors.items():
        if f".{fused}." not in name:
            found[name] = stored
            continue
        for index, layer in enumerate(layers):
            own = slice(index * rows, (index + 1) * rows)
            found[name.replace(f".{fused}.", f".{layer}.")] = StoredTensor(stored.name, (own,))
    return found


class QwenTextSpec(FamilySpec):
    """A transformer on 2×2 patches, whose one LoRA file serves ComfyUI and diffusers alike."""

    patch = 2
    lora_formats = ("kohya",)
    lora_prefix = "diffusion_model."
    marks: tuple[str, ...]
    """A single file is of this family if a tensor's name starts with one of these."""
    other_variants: ClassVar[dict[str, str]] = {}
    """Models with those marks that cannot be trained, by how one of their tensors' names starts."""
    depth_setting: tuple[str, str]
    """The config's entry for the number of blocks, and a pattern for their list's name in a file."""
    steps: int
    distilled_steps = 8

    def sampler_settings(self, model: BaseModelInfo) -> dict[str, float]:
        if model.is_distilled:
            return {"steps": self.distilled_steps, "guidance": 1.0}
        return {"steps": self.steps, "guidance": self.guidance}

    def describes_file(self, file: Path, header: Header, prefix: str) -> bool:
        is_marked = any(single_files.holds(header, prefix + mark) for mark in self.marks)
        if not is_marked or single_files.other_kind(header) == "a LoRA":
            return False
        for mark, variant in self.other_variants.items():
            if single_files.holds(header, prefix + mark):
                raise unsupported("model.source", f"{file} is {variant}")
        quantized_weights(file, header, "model.source", prefix)
        return True

    def config_from_names(self, component: str, names: Collection[str]) -> dict[str, Any]:
        setting, pattern = self.depth_setting
        return {setting: depth(names, pattern)} if component == self.denoiser else {}

    def denoiser_tensors(self, names: Iterable[str], config: Config) -> dict[str, StoredTensor]:
        return {renamed(name, self.original_names): StoredTensor(name) for name in names}


class QwenVaeSpec(QwenTextSpec):
    """With `AutoencoderKLQwenImage`, a video VAE that takes an image as one frame."""

    vae_name = "qwen.?image.?vae|wan.?2.?1.?vae"
    vae_kernel_dimensions = 5
    prefixes: ClassVar = {
        "transformer": "model.diffusion_model.",
        "vae": "vae.",
        "text_encoder": "text_encoders.qwen3_06b.transformer.",
    }

    def latent_channels(self, vae: Config) -> int:
        return int(self.vae_setting(vae, "z_dim"))

    def vae_scale_factor(self, vae: Config) -> int:
        return int(2 ** len(self.vae_setting(vae, "temperal_downsample")))

    def resolution(self, model: BaseModelInfo) -> int:
        """This VAE's config has no size. A miniature's gives one in an entry that diffusers ignores."""
        return int(model.components["vae"].config.get("_sample_size", 1024))

    def vae_tensors(self, names: Collection[str], config: Config) -> dict[str, StoredTensor] | None:
        def in_up_block(match: re.Match[str]) -> str:
            """The original has one flat list: each level's resnets, then its upsampler."""
            level, place = divmod(int(match[1]), (resnets := config["num_res_blocks"] + 1) + 1)
            return f"up_blocks.{level}.{'upsamplers.0' if place == resnets else f'resnets.{place}'}"

        if "encoder.conv1.weight" not in names:
            return None
        ours = (re.sub(r"upsamples\.(\d+)", in_up_block, renamed(name, VAE_NAMES)) for name in names)
        return dict(zip(ours, map(StoredTensor, names), strict=True))
