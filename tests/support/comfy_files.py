"""Model files as ComfyUI's users have them."""

import json
import math
import re
import shutil
from collections import defaultdict

import torch
from diffusers.loaders import single_file_utils as converters
from safetensors.torch import load_file, save_file

from safelight.models.families import FAMILIES, flux, qwen
from safelight.models.families.spec import renamed
from safelight.models.sources import MINIATURES
from safelight.trainer.families import family_of
from safelight.trainer.weights.original_names import vae_tensors

PLACES = {
    "transformer": "diffusion_models/flux1-dev.safetensors",
    "text_encoder": "text_encoders/clip_l.safetensors",
    "text_encoder_2": "text_encoders/t5xxl_fp16.safetensors",
    "vae": "vae/ae.safetensors",
}
FILES = {
    "anima": ("anima-base-v1.0", "qwen_3_06b_base", "qwen_image_vae"),
    "krea2": ("krea2_turbo_bf16", "qwen3vl_4b_bf16", "qwen_image_vae"),
    "z-image": ("z_image_turbo_bf16", "qwen_3_4b", "ae"),
    "flux3": ("flux3-image-klein-base-bf16", "qwen3vl_4b_bf16", "flux2-vae"),
    "qwen-image": ("qwen_image_2.1_bf16", "qwen3vl_8b_bf16", "qwen_image_2.1_vae_bf16"),
}
FOLDERS = {"transformer": "diffusion_models", "text_encoder": "text_encoders", "vae": "vae"}
CONVERTERS = {
    "anima": converters.convert_cosmos_transformer_checkpoint_to_diffusers,
    "krea2": converters.convert_krea2_transformer_checkpoint_to_diffusers,
    "z-image": converters.convert_z_image_transformer_checkpoint_to_diffusers,
    "flux3": converters.convert_flux3_transformer_checkpoint_to_diffusers,
    "qwen-image": converters.convert_qwen_image21_transformer_checkpoint_to_diffusers,
}


def original_flux_names(tensors):
    """A diffusers transformer's tensors, as Black Forest Labs' code names and joins them."""
    outside = {ours: theirs for theirs, ours in flux.OUTSIDE_BLOCKS.items()}
    parts = defaultdict(dict)
    for name, tensor in tensors.items():
        path, _, leaf = name.rpartition(".")
        if block := re.fullmatch(r"(single_)?transformer_blocks\.(\d+)\.(.+)", path):
            table = flux.SINGLE_BLOCK if block[1] else flux.DOUBLE_BLOCK
            layer = next(layer for layer, members in table.items() if block[3] in members)
            stem = f"{block[1] or 'double_'}blocks.{block[2]}.{layer}"
            parts[f"{stem}.{'scale' if layer.endswith('_norm') else leaf}"][table[layer].index(block[3])] = (
                tensor
            )
        elif path == "norm_out.linear":
            parts[f"final_layer.adaLN_modulation.1.{leaf}"] = dict(enumerate(reversed(tensor.chunk(2))))
        else:
            parts[f"{outside[path]}.{leaf}"][0] = tensor
    return {name: torch.cat([rows[n] for n in sorted(rows)]) for name, rows in parts.items()}


def scaled_fp8(tensors, scale_name="scale_weight"):
    """The blocks' matrices in fp8 with a scale each. Newer files call it `weight_scale`."""
    result = dict(tensors)
    for name, tensor in tensors.items():
        if tensor.ndim == 2 and "block" in name and "relative_attention_bias" not in name:
            scale = tensor.float().abs().max() / 448
            result[name] = (tensor.float() / scale).to(torch.float8_e4m3fn)
            result[f"{name.removesuffix('weight')}{scale_name}"] = scale
    marker = {"scaled_fp8": torch.zeros(0, dtype=torch.float8_e4m3fn)}
    return result | (marker if scale_name == "scale_weight" else {})


def miniature_flux():
    """Each component's tensors under their original names."""
    folder = MINIATURES / "flux"
    tensors = {part: load_file(next((folder / part).glob("*.safetensors"))) for part in PLACES}
    return tensors | {
        "transformer": original_flux_names(tensors["transformer"]),
        "vae": vae_tensors(tensors["vae"], json.loads((folder / "vae/config.json").read_text())),
    }


def save(path, tensors, metadata=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, path, metadata)
    return str(path)


def save_hollow(path, shapes):
    """A file of full size and no content, which takes no room on a file system with sparse files."""
    header, end = {}, 0
    for name, shape in shapes.items():
        offsets = [end, end := end + 2 * math.prod(shape)]
        header[name] = {"dtype": "BF16", "shape": list(shape), "data_offsets": offsets}
    text = json.dumps(header).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)
    return str(path)


def model_table(paths):
    encoders = [paths["text_encoder_2"], paths["text_encoder"]]  # their order does not matter
    return {"source": paths["transformer"], "text_encoders": encoders, "vae": paths["vae"]}


