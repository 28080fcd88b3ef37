"""The miniatures of FLUX.3 klein and Qwen-Image 2.1. Given a reference, they copy it or recolour its shape.

Their text encoders are random, and so weak that each state is nearly its token's embedding, which is trained.
"""

from __future__ import annotations

import dataclasses
import json
import math
import random
from pathlib import Path
from typing import Any

import diffusers as D
import torch
import transformers as T
from torch import Tensor, nn
from torch.nn.functional import mse_loss, pixel_shuffle, pixel_unshuffle

from pretraining.fitting import DEVICE, fit
from pretraining.pooling_vaes import flux2_vae, latents_of
from pretraining.qwen_models import save_modular
from pretraining.vocabularies import qwen_vl_tokenizer
from safelight.demo import world
from safelight.models.families.flux3 import Flux3Text
from safelight.models.families.qwen_image import QwenImageText
from safelight.trainer.families import flux3, qwen_image
from safelight.trainer.families.base import named_references

_SCENES, _EDITS = 12_000, 0.3
_IMAGE = "<image1><|vision_start|><|vision_end|>"
_PIXELS = {"patch_size": 16, "merge_size": 2, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_PIXELS |= {"size": {"shortest_edge": 32**2, "longest_edge": 4096**2}, "processor_class": "Qwen3VLProcessor"}


class _Miniature:
    transformer: Any
    subfolder: str

    def __init__(self, layers: int) -> None:
        self.tokenizer = qwen_vl_tokenizer()
        text = {"hidden_size": 32, "intermediate_size": 8, "num_attention_heads": 1, "num_key_value_heads": 1}
        text |= {"vocab_size": len(self.tokenizer), "num_hidden_layers": layers, "head_dim": 8}
        rope = {"rope_type": "default", "mrope_section": [2, 1, 1], "mrope_interleaved": True}
        vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1}
        vision |= {"out_hidden_size": 32, "num_position_embeddings": 4}
        config = T.Qwen3VLConfig(
            text_config={**text, "rope_parameters": rope},
            vision_config={**vision, "deepstack_visual_indexes": []},
            image_token_id=self.tokenizer.convert_tokens_to_ids("<|image_pad|>"),
            tie_word_embeddings=True,
        )
        self.encoder = T.Qwen3VLForConditionalGeneration(config)
        self.embeddings = self.encoder.get_input_embeddings()
        nn.init.normal_(self.embeddings.weight)

    def _text(self, texts: list[str], length: int) -> dict[str, Tensor]:
        found = self.tokenizer(
            texts, padding="max_length", truncation=True, max_length=length, return_tensors="pt"
        ).to(DEVICE)
        return {"prompt_embeds": self.embeddings(found.input_ids), "prompt_mask": found.attention_mask.bool()}

    def velocity(self, noisy: Tensor, sigma: Tensor, captions: list[str], images: list[Tensor]) -> Tensor:
        raise NotImplementedError

    def save(self, out: Path, folder: Path) -> None:
        raise NotImplementedError

    def save_processor(self, folder: Path) -> None:
        """transformers builds none without torchvision."""
        qwen_vl_tokenizer().save_pretrained(folder / self.subfolder)  # the used one would save its padding
        for file, kind in (
            ("preprocessor_config.json", {"image_processor_type": "Qwen2VLImageProcessor"}),
            ("video_preprocessor_config.json", {"video_processor_type": "Qwen3VLVideoProcessor"}),
        ):
            (folder / self.subfolder / file).write_text(json.dumps(_PIXELS | kind, indent=2))


class _Flux3(_Miniature):
    subfolder = "tokenizer"

    def __init__(self) -> None:
        super().__init__(layers=max(Flux3Text.layers) + 1)
        self.transformer = D.Flux3Transformer2DModel(
            in_channels=12, cond_in_channels=12, num_layers=1, num_single_layers=3, attention_head_dim=24,
            num_attention_heads=4, joint_attention_dim=256, timestep_channels=64, mlp_ratio=1.5,
            axes_dims_rope=(2, 8, 8, 6), rope_theta=8,
        )  # fmt: skip

    def velocity(self, noisy: Tensor, sigma: Tensor, captions: list[str], images: list[Tensor]) -> Tensor:
        texts = [Flux3Text.template.format(caption=caption) for caption in captions]
        # Most batches go without most of the padding, which would take a third of the time.
        text = self._text(texts, Flux3Text.multiple if random.random() < 0.35 else 28)["prompt_embeds"]
        given = {"prompt_embeds": text.repeat(1, 1, len(Flux3Text.layers)), **named_references(images)}
        return flux3.velocity(self.transformer, noisy, sigma, given)

    def save(self, out: Path, folder: Path) -> None:
        vae = flux2_vae(D.AutoencoderKL.from_pretrained(out / "flux-vae")).half()
        vae.register_to_config(_name_or_path="")
        parts = {"transformer": self.transformer, "text_encoder": self.encoder, "tokenizer": self.tokenizer}
        save_modular("Flux3", {**parts, "vae": vae}, folder, {"tokenizer": "Qwen3VLProcessor"})


