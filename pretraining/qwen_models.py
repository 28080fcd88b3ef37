"""The miniatures of Anima, Krea 2 and Z-Image, which read their captions with a Qwen model."""

from __future__ import annotations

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
from pretraining.pooling_vaes import latents_of
from pretraining.vocabularies import qwen_tokenizer, t5_tokenizer
from safelight.demo import world

_SCENES = 12_000
_TOKENS = 20  # hardly any of the world's captions has more
_TEXT = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}


def _tokenized(tokenizer: Any, captions: list[str], length: int) -> tuple[Tensor, Tensor]:
    found = tokenizer(captions, padding="max_length", truncation=True, max_length=length, return_tensors="pt")
    return found.input_ids.to(DEVICE), found.attention_mask.bool().to(DEVICE)


def save_modular(stem: str, parts: dict[str, Any], folder: Path, classes: dict[str, str]) -> None:
    """`classes` names those of the parts that are loaded as another than their own."""
    index: dict[str, Any] = {"_class_name": f"{stem}ModularPipeline"}
    index["_blocks_class_name"] = f"{stem}AutoBlocks"
    for name, part in parts.items():
        part.save_pretrained(folder / name)
        kind = [type(part).__module__.partition(".")[0], classes.get(name, type(part).__name__)]
        index[name] = [*kind, {"type_hint": kind, "pretrained_model_name_or_path": ".", "subfolder": name}]
    (folder / "modular_model_index.json").write_text(json.dumps(index, indent=2))


class _Miniature:
    """Its `parts` are a pipeline's components, but for the VAE."""

    vae = "qwen-vae"

    def __init__(self, layers: int) -> None:
        self.tokenizer = qwen_tokenizer()
        self.text_config = {
            "vocab_size": len(self.tokenizer),
            "num_hidden_layers": layers,
            "head_dim": 16,
            **_TEXT,
        }
        self.parts: dict[str, Any] = {
            "tokenizer": self.tokenizer,
            "scheduler": D.FlowMatchEulerDiscreteScheduler(shift=3.0),
        }

    def velocity(self, noisy: Tensor, sigma: Tensor, captions: list[str]) -> Tensor:
        raise NotImplementedError

    def save(self, vae: Any, folder: Path) -> None:
        raise NotImplementedError


class _Anima(_Miniature):
    def __init__(self) -> None:
        super().__init__(layers=1)
        t5 = t5_tokenizer()
        # The mask channel counts as an input until it is saved, as the model's own way needs torchvision.
        transformer = D.CosmosTransformer3DModel(
            in_channels=4, concat_padding_mask=False, out_channels=3, num_attention_heads=3,
            attention_head_dim=32, num_layers=4, mlp_ratio=2.0, text_embed_dim=48, adaln_lora_dim=16,
            rope_scale=(1.0, 0.01, 0.01), extra_pos_embed_type=None,
        )  # fmt: skip
        conditioner = D.AnimaTextConditioner(
            source_dim=32, target_dim=48, model_dim=48, num_layers=1, num_attention_heads=2, mlp_ratio=2.0,
            target_vocab_size=len(t5), min_sequence_length=32,
        )  # fmt: skip
        encoder = T.Qwen3Model(T.Qwen3Config(**self.text_config))
        self.parts.update(
            t5_tokenizer=t5, transformer=transformer, text_conditioner=conditioner, text_encoder=encoder
        )

    def velocity(self, noisy: Tensor, sigma: Tensor, captions: list[str]) -> Tensor:
        ids, mask = _tokenized(self.tokenizer, captions, _TOKENS)
        states = self.parts["text_encoder"](ids).last_hidden_state * mask[..., None]
        t5_ids, t5_mask = _tokenized(self.parts["t5_tokenizer"], captions, _TOKENS)
        text, frames = self.parts["text_conditioner"](states, t5_ids, t5_mask, mask), noisy[:, :, None]
        return self.parts["transformer"](frames, sigma, text, condition_mask=0 * frames[:, :1]).sample[
            :, :, 0
        ]

    def save(self, vae: Any, folder: Path) -> None:
        self.parts["transformer"].register_to_config(in_channels=3, concat_padding_mask=True)
        save_modular("Anima", {**self.parts, "vae": vae}, folder, {})


