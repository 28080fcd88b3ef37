"""SD1, SD2 and SDXL: a UNet on CLIP text, predicting noise or velocity."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import diffusers
import torch
import transformers
from torch import Tensor

from ...configs.recipe import Recipe
from ...models.info import BaseModelInfo
from .. import objectives
from ..protocol.samples import SampleRequest
from ..weights import original_names
from .base import Batch, Components, Family, KohyaPlace, Predict


def _run_clip(encoder: Any, ids: Tensor) -> Any:
    """Run CLIP on ids [B, chunks, 77], each chunk alone."""
    return getattr(encoder, "text_model", encoder)(input_ids=ids.flatten(0, 1), output_hidden_states=True)


class StableDiffusion(Family):
    _text_prefixes: tuple[str, ...] = ("lora_te",)

    def __init__(self, model: BaseModelInfo, recipe: Recipe, device: torch.device) -> None:
        super().__init__(model, recipe, device)
        schedule = {**model.scheduler, "rescale_betas_zero_snr": False}
        sqrt_alpha_bar = diffusers.DDPMScheduler(**schedule).alphas_cumprod.sqrt()
        self._unscaled_sqrt_alpha_bar = sqrt_alpha_bar.to(device)
        zero = model.scheduler["rescale_betas_zero_snr"]
        self._sqrt_alpha_bar = (objectives.zero_terminal_snr(sqrt_alpha_bar) if zero else sqrt_alpha_bar).to(
            device
        )

    def encode_text(self, components: Components, ids: Tensor, eos_positions: Tensor) -> Batch:
        encoder = components["text_encoder"]
        hidden = _run_clip(encoder, ids[:, 0]).hidden_states[-(self.recipe.captions.clip_skip or 1)]
        return {"prompt_embeds": encoder.final_layer_norm(hidden).reshape(len(ids), -1, hidden.shape[-1])}

    def predict(self, components: Components, noisy: Tensor, timesteps: Tensor, conditions: Batch) -> Tensor:
        return components["unet"](noisy, timesteps, encoder_hidden_states=conditions["prompt_embeds"]).sample

    def _predicted(self, components: Components, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """The prediction, with its timesteps and their √ᾱ."""
        timesteps = (
            (batch["quantile"] * len(self._sqrt_alpha_bar)).long().clamp(max=len(self._sqrt_alpha_bar) - 1)
        )
        sqrt_alpha_bar = self._sqrt_alpha_bar[timesteps][:, None, None, None]
        noisy = objectives.noised(batch["latents"], batch["noise"], sqrt_alpha_bar)
        return self.predict(components, noisy, timesteps, batch), timesteps, sqrt_alpha_bar

    def prediction(self, components: Components, batch: Batch) -> Tensor:
        return self._predicted(components, batch)[0]

    def loss(self, components: Components, batch: Batch, *, weighted: bool = True) -> Tensor:
        batch = self.with_text(components, batch)
        latents, noise = batch["latents"], batch["noise"]
        predicted, timesteps, sqrt_alpha_bar = self._predicted(components, batch)
        target = objectives.velocity(latents, noise, sqrt_alpha_bar) if self.model.predicts_v else noise
        loss = objectives.squared_error(predicted, batch.get("target", target), batch.get("mask"))
        if weighted and (gamma := self.recipe.train.min_snr_gamma):
            # From the schedule before rescaling, or the last timestep would weigh nothing.
            weight = objectives.min_snr_weight(
                self._unscaled_sqrt_alpha_bar[timesteps], gamma, self.model.predicts_v
            )
            return loss * weight
        return loss

    def denoise(self, predict: Predict, requests: Sequence[SampleRequest], conditions: Batch) -> Tensor:
        request, rows = requests[0], 2 * len(requests)
        scheduler = diffusers.EulerDiscreteScheduler(**self.model.scheduler)
        scheduler.set_timesteps(request.steps, self.device)
        latents = self.starting_noise(requests) * scheduler.init_noise_sigma
        size = [request.height, request.width]
        time_ids = torch.tensor([[*size, 0, 0, *size]] * rows, device=self.device).float()
        conditions = {**conditions, "time_ids": time_ids}
        for timestep in scheduler.timesteps:
            noisy = scheduler.scale_model_input(latents, timestep).repeat(2, 1, 1, 1)
            both = predict(noisy, timestep.expand(rows), conditions)
            without, with_prompt = both.float().chunk(2)
            guided = without + max(request.guidance, 1) * (with_prompt - without)
            latents = scheduler.step(guided, timestep, latents).prev_sample
        return latents

    def _pipeline_options(self) -> dict[str, Any]:
        return {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}

    def _accessories(self) -> dict[str, Any]:
        folders = [self.model.tokenizer_folder(name) for name in self.encoders]
        tokenizers = {folder.name: transformers.CLIPTokenizer.from_pretrained(folder) for folder in folders}
        return {"scheduler": diffusers.EulerDiscreteScheduler(**self.model.scheduler), **tokenizers}

    def pipeline(self, components: Components) -> Any:
        parts = {name: components.get(name) for name in self.model.components}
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
        return {"prompt_embeds": pipeline.encode_prompt(prompt, self.device, 1, False)[0]}

    def stock_sample(self, pipeline: Any, request: SampleRequest) -> Tensor:
        if skipped := (self.recipe.captions.clip_skip or 1) - 1:  # the pipeline's own `clip_skip` raises
            del pipeline.text_encoder.encoder.layers[-skipped:]
        return pipeline(
            request.prompt,
            negative_prompt=request.negative,
            width=request.width,
            height=request.height,
            num_inference_steps=request.steps,
            guidance_scale=request.guidance,
            generator=torch.Generator().manual_seed(request.seed),
            output_type="latent",
        ).images

    def original_place(self, path: str) -> KohyaPlace:
        with contextlib.suppress(ValueError, KeyError):  # a layer that only diffusers' UNet has
            path = original_names.unet_path(path, self.model.components["unet"].config)
        return KohyaPlace(path)

    def _kohya_unet_path(self, path: str) -> str:
        return path

    def kohya_place(self, component: str, path: str) -> KohyaPlace:
        if component == "unet":
            return KohyaPlace(f"lora_unet_{self._kohya_unet_path(path)}".replace(".", "_"))
        # transformers has dropped `text_model.` from one encoder's paths; UIs skip keys that lack it.
        prefix = self._text_prefixes[self.encoders.index(component)]
        return KohyaPlace(f"{prefix}_text_model_{path.removeprefix('text_model.')}".replace(".", "_"))

    def single_file_tensors(self, components: Components) -> dict[str, Tensor]:
        tensors = {}
        for name, prefix in self.model.family.prefixes.items():
            state, config = components[name].state_dict(), self.model.components[name].config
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


class StableDiffusionXL(StableDiffusion):
    _text_prefixes = ("lora_te1", "lora_te2")

    def encode_text(self, components: Components, ids: Tensor, eos_positions: Tensor) -> Batch:
        first, second = (
            _run_clip(components[name], ids[:, index]) for index, name in enumerate(self.encoders)
        )
        prompt_embeds = torch.cat([first.hidden_states[-2], second.hidden_states[-2]], -1)
        # transformers pools at the highest id, which would be a placeholder's and not EOS.
        opening = second.last_hidden_state.unflatten(0, (len(ids), -1))[:, 0]
        at_end = torch.take_along_dim(opening, eos_positions[:, 1, None, None], dim=1)[:, 0]
        pooled = components["text_encoder_2"].text_projection(at_end)
        return {
            "prompt_embeds": prompt_embeds.reshape(len(ids), -1, prompt_embeds.shape[-1]),
            "pooled": pooled,
        }

    def predict(self, components: Components, noisy: Tensor, timesteps: Tensor, conditions: Batch) -> Tensor:
        added = {"text_embeds": conditions["pooled"], "time_ids": conditions["time_ids"]}
        unet, prompt_embeds = components["unet"], conditions["prompt_embeds"]
        return unet(noisy, timesteps, encoder_hidden_states=prompt_embeds, added_cond_kwargs=added).sample

    def _pipeline_options(self) -> dict[str, Any]:
        return {"force_zeros_for_empty_prompt": self.model.zeroes_negative, "add_watermarker": False}

    def stock_conditions(self, pipeline: Any, prompt: str) -> Batch:
        prompt_embeds, _, pooled, _ = pipeline.encode_prompt(
            prompt, device=self.device, do_classifier_free_guidance=False
        )
        return {"prompt_embeds": prompt_embeds, "pooled": pooled}

    def _kohya_unet_path(self, path: str) -> str:
        return self.original_place(path).name