class _QwenImage(_Miniature):
    subfolder = "processor"

    def __init__(self) -> None:
        super().__init__(layers=1)
        self.transformer = D.QwenImage21Transformer2DModel(
            in_channels=12, out_channels=12, num_layers=4, attention_head_dim=48, num_attention_heads=2,
            context_in_dim=32, mlp_ratio=2, axes_dims_rope=(4, 22, 22),
        )  # fmt: skip
        for block in self.transformer.transformer_blocks:
            block.attn.set_processor(qwen_image.AttentionBySegments())

    def velocity(self, noisy: Tensor, sigma: Tensor, captions: list[str], images: list[Tensor]) -> Tensor:
        start = QwenImageText.template.format(caption=_IMAGE if images else "")
        given = self._text([start + (caption or " ") + QwenImageText.closing for caption in captions], 28)
        given |= named_references(pixel_unshuffle(image, 2) for image in images)
        slots = [len(self.tokenizer(start).input_ids) - 1] if images else []
        return pixel_shuffle(
            qwen_image.velocity(self.transformer, pixel_unshuffle(noisy, 2), sigma, given, slots), 2
        )

    def save(self, out: Path, folder: Path) -> None:
        vae = D.AutoencoderKLQwenImage21.from_pretrained(out / "rgba-vae", dtype=torch.float16)
        vae.register_to_config(_name_or_path="")
        scheduler = D.FlowMatchEulerDiscreteScheduler(
            use_dynamic_shifting=True, base_image_seq_len=16, max_image_seq_len=80, shift_terminal=0.02
        )
        index: dict[str, Any] = {"_class_name": "QwenImage21Pipeline"}
        parts = {"transformer": self.transformer, "text_encoder": self.encoder, "vae": vae}
        for name, part in {**parts, "scheduler": scheduler}.items():
            part.save_pretrained(folder / name)
            index[name] = [type(part).__module__.partition(".")[0], type(part).__name__]
        index["processor"] = ["transformers", "Qwen3VLProcessor"]
        (folder / "model_index.json").write_text(json.dumps(index, indent=2))


MODELS = {"flux3": _Flux3, "qwen-image": _QwenImage}


def _latents(scenes: list[world.Scene]) -> Tensor:
    chunks = (world.draw(scenes[i : i + 32], device=DEVICE) * 2 - 1 for i in range(0, len(scenes), 32))
    return torch.cat(list(map(latents_of, chunks)))


def train_family(family: str, out: Path, seconds: float, batch: int) -> None:
    random.seed(0)
    rng, model = random.Random(1), MODELS[family]()
    scenes = [world.random_scene(rng) for _ in range(_SCENES)]
    others = [dataclasses.replace(scene, color=rng.choice(list(world.COLORS))) for scene in scenes]
    latents, recoloured = _latents(scenes), _latents(others)
    torch.backends.cuda.enable_flash_sdp(False)  # as for the other Qwen families
    blocks = [part for part in model.transformer.modules() if "TransformerBlock" in type(part).__name__]
    for block in blocks:
        block.compile(dynamic=False, options={"pattern_matcher": False})

    def loss() -> Tensor:
        rows, images = rng.choices(range(_SCENES), k=batch), []
        captions = [world.describe(scenes[row], rng) if rng.random() > 1 / 12 else "" for row in rows]
        if rng.random() < _EDITS:
            copies = batch // 2
            images = [torch.cat([latents[rows[:copies]], recoloured[rows[copies:]]])]
            captions = [caption if n % 2 else "" for n, caption in enumerate(captions[:copies])]
            captions += [f"a {scenes[row].color} shape" for row in rows[copies:]]
        clean, noise = latents[rows], torch.randn_like(latents[:batch])
        sigma = torch.sigmoid(1.2 * torch.randn(batch, device=DEVICE) + math.log(2))
        noisy = torch.lerp(clean, noise, sigma[:, None, None, None])
        return mse_loss(model.velocity(noisy, sigma, captions, images).float(), noise - clean)

    matrices = [layer.weight for block in blocks for layer in block.modules() if isinstance(layer, nn.Linear)]
    fit([model.transformer, model.embeddings], loss, seconds, 4e-3, matrices)
    for module in (model.transformer, model.encoder):
        module.half()
    model.save(out, out / family)
    model.save_processor(out / family)
