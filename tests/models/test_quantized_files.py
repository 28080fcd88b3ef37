"""ComfyUI's quantised files. They are written here from the formats' definitions, entry by entry."""

import json
import math

import comfy_files
import pytest
import torch
from comfy_files import PLACES, model_table, save
from safetensors.torch import load_file

from safelight.configs import UserError
from safelight.models.companions import find_companions
from safelight.models.files.headers import read_header
from safelight.models.files.quantization import Quantization, quantized_weights
from safelight.models.sources import ModelFinder
from safelight.trainer.families import family_of
from safelight.trainer.weights.dequantize import dequantized

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
FP8 = torch.float8_e4m3fn


def hadamard(size):
    """An entry is negative for each digit, in base 4, at which its row and column add up to 3."""
    digits = torch.arange(size)[:, None] // 4 ** torch.arange(round(math.log(size, 4))) % 4
    return (-1.0) ** (digits[:, None] + digits[None] == 3).sum(-1) / math.sqrt(size)


def tiled(scales):
    rows, columns = (math.ceil(side / tile) * tile for side, tile in zip(scales.shape, (128, 4), strict=True))
    row, column = torch.meshgrid(*map(torch.arange, scales.shape), indexing="ij")
    tile = row // 128 * (columns // 4) + column // 4
    flat = torch.zeros(rows * columns, dtype=torch.uint8)
    flat[512 * tile + 16 * (row % 32) + 4 * (row % 128 // 32) + column % 4] = scales.view(torch.uint8)
    return flat.view(rows, columns)


def blocks_of(weight, size):
    return torch.nn.functional.pad(weight, (0, -weight.shape[1] % size, 0, -len(weight) % size)).unflatten(
        1, (-1, size)
    )


def int8(weight, rows=True):
    scale = weight.abs().amax(1, keepdim=True) / 127 if rows else weight.abs().max() / 127
    return {"weight": (weight / scale).round().to(torch.int8), "weight_scale": scale}, {
        "format": "int8_tensorwise"
    }


def convrot(weight, nested=False):
    size = 64 if weight.shape[1] % 64 == 0 else 16
    tensors, description = int8((weight.unflatten(1, (-1, size)) @ hadamard(size)).flatten(1))
    options = {"convrot": True, "convrot_groupsize": size}
    return tensors, description | ({"params": options} if nested else options)


def mxfp8(weight):
    blocks = blocks_of(weight, 32)
    exponents = (blocks.abs().amax(2) / 448).log2().ceil().clamp(min=-127)
    codes = (blocks / exponents.exp2()[..., None]).flatten(1).to(FP8)
    return {"weight": codes, "weight_scale": tiled((exponents + 127).to(torch.uint8))}, {"format": "mxfp8"}


def nvfp4(weight, has_input_scales=False):
    factors = torch.linspace(0.5, 2, weight.shape[1]) if has_input_scales else 1
    blocks = blocks_of(weight / factors, 16)
    whole = blocks.abs().max() / (448 * 6)
    scales = (blocks.abs().amax(2) / (6 * whole)).clamp(2**-6, 448).to(FP8)
    values = (blocks / (whole * scales.float()[..., None])).flatten(1)
    nibbles = ((values.abs()[..., None] - E2M1).abs().argmin(-1) + 8 * (values < 0)).to(torch.uint8)
    tensors = {
        "weight": 16 * nibbles[:, ::2] + nibbles[:, 1::2],
        "weight_scale": tiled(scales).view(FP8),
        "weight_scale_2": whole,
    }
    return tensors | ({"pre_quant_scale": factors} if has_input_scales else {}), {"format": "nvfp4"}


def fp8_as_bytes(weight):
    scale = weight.abs().max() / 448
    return {"weight": (weight / scale).to(FP8).view(torch.uint8), "weight_scale": scale}, {
        "format": "float8_e4m3fn"
    }


# Each way of writing a layer, and the most that it may lose.
KINDS = {
    "int8": (int8, 0.012),
    "int8 with one scale": (lambda weight: int8(weight, rows=False), 0.03),
    "convrot": (convrot, 0.012),
    "convrot under params": (lambda weight: convrot(weight, nested=True), 0.012),
    "mxfp8": (mxfp8, 0.03),
    "nvfp4": (nvfp4, 0.11),
    "nvfp4 with input scales": (lambda weight: nvfp4(weight, True), 0.11),
    "fp8 as bytes": (fp8_as_bytes, 0.03),
}


def as_tensor(description):
    return torch.tensor(list(json.dumps(description).encode()), dtype=torch.uint8)


def quantized(tensors, writers, in_metadata=False, prefix=""):
    """The tensors and metadata of a file whose matrices take the writers in turn."""
    found, layers = {prefix + name: tensor for name, tensor in tensors.items()}, {}
    matrices = [name for name, t in tensors.items() if t.ndim == 2 and ("block" in name or "img_in" in name)]
    for index, name in enumerate(name for name in matrices if "relative_attention_bias" not in name):
        layer = name.removesuffix(".weight")
        parts, layers[layer] = writers[index % len(writers)](tensors[name].float())
        parts |= {} if in_metadata else {"comfy_quant": as_tensor(layers[layer])}
        found |= {f"{prefix}{layer}.{leaf}": part for leaf, part in parts.items()}
    return found, {"_quantization_metadata": json.dumps({"layers": layers})} if in_metadata else None


def use(project, **files):
    """FLUX's miniature as separate files, with these in the place of some. Returns the family."""
    files = {part: (tensors, None) for part, tensors in comfy_files.miniature_flux().items()} | files
    paths = {part: save(project.root / "models" / PLACES[part], *files[part]) for part in PLACES}
    project.set(model={**model_table(paths), "configs": "miniature:flux"})
    session = project.open()
    return family_of(session.model, session.recipe, torch.device("cpu"))


def errors(project, part, file):
    wanted, found = (
        use(project, **files).load([part], torch.float32)[part].state_dict() for files in ({}, {part: file})
    )
    return [
        float((found[name] - weight).norm() / weight.norm())
        for name, weight in wanted.items()
        if weight.any()
    ]


@pytest.mark.parametrize("part", ["transformer", "text_encoder_2"])
@pytest.mark.parametrize("kind", KINDS)
def test_each_format_is_read_within_its_own_rounding(filled, kind, part):
    write, limit = KINDS[kind]
    assert (
        limit / 10 < max(errors(filled, part, quantized(comfy_files.miniature_flux()[part], [write]))) < limit
    )


def test_formats_may_be_mixed_and_described_in_the_metadata_without_the_prefix(filled):
    writers, tensors = [write for write, _ in KINDS.values()], comfy_files.miniature_flux()["transformer"]
    file = quantized(tensors, writers, in_metadata=True, prefix="model.diffusion_model.")
    assert 0.05 < max(errors(filled, "transformer", file)) < 0.11
    assert filled.run(train={"quantize": "float8"}).exports


def test_known_bytes_give_known_weights():
    scales = {"weight_scale": torch.full((128, 4), 2.0).to(FP8), "weight_scale_2": torch.tensor(0.25)}
    weight = torch.tensor([[0x7F, 0x19, 0x20, 0, 0, 0, 0, 0]], dtype=torch.uint8)
    assert dequantized(weight, Quantization("nvfp4"), scales.get)[0, :6].tolist() == [
        3,
        -3,
        0.25,
        -0.25,
        0.5,
        0,
    ]
    weight, scales = torch.tensor([[2, 0, 0, 0]], dtype=torch.int8), {"weight_scale": torch.tensor(3.0)}
    assert dequantized(weight, Quantization("int8_tensorwise", 4), scales.get).tolist() == [[3, 3, 3, -3]]


def test_a_rotation_that_only_the_metadata_tells_is_in_the_key(fake):
    tensors, metadata = quantized(comfy_files.miniature_flux()["transformer"], [convrot], in_metadata=True)
    use(fake, transformer=(tensors, metadata))
    fake.run("train")
    use(fake, transformer=(tensors, {name: text.replace("true", "false") for name, text in metadata.items()}))
    assert fake.run("train").having("ran") == ["train"]


def test_init_finds_a_quantised_text_encoder_and_names_one_that_it_cannot_read(filled):
    tensors = comfy_files.miniature_flux()["text_encoder_2"]
    use(filled, text_encoder_2=quantized(tensors, [convrot]))
    other = save(
        filled.root / "models/text_encoders/t5xxl_big.safetensors", tensors | {"a.SCB": torch.ones(9**5)}
    )
    model = filled.open().recipe.model
    found = find_companions(filled.root / "models" / PLACES["transformer"], ModelFinder(model))[
        "text_encoder_2"
    ]
    assert [file.name for file in found] == ["t5xxl_fp16.safetensors", "t5xxl_big.safetensors"]
    with pytest.raises(UserError, match=r"t5xxl_big\.safetensors is quantised as bitsandbytes int8"):
        filled.open(model={"text_encoders": [other]})


@pytest.mark.parametrize(
    ("write", "changes", "message"),
    [
        (int8, {"weight_scale": None}, "does not have the scales of int8_tensorwise"),
        (nvfp4, {"weight_scale_2": None}, "does not have the scales of nvfp4"),
        (int8, {"weight": None}, "is described as int8_tensorwise, but is not there"),
        (int8, {"weight": torch.ones(128, 128)}, "is described as int8_tensorwise, but holds F32"),
        (mxfp8, {"weight_scale": torch.ones(128, 8, dtype=torch.uint8)}, r"mxfp8 scales of shape \[128, 8\]"),
        (mxfp8, {"weight_scale": torch.ones(128, 4)}, "its scales are F32"),
        (nvfp4, {"pre_quant_scale": torch.ones(3)}, "pre_quant_scale of shape"),
        (int8, {"comfy_quant": as_tensor({"format": "int8_tensorwise", "convrot": True})}, "groups of 256"),
        (int8, {"comfy_quant": as_tensor({"format": "convrot_w4a4"})}, "quantised as convrot_w4a4"),
        (int8, {"comfy_quant": as_tensor([1])}, "description cannot be read"),
        (nvfp4, {"comfy_quant": None}, "without ComfyUI's description"),
    ],
)
def test_a_file_that_contradicts_itself_gets_one_message(tmp_path, write, changes, message):
    parts, description = write(torch.ones(128, 128))
    parts = parts | {"comfy_quant": as_tensor(description)} | changes
    path = save(tmp_path / "a.safetensors", {f"x.{leaf}": t for leaf, t in parts.items() if t is not None})
    with pytest.raises(UserError, match=f"^model.source: .*a.safetensors .*{message}"):
        quantized_weights(path, read_header(path), "model.source")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], "is cut short"),
        (lambda data: data + b"more", "header that does not describe its contents"),
        (
            lambda data: data.replace(b'"F16"', b'"F32"', 1).replace(b'"BF16"', b'"F32" ', 1),
            "does not describe",
        ),
    ],
)
def test_a_damaged_file_is_refused_before_the_scan(filled, damage, message):
    use(filled)
    path = filled.root / "models" / PLACES["transformer"]
    save(path, {name: tensor.half() for name, tensor in load_file(path).items()})
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(UserError, match=f"model.source: .*{message}"):
        filled.run()
    assert not filled.store.exists()


@pytest.mark.parametrize(
    ("name", "metadata"),
    [("flux1-Kontext-dev", None), ("edit", {"modelspec.architecture": "flux-1-kontext"})],
)
def test_kontext_is_named_and_refused(filled, name, metadata):
    use(filled)
    path = save(filled.root / f"{name}.safetensors", comfy_files.miniature_flux()["transformer"], metadata)
    with pytest.raises(UserError, match=r"FLUX\.1 Kontext"):
        filled.open(model={"source": path})
