"""The miniatures of SD1.5, SDXL and FLUX, and their VAE. They need a GPU."""

from __future__ import annotations

import math
import random
from pathlib import Path
from typing import Any

import diffusers as D
import torch
import transformers as T
from torch import Tensor, nn
from torch.nn.functional import l1_loss, mse_loss

from pretraining.fitting import DEVICE, fit
from pretraining.vocabularies import T5_TOKENS, clip_tokenizer, t5_tokenizer
from safelight.demo import world

SIZES = ((128, 128), (128, 128), (96, 160), (160, 96))
BETAS = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}


def clip_config(vocab_size: int, width: int) -> T.CLIPTextConfig:
    # eos_token_id=2 is what the published Stable Diffusion configs say: pooling takes the highest id.
    return T.CLIPTextConfig(
        vocab_size=vocab_size, hidden_size=width, intermediate_size=2 * width, num_hidden_layers=3,
        num_attention_heads=2, projection_dim=width, bos_token_id=0, pad_token_id=1, eos_token_id=2,
    )  # fmt: skip


def train_vae(out: Path, seconds: float, batch: int) -> None:
    rng = random.Random(0)
    vae = D.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4, up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(16, 32, 32, 48), layers_per_block=1, norm_num_groups=4, sample_size=128,
    )  # fmt: skip

    def pictures(count: int) -> Tensor:
        size = rng.choice(SIZES)
        return world.draw([world.random_scene(rng, *size) for _ in range(count)], *size, DEVICE) * 2 - 1

    def loss() -> Tensor:
        clean = pictures(batch // 8)
        pixels = (clean + 0.06 * torch.randn_like(clean[..., :1, :1])).clamp(-1, 1)
        posterior = vae.encode(pixels).latent_dist
        decoded = vae.decode(posterior.sample()).sample.float()
        return l1_loss(decoded, pixels) + 4 * mse_loss(decoded, pixels) + 2e-6 * posterior.kl().mean()

    fit([vae], loss, seconds, 2e-3)
    with torch.no_grad():
        spread = vae.encode(pictures(batch)).latent_dist.sample().square().mean().sqrt().item()
    # Latents below unit variance leave no trace at the last timestep, where sampling starts.
    vae.register_to_config(scaling_factor=round(0.7 / spread, 5))
    vae.half().save_pretrained(out / "vae")


def build(family: str, vae: D.AutoencoderKL) -> Any:
    tokenizer = clip_tokenizer("<|endoftext|>")
    parts = {"vae": vae, "tokenizer": tokenizer}
    if family == "flux":
        t5 = t5_tokenizer()
        t5_config = T.T5Config(
            vocab_size=len(t5), d_model=64, d_kv=32, d_ff=128, num_layers=2, num_heads=2,
            dropout_rate=0.0, feed_forward_proj="gated-gelu", attn_implementation="eager",
        )  # fmt: skip
        transformer = D.FluxTransformer2DModel(
            in_channels=16, num_layers=2, num_single_layers=4, attention_head_dim=32,
            num_attention_heads=4, joint_attention_dim=64, pooled_projection_dim=48,
            axes_dims_rope=(4, 14, 14),
        )  # fmt: skip
        vae.register_to_config(shift_factor=0.1159)
        return D.FluxPipeline(
            **parts, transformer=transformer, scheduler=D.FlowMatchEulerDiscreteScheduler(shift=3.0),
            text_encoder=T.CLIPTextModel(clip_config(len(tokenizer), 48)),
            tokenizer_2=t5, text_encoder_2=T.T5EncoderModel(t5_config),
        )  # fmt: skip
    scheduler = D.EulerDiscreteScheduler(**BETAS, timestep_spacing="trailing", steps_offset=1)
    if family == "sd15":
        unet = D.UNet2DConditionModel(
            sample_size=16, block_out_channels=(32, 48, 64, 64), norm_num_groups=8,
            attention_head_dim=2, cross_attention_dim=64,
        )  # fmt: skip
        return D.StableDiffusionPipeline(
            **parts, unet=unet, scheduler=scheduler,
            text_encoder=T.CLIPTextModel(clip_config(len(tokenizer), 64)),
            safety_checker=None, feature_extractor=None, requires_safety_checker=False,
        )  # fmt: skip
    unet = D.UNet2DConditionModel(
        sample_size=16, block_out_channels=(32, 64, 64), norm_num_groups=8,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        transformer_layers_per_block=(1, 1, 2), attention_head_dim=2, cross_attention_dim=80,
        use_linear_projection=True, addition_embed_type="text_time", addition_time_embed_dim=8,
        projection_class_embeddings_input_dim=48 + 6 * 8,
    )  # fmt: skip
    return D.StableDiffusionXLPipeline(
        **parts, unet=unet, scheduler=scheduler, add_watermarker=False,
        text_encoder=T.CLIPTextModel(clip_config(len(tokenizer), 32)),
        tokenizer_2=clip_tokenizer("!"),
        text_encoder_2=T.CLIPTextModelWithProjection(clip_config(len(tokenizer), 48)),
    )  # fmt: skip


@torch.no_grad()
def dataset(pipe: Any, size: tuple[int, int], count: int, rng: random.Random) -> list[Tensor]:
    """Latents, then the token ids of each tokenizer. One caption in sixteen is empty."""
    scenes = [world.random_scene(rng, *size) for _ in range(count)]
    captions = [world.describe(s, rng) if rng.random() > 1 / 16 else "" for s in scenes]
    chunks = (world.draw(scenes[i : i + 512], *size, DEVICE) * 2 - 1 for i in range(0, count, 512))
    latents = torch.cat([pipe.vae.encode(chunk).latent_dist.sample() for chunk in chunks])
    columns = [(latents - (pipe.vae.config.shift_factor or 0)) * pipe.vae.config.scaling_factor]
    for name in ("tokenizer", "tokenizer_2"):
        if tokenizer := pipe.components.get(name):
            ids = tokenizer(captions, padding="max_length", truncation=True, return_tensors="np")
            columns.append(torch.from_numpy(ids.input_ids).to(DEVICE))
    return columns


def flow_loss(pipe: Any, latents: Tensor, clip_ids: Tensor, t5_ids: Tensor) -> Tensor:
    count, channels, height, width = latents.shape
    clean = pipe._pack_latents(latents, count, channels, height, width)
    noise = torch.randn_like(clean)
    sigma = torch.sigmoid(1.2 * torch.randn(count, device=DEVICE) + math.log(3))
    velocity = pipe.transformer(
        hidden_states=torch.lerp(clean, noise, sigma[:, None, None]), timestep=sigma,
        encoder_hidden_states=pipe.text_encoder_2(t5_ids)[0],
        pooled_projections=pipe.text_encoder(clip_ids).pooler_output,
        img_ids=pipe._prepare_latent_image_ids(count, height // 2, width // 2, DEVICE, torch.float32),
        txt_ids=torch.zeros(T5_TOKENS, 3, device=DEVICE),
    ).sample  # fmt: skip
    return mse_loss(velocity.float(), noise - clean)


def noise_loss(pipe: Any, signal: Tensor, latents: Tensor, *ids: Tensor) -> Tensor:
    count, _, height, width = latents.shape
    added = None
    if len(ids) == 1:
        context = pipe.text_encoder(ids[0])[0]
    else:
        first = pipe.text_encoder(ids[0], output_hidden_states=True)
        second = pipe.text_encoder_2(ids[1], output_hidden_states=True)
        kept = torch.rand(count, 1, device=DEVICE) > 1 / 16  # the pipeline's empty prompt is zeros
        context = torch.cat([first.hidden_states[-2], second.hidden_states[-2]], -1) * kept[..., None]
        target = torch.tensor([height * 8.0, width * 8.0], device=DEVICE).expand(count, 2)
        resized = torch.rand(count, 1, device=DEVICE) > 0.5
        original = target * (1 + resized * 15 * torch.rand(count, 1, device=DEVICE) ** 2)
        crop = resized * 32 * torch.rand(count, 2, device=DEVICE)
        time_ids = torch.cat([original, crop, target], 1).round()
        added = {"text_embeds": second.text_embeds * kept, "time_ids": time_ids}
    # Layout and color are settled at high noise, where plain noise prediction has almost no gradient.
    timesteps = (1000 * torch.rand(count, device=DEVICE) ** 0.7).long().clamp(max=999)
    alpha = signal[timesteps][:, None, None, None]
    noise = torch.randn_like(latents)
    noisy = alpha.sqrt() * latents + (1 - alpha).sqrt() * noise
    predicted = pipe.unet(noisy, timesteps, context, added_cond_kwargs=added).sample.float()
    return ((predicted - noise).square() / alpha.clamp(min=0.02)).mean()


def train_family(family: str, out: Path, seconds: float, batch: int) -> None:
    rng = random.Random(1)
    pipe = build(family, D.AutoencoderKL.from_pretrained(out / "vae").float().to(DEVICE))
    corpora = [dataset(pipe, size, 128 * batch, rng) for size in SIZES]
    signal = D.DDPMScheduler(**BETAS).alphas_cumprod.to(DEVICE)

    def loss() -> Tensor:
        rows = torch.randint(128 * batch, (batch,), device=DEVICE)
        columns = [column[rows] for column in rng.choice(corpora)]
        return flow_loss(pipe, *columns) if family == "flux" else noise_loss(pipe, signal, *columns)

    modules = [m for name, m in pipe.components.items() if isinstance(m, nn.Module) and name != "vae"]
    print(family, [sum(p.numel() for p in m.parameters()) for m in modules], "parameters", flush=True)
    fit(modules, loss, seconds, 2e-3)
    pipe.to(dtype=torch.float16).save_pretrained(out / family)
