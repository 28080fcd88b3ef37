"""Exported files used as their users would, with none of Safelight's own loading code."""

import json
import re
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import diffusers
import numpy as np
import torch
import transformers
from diffusers.models.transformers import transformer_cosmos
from PIL import Image
from safetensors.torch import load_file
from torch.nn import functional

from safelight.demo import subject, world
from safelight.models.sources import MINIATURES

FLUX_GUIDANCE = {"max_sequence_length": 32, "true_cfg_scale": 2, "negative_prompt": ""}


# Anima's transformer resizes its padding mask with torchvision, which is no dependency of ours.
TORCHVISION = SimpleNamespace(
    functional=SimpleNamespace(resize=lambda mask, size, interpolation: functional.interpolate(mask, size)),
    InterpolationMode=SimpleNamespace(NEAREST=None),
)


def _processor(folder):
    """Qwen3-VL's own, but for its part for videos, which needs torchvision."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    images = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)
    with mock.patch.object(transformers.Qwen3VLProcessor, "check_argument_for_proper_class"):
        return transformers.Qwen3VLProcessor(images, tokenizer, None, tokenizer.chat_template)


def _flux3(folder):
    is_distilled = json.loads((folder / "transformer/config.json").read_text())["flow_map"]
    blocks = diffusers.Flux3DistilledAutoBlocks() if is_distilled else diffusers.Flux3AutoBlocks()
    del blocks.sub_blocks["prompt_upsampler"]
    pipe = blocks.init_pipeline(str(folder))
    pipe.load_components(["transformer", "vae", "text_encoder"], dtype=torch.float32)
    pipe.update_components(tokenizer=_processor(folder / "tokenizer"))
    return pipe


def pipeline(name):
    """Of a miniature, or of a folder."""
    if ((folder := MINIATURES / name) / "modular_model_index.json").exists():
        if "Flux3" in (folder / "modular_model_index.json").read_text():
            return _flux3(folder)
        pipe = diffusers.ModularPipeline.from_pretrained(str(folder))
        pipe.load_components(torch_dtype=torch.float32)
        return pipe
    if (folder / "processor").exists():
        processor = _processor(folder / "processor")
        return diffusers.DiffusionPipeline.from_pretrained(folder, processor=processor, dtype=torch.float32)
    return diffusers.DiffusionPipeline.from_pretrained(MINIATURES / name, torch_dtype=torch.float32)


def load_embedding(pipe, path, token):
    if not hasattr(pipe, "text_encoder_2"):
        pipe.load_textual_inversion(path, token=token)
        return
    tensors = load_file(path)
    pipe.load_textual_inversion(
        tensors["clip_l"], token=token, text_encoder=pipe.text_encoder, tokenizer=pipe.tokenizer
    )
    pipe.load_textual_inversion(
        tensors["clip_g"], token=token, text_encoder=pipe.text_encoder_2, tokenizer=pipe.tokenizer_2
    )


def load_lora(pipe, path):
    pipe.load_lora_weights(str(Path(path).parent), weight_name=Path(path).name)
    return pipe


def draw(pipe, prompts, steps=12, guidance=2, first_seed=0, **options):
    """Each at a seed of its own."""
    pipe.set_progress_bar_config(disable=True)
    generators = [torch.Generator().manual_seed(first_seed + n) for n in range(len(prompts))]
    options.update(prompt=list(prompts), num_inference_steps=steps, generator=generators)
    if isinstance(pipe, diffusers.Flux3ModularPipeline):  # it takes one prompt at a time
        if "guider" in pipe.component_names:
            pipe.update_components(guider=diffusers.ClassifierFreeGuidance(guidance))
        each = (options | {"prompt": p, "generator": g} for p, g in zip(prompts, generators, strict=True))
        return [pipe(output="images", **own)[0] for own in each]
    if isinstance(pipe, diffusers.QwenImage21Pipeline):
        options |= {"negative_prompt": [""] * len(prompts), "output_resolution": 128}
        return pipe(true_cfg_scale=guidance, **options).images
    if isinstance(pipe, diffusers.ModularPipeline):
        pipe.update_components(guider=diffusers.ClassifierFreeGuidance(guidance))
        with mock.patch.object(transformer_cosmos, "transforms", TORCHVISION, create=True):
            return pipe(output="images", **options)
    counts_from_zero = isinstance(pipe, diffusers.Krea2Pipeline | diffusers.ZImagePipeline)
    return pipe(guidance_scale=guidance - counts_from_zero, **options).images


def grade(pipe, prompt=subject.PROMPT, **options):
    """Of twenty pictures, how many show the subject and the asked-for background."""
    prompts = [prompt.format(background) for background in world.BACKGROUNDS for _ in range(4)]
    return subject.score(zip(prompts, draw(pipe, prompts, **options), strict=True))


def attach_lllite(unet, path, control):
    """A second LLLite, from the file's layout alone. `control` is [B, 3, H, W] in [0, 1]."""
    tensors, layers = load_file(path), {}
    for name, layer in unet.named_modules():
        if found := re.fullmatch(r"down_blocks\.(\d)\.attentions\.(\d)\.(.*)", name):
            block = 3 * int(found[1]) + int(found[2]) + 1
            layers[f"input_blocks_{block}_1_{found[3].replace('.', '_')}"] = layer
        elif name.startswith("mid_block.attentions.0."):
            layers["middle_block_1_" + name.split(".", 3)[3].replace(".", "_")] = layer

    def patch(stem):
        def both(part):
            return tensors[f"{stem}.{part}.weight"].float(), tensors[f"{stem}.{part}.bias"].float()

        c = control * 2 - 1
        for index in (0, 2, 4):
            if f"{stem}.conditioning1.{index}.weight" in tensors:
                weight, bias = both(f"conditioning1.{index}")
                c = functional.conv2d(c.relu() if index else c, weight, bias, stride=weight.shape[-1])
        c = c.flatten(2).transpose(1, 2)

        def hook(_, inputs):
            x = inputs[0]
            fused = torch.cat(
                [c.repeat(len(x) // len(c), 1, 1), functional.linear(x, *both("down.0")).relu()], 2
            )
            return x + functional.linear(functional.linear(fused, *both("mid.0")).relu(), *both("up.0"))

        return hook

    for stem in {name.partition(".")[0] for name in tensors}:
        layers[stem.removeprefix("lllite_unet_")].register_forward_pre_hook(patch(stem))


def samples(project):
    folder = Path(project.outcome.files["grid"]).parent
    return [
        np.array(Image.open(folder / model / "0-0.png"), int)
        for model in ("base", f"step-{project.outcome.evaluation.checkpoint}")
    ]


def drawn(pipe, prompt="a star"):
    return np.array(draw(pipe, [prompt], steps=2, width=64, height=64)[0], int)
