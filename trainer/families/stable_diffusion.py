"""SD1, SD2 and SDXL: a UNet on CLIP text, predicting noise or velocity."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

import diffusers
import torch
import transformers
from torch import Tensor, nn

from ...configs.recipe import Recipe
from ...data.models.description import BaseModelInfo
from .. import objectives
from ..pictures import Picture
from . import original_names
from .base import Batch, Family, KohyaPlace, Networks

_CLASSES = {
    "unet": diffusers.UNet2DConditionModel,
    "vae": diffusers.AutoencoderKL,
    "text_encoder": transformers.CLIPTextModel,
    "text_encoder_2": transformers.CLIPTextModelWithProjection,
}


def _run_clip(encoder: Any, ids: Tensor) -> Any:
    """On ids [B, chunks, 77], each chunk alone."""
    return getattr(encoder, "text_model", encoder)(input_ids=ids.flatten(0, 1), output_hidden_states=True)


class StableDiffusion1(Family):
    classes = _CLASSES
    siblings = (("attn1.to_q", "attn1.to_k", "attn1.to_v"), ("q_proj", "k_proj", "v_proj"))
    text_readers = ("attn2.to_k", "attn2.to_v")
    _text_prefixes: tuple[str, ...] = ("lora_te",)

    def __init__(self, model: BaseModelInfo, recipe: Recipe, device: torch.device) -> None:
        super().__init__(model, recipe, device)
        schedule = {**model.scheduler, "rescale_betas_zero_snr": False}
        signal = diffusers.DDPMScheduler(**schedule).alphas_cumprod.sqrt()
        self._plain_signal = signal.to(device)
        zero = model.scheduler["rescale_betas_zero_snr"]
        self._signal = (objectives.zero_terminal_snr(signal) if zero else signal).to(device)

    def encode_text(self, networks: Networks, ids: Tensor, ends: Tensor) -> Batch:
        encoder = networks["text_encoder"]
        hidden = _run_clip(encoder, ids[:, 0]).hidden_states[-(self.recipe.captions.clip_skip or 1)]
        return {"states": encoder.final_layer_norm(hidden).reshape(len(ids), -1, hidden.shape[-1])}

    def predict(self, networks: Networks, noisy: Tensor, timesteps: Tensor, conditions: Batch) -> Tensor:
        return networks["unet"](noisy, timesteps, encoder_hidden_states=conditions["states"]).sample

    def _predicted(self, networks: Networks, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """The prediction, with its timesteps and their √ᾱ."""
        timesteps = (batch["level"] * len(self._signal)).long().clamp(max=len(self._signal) - 1)
        signal = self._signal[timesteps][:, None, None, None]
        noisy = objectives.noised(batch["latents"], batch["noise"], signal)
        return self.predict(networks, noisy, timesteps, batch), timesteps, signal

    def prediction(self, networks: Networks, batch: Batch) -> Tensor:
        return self._predicted(networks, batch)[0]

    def loss(self, networks: Networks, batch: Batch, *, weighted: bool = True) -> Tensor:
        if "ids" in batch:
            batch = batch | self.encode_text(networks, batch["ids"], batch["ends"])
        latents, noise = batch["latents"], batch["noise"]
        predicted, timesteps, signal = self._predicted(networks, batch)
        target = objectives.velocity(latents, noise, signal) if self.model.predicts_v else noise
        loss = objectives.squared_error(predicted, target, batch.get("mask"))
        if weighted and (gamma := self.recipe.train.min_snr_gamma):
            # From the schedule before rescaling, or the last timestep would weigh nothing.
            weight = objectives.min_snr_weight(self._plain_signal[timesteps], gamma, self.model.predicts_v)
            return loss * weight
        return loss

    def sample(self, networks: Networks, pictures: Sequence[Picture], conditions: Batch) -> Tensor:
        picture, rows = pictures[0], 2 * len(pictures)
        scheduler = diffusers.EulerDiscreteScheduler(**self.model.scheduler)
        scheduler.set_timesteps(picture.steps, self.device)
        latents = self.starting_noise(pictures) * scheduler.init_noise_sigma
        size = [picture.height, picture.width]
        placement = torch.tensor([[*size, 0, 0, *size]] * rows, device=self.device).float()
        conditions = {**conditions, "placement": placement}
        for timestep in scheduler.timesteps:
            noisy = scheduler.scale_model_input(latents, timestep).repeat(2, 1, 1, 1)
            both = self.predict(networks, noisy, timestep.expand(rows), conditions)
            without, with_prompt = both.float().chunk(2)
            guided = without + max(picture.guidance, 1) * (with_prompt - without)
            latents = scheduler.step(guided, timestep, latents).prev_sample
        return latents

    def _pipeline_options(self) -> dict[str, Any]:
        return {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}

    def _accessories(self) -> dict[str, Any]:
        folders = [self.model.tokenizer_folder(name) for name in self.encoders]
        tokenizers = {folder.name: transformers.CLIPTokenizer.from_pretrained(folder) for folder in folders}
        return {"scheduler": diffusers.EulerDiscreteScheduler(**self.model.scheduler), **tokenizers}

    def pipeline(self, networks: Networks) -> Any:
        parts = {name: networks.get(name) for name in self.model.components}
        kind = getattr(diffusers, self.model.family.pipeline)
        return kind(**parts, **self._accessories(), **self._pipeline_options())

    def pipeline_from_single_file(self, path: str, dtype: torch.dtype) -> Any:
        absent = {name: value for name, value in self._pipeline_options().items() if value is None}
        return getattr(diffusers, self.model.family.pipeline).from_single_file(
            path,
            config=self.model.folder,
            torch_dtype=dtype,
            local_files_only=True,
            **self._accessories(),
            **absent,
        )

    def stock_conditions(self, pipeline: Any, prompt: str) -> Batch:
        return {"states": pipeline.encode_prompt(prompt, self.device, 1, False)[0]}

    def stock_sample(self, pipeline: Any, picture: Picture) -> Tensor:
        if skipped := (self.recipe.captions.clip_skip or 1) - 1:  # the pipeline's own `clip_skip` raises
            del pipeline.text_encoder.encoder.layers[-skipped:]
        return pipeline(
            picture.prompt,
            negative_prompt=picture.negative,
            width=picture.width,
            height=picture.height,
            num_inference_steps=picture.steps,
            guidance_scale=picture.guidance,
            generator=torch.Generator().manual_seed(picture.seed),
            output_type="latent",
        ).images

    def lora_layers(self, name: str, network: nn.Module) -> Iterator[str]:
        wanted = r"\.attentions\.|layers\.\d+\.(self_attn|mlp)\."
        if self.recipe.method.conv:
            wanted += r"|\.resnets\.|samplers\."
        for path, module in network.named_modules():
            if isinstance(module, nn.Linear | nn.Conv2d) and re.search(wanted, path):
                yield path

    def _kohya_unet_path(self, path: str) -> str:
        return path

    def kohya_place(self, component: str, path: str) -> KohyaPlace:
        if component == "unet":
            return KohyaPlace(f"lora_unet_{self._kohya_unet_path(path)}".replace(".", "_"))
        # transformers has dropped `text_model.` from one encoder's paths; UIs skip keys that lack it.
        prefix = self._text_prefixes[self.encoders.index(component)]
        return KohyaPlace(f"{prefix}_text_model_{path.removeprefix('text_model.')}".replace(".", "_"))

    def single_file_tensors(self, networks: Networks) -> dict[str, Tensor]:
        tensors = {}
        for name, prefix in self.model.family.prefixes.items():
            state, config = networks[name].state_dict(), self.model.components[name].config
            if name == "unet":
                state = original_names.unet_tensors(state, config)
            elif name == "vae":
                state = original_names.vae_tensors(state, config)
            elif prefix.endswith(".model."):
                state = original_names.open_clip_tensors(state)
            else:
                state = original_names.clip_tensors(state)
            tensors.update({prefix + key: tensor for key, tensor in state.items()})
        marks = {"v_pred": self.model.predicts_v, "ztsnr": self.model.scheduler["rescale_betas_zero_snr"]}
        return tensors | {mark: torch.zeros(0) for mark, is_set in marks.items() if is_set}

    def _versions(self) -> tuple[str, str]:
        return "sd_v1_v" if self.model.predicts_v else "sd_v1", "stable-diffusion-v1"

    def metadata(self) -> dict[str, str]:
        version, architecture = self._versions()
        return {
            "ss_base_model_version": version,
            "ss_v2": str(version.startswith("sd_v2")),
            "modelspec.architecture": architecture,
            "modelspec.prediction_type": "v" if self.model.predicts_v else "epsilon",
        }


class StableDiffusion2(StableDiffusion1):
    def lora_layers(self, name: str, network: nn.Module) -> Iterator[str]:
        # These are linear here and convolutions in kohya, so no one file would load in both.
        layers = super().lora_layers(name, network)
        return (path for path in layers if not path.endswith(("proj_in", "proj_out")))

    def _versions(self) -> tuple[str, str]:
        if self.model.predicts_v:
            return "sd_v2_v", "stable-diffusion-v2-768-v"
        return "sd_v2", "stable-diffusion-v2-512"


class StableDiffusionXL(StableDiffusion1):
    _text_prefixes = ("lora_te1", "lora_te2")

    def encode_text(self, networks: Networks, ids: Tensor, ends: Tensor) -> Batch:
        first, second = (_run_clip(networks[name], ids[:, index]) for index, name in enumerate(self.encoders))
        states = torch.cat([first.hidden_states[-2], second.hidden_states[-2]], -1)
        # transformers pools at the highest id, which would be a placeholder's and not the end mark's.
        opening = second.last_hidden_state.unflatten(0, (len(ids), -1))[:, 0]
        at_end = torch.take_along_dim(opening, ends[:, 1, None, None], dim=1)[:, 0]
        pooled = networks["text_encoder_2"].text_projection(at_end)
        return {"states": states.reshape(len(ids), -1, states.shape[-1]), "pooled": pooled}

    def predict(self, networks: Networks, noisy: Tensor, timesteps: Tensor, conditions: Batch) -> Tensor:
        added = {"text_embeds": conditions["pooled"], "time_ids": conditions["placement"]}
        unet, states = networks["unet"], conditions["states"]
        return unet(noisy, timesteps, encoder_hidden_states=states, added_cond_kwargs=added).sample

    def _pipeline_options(self) -> dict[str, Any]:
        return {"force_zeros_for_empty_prompt": self.model.zeroes_negative, "add_watermarker": False}

    def stock_conditions(self, pipeline: Any, prompt: str) -> Batch:
        states, _, pooled, _ = pipeline.encode_prompt(
            prompt, device=self.device, do_classifier_free_guidance=False
        )
        return {"states": states, "pooled": pooled}

    def _kohya_unet_path(self, path: str) -> str:
        return original_names.unet_path(path, self.model.components["unet"].config)

    def _versions(self) -> tuple[str, str]:
        return "sdxl_base_v1-0", "stable-diffusion-xl-v1-base"