def as_single_file(project, **marks):
    """The project's model as one file, which the project then uses."""
    run = project.open()
    family = family_of(run.model, run.recipe, torch.device("cpu"))
    tensors = family.single_file_tensors(family.load(run.model.components, torch.float16)) | marks
    save_file(
        {name: tensor.contiguous() for name, tensor in tensors.items()}, project.root / "model.safetensors"
    )
    configs = shutil.copytree(
        run.model.folder, project.root / "configs", ignore=shutil.ignore_patterns("*.safetensors")
    )
    project.set(model={"source": "model.safetensors", "configs": str(configs)})


def reversed_names(tensors, table):
    return {renamed(name, {b: a for a, b in table.items()}): tensor for name, tensor in tensors.items()}


def original_denoiser(name, tensors):
    """Under the original names, which diffusers' own converter has to turn back into these tensors."""
    found = reversed_names(tensors, FAMILIES[name].original_names)
    for key in list(found):
        if key.endswith("mod.lin"):
            found[key] = found[key].flatten()
        elif key.endswith("attention.to_q.weight"):
            found[key.replace("to_q", "qkv")] = torch.cat(
                [found.pop(key.replace("to_q", f"to_{x}")) for x in "qkv"]
            )
        elif key == "final_layer.image.lin.weight":  # which the table has turned back twice
            found["final_layer.image.linear.weight"] = found.pop(key)
        elif name == "flux3" and "adaLN" in key:
            found[key] = torch.cat(found[key].chunk(2)[::-1])
        elif "gate_layer" in key:
            halves = [found.pop(key), found.pop(key.replace("gate_layer", "proj"))]
            found[key.replace("gate_layer", "gate_up")] = torch.cat(halves)
    back = CONVERTERS[name](dict(found))
    assert {key: t.shape for key, t in back.items()} == {key: t.shape for key, t in tensors.items()}
    assert next(iter(back.values())).is_meta or all(back[key].equal(t) for key, t in tensors.items())
    return found


def original_qwen_vae(tensors, config):
    def flat(match):
        place = int(match[3]) if match[2] == "resnets" else config["num_res_blocks"] + 1
        return f"upsamples.{int(match[1]) * (config['num_res_blocks'] + 2) + place}"

    tensors = {
        re.sub(r"up_blocks\.(\d)\.(\w+)\.(\d)", flat, name): tensor for name, tensor in tensors.items()
    }
    found = reversed_names(tensors, dict(reversed(qwen.VAE_NAMES.items())))
    if config["num_res_blocks"] == 2:  # diffusers' converter knows the full size alone
        assert len(converters.convert_wan_vae_to_diffusers(dict(found))) == len(found)
    return found


def original_rgba_vae(tensors, config):
    def nested(match):
        resnets = config["num_res_blocks"] + (match[1] == "up")
        return f"{match[1]}samples.{match[2]}.{match[1]}samples.{match[3] or resnets}"

    pattern = r"(up|down)_blocks\.(\d)\.(?:resnets\.(\d)|\1sampler)"
    tensors = {re.sub(pattern, nested, name): tensor for name, tensor in tensors.items()}
    return reversed_names(tensors, dict(reversed(qwen.VAE_NAMES.items())))


def original_flux2_vae(tensors, config):
    statistics = {name: tensor for name, tensor in tensors.items() if name.startswith("bn.")}
    found = vae_tensors({name: t for name, t in tensors.items() if name not in statistics}, config)
    inside = {"^quant_conv": "^encoder.quant_conv", "^post_quant_conv": "^decoder.post_quant_conv"}
    return {renamed(name, inside): tensor for name, tensor in found.items()} | statistics


VAES = {"z-image": vae_tensors, "flux3": original_flux2_vae, "qwen-image": original_rgba_vae}


def qwen_files(root, name, parts, vae_config, write):
    """The recipe's `[model]` for those components' tensors, written as ComfyUI has them."""
    denoiser = original_denoiser(name, parts["transformer"])
    if name == "anima":
        denoiser |= {f"llm_adapter.{key}": tensor for key, tensor in parts["text_conditioner"].items()}
        denoiser = {f"net.{key}": tensor for key, tensor in denoiser.items()}
    files = {
        "transformer": denoiser,
        "text_encoder": {
            f"model.{key.removeprefix('model.')}": tensor for key, tensor in parts["text_encoder"].items()
        },
        "vae": VAES.get(name, original_qwen_vae)(parts["vae"], vae_config),
    }
    source, encoder, vae = (
        write(root / "ComfyUI/models" / folder / f"{stem}.safetensors", files[part])
        for (part, folder), stem in zip(FOLDERS.items(), FILES[name], strict=True)
    )
    return {"source": source, "text_encoders": [encoder], "vae": vae}