class _Krea2(_Miniature):
    taps = (1, 2)

    def __init__(self) -> None:
        super().__init__(layers=3)
        rope = {"rope_type": "default", "mrope_section": [4, 2, 2], "mrope_interleaved": True}
        vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "patch_size": 2}
        vision |= {"out_hidden_size": 32, "num_position_embeddings": 4}
        config = T.Qwen3VLConfig(
            text_config={**self.text_config, "rope_parameters": rope},
            vision_config={**vision, "deepstack_visual_indexes": []},
        )
        self.parts["text_encoder"] = T.Qwen3VLModel(config)
        self.parts["transformer"] = D.Krea2Transformer2DModel(
            in_channels=12, num_layers=4, attention_head_dim=24, num_attention_heads=4, num_key_value_heads=2,
            intermediate_size=160, timestep_embed_dim=64, text_hidden_dim=32, num_text_layers=len(self.taps),
            text_num_attention_heads=2, text_num_key_value_heads=2, text_intermediate_size=64,
            num_layerwise_text_blocks=1, num_refiner_text_blocks=1, axes_dims_rope=(4, 10, 10),
            rope_theta=30.0,
        )  # fmt: skip
        # Trained from their usual start, these layers drown the words in a constant before any is of use.
        nn.init.normal_(self.parts["text_encoder"].get_input_embeddings().weight, std=2)
        self.parts["transformer"].text_fusion.requires_grad_(False).projector.weight.fill_(0.5)
        self.parts["scheduler"] = D.FlowMatchEulerDiscreteScheduler(
            use_dynamic_shifting=True,
            base_image_seq_len=16,
            max_image_seq_len=80,
            base_shift=0.5,
            max_shift=1.15,
        )
        self._pipe = D.Krea2Pipeline(**self.parts, vae=None, text_encoder_select_layers=self.taps)

    def velocity(self, noisy: Tensor, sigma: Tensor, captions: list[str]) -> Tensor:
        text, mask = self._pipe.get_text_hidden_states(captions, _TOKENS + 4, DEVICE)
        packed = pixel_unshuffle(noisy, 2)
        ids = self._pipe.prepare_position_ids(text.shape[1], *packed.shape[2:], DEVICE)
        flow = self.parts["transformer"](packed.flatten(2).mT, text, sigma, ids, mask).sample
        return pixel_shuffle(flow.mT.reshape(packed.shape), 2)

    def save(self, vae: Any, folder: Path) -> None:
        D.Krea2Pipeline(**self.parts, vae=vae, text_encoder_select_layers=self.taps).save_pretrained(folder)


class _ZImage(_Miniature):
    vae = "flux-vae"

    def __init__(self) -> None:
        super().__init__(layers=2)
        self.parts["text_encoder"] = T.Qwen3Model(T.Qwen3Config(**self.text_config))
        self.parts["transformer"] = D.ZImageTransformer2DModel(
            in_channels=3, dim=72, n_layers=3, n_refiner_layers=1, n_heads=3, n_kv_heads=3, cap_feat_dim=32,
            rope_theta=30.0, axes_dims=[4, 10, 10],
        )  # fmt: skip
        self._pipe = D.ZImagePipeline(**self.parts, vae=None)

    def velocity(self, noisy: Tensor, sigma: Tensor, captions: list[str]) -> Tensor:
        text = self._pipe._encode_prompt(captions, DEVICE, max_sequence_length=32)
        return -torch.stack(self.parts["transformer"](list(noisy[:, :, None]), 1 - sigma, text).sample)[
            :, :, 0
        ]

    def save(self, vae: Any, folder: Path) -> None:
        D.ZImagePipeline(**self.parts, vae=vae).save_pretrained(folder)


MODELS = {"anima": _Anima, "krea2": _Krea2, "z-image": _ZImage}


def train_family(family: str, out: Path, seconds: float, batch: int) -> None:
    rng, model = random.Random(1), MODELS[family]()
    scenes = [world.random_scene(rng) for _ in range(_SCENES)]
    chunks = (world.draw(scenes[i : i + 32], device=DEVICE) * 2 - 1 for i in range(0, _SCENES, 32))
    latents = torch.cat(list(map(latents_of, chunks)))
    # A CPU's fused attention is ten times slower backward than these small products, compiled.
    torch.backends.cuda.enable_flash_sdp(False)
    modules = [part for part in model.parts.values() if isinstance(part, nn.Module)]
    blocks = [
        block for block in model.parts["transformer"].modules() if "TransformerBlock" in type(block).__name__
    ]
    for block in blocks:
        block.compile(dynamic=False, options={"pattern_matcher": False})  # which would fuse it again

    def loss() -> Tensor:
        rows = rng.choices(range(_SCENES), k=batch)
        captions = [world.describe(scenes[row], rng) if rng.random() > 1 / 12 else "" for row in rows]
        clean, noise = latents[rows], torch.randn_like(latents[:batch])
        sigma = torch.sigmoid(1.2 * torch.randn(batch, device=DEVICE) + math.log(3))
        velocity = model.velocity(torch.lerp(clean, noise, sigma[:, None, None, None]), sigma, captions)
        return mse_loss(velocity.float(), noise - clean)

    print(
        family, [sum(p.numel() for p in module.parameters()) for module in modules], "parameters", flush=True
    )
    layers = (layer for block in blocks for name, layer in block.named_modules() if "norm" not in name)
    matrices = [layer.weight for layer in layers if isinstance(layer, nn.Linear)]
    fit(modules, loss, seconds, 4e-3, matrices, DEVICE == "cuda" or torch.cpu._is_avx512_bf16_supported())
    for module in modules:
        module.half()
    kind: Any = D.AutoencoderKLQwenImage if model.vae == "qwen-vae" else D.AutoencoderKL
    vae = kind.from_pretrained(out / model.vae, dtype=torch.float16)
    vae.register_to_config(_name_or_path="")
    model.save(vae, out / family)
