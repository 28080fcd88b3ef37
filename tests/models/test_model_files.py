"""A model from separate files, and the kinds of file that are refused."""

import json
import shutil
import sys
import tomllib

import comfy_files
import diffusers
import pytest
import torch
from architectures import build
from comfy_files import PLACES, model_table, save, scaled_fp8
from diffusers.loaders.single_file_utils import convert_flux_transformer_checkpoint_to_diffusers
from project import same
from safetensors.torch import load_file

from safelight.api.recipes.init import init
from safelight.configs import UserError
from safelight.models.families import FAMILIES, flux
from safelight.models.sources import MINIATURES
from safelight.tasks.workers.process import WorkerProcess
from safelight.trainer.export.verify import cached_input
from safelight.trainer.families import family_of
from safelight.trainer.protocol.requests import DeviceInfo
from safelight.trainer.weights.original_names import vae_tensors
from safelight.trainer.weights.reader import ComponentReader, empty_network


def use_flux_files(project, tensors):
    paths = {part: save(project.root / "models" / PLACES[part], tensors[part]) for part in PLACES}
    project.set(model={**model_table(paths), "configs": "miniature:flux"})


def family_in(project):
    run = project.open()
    return family_of(run.model, run.recipe, torch.device("cpu"))


@torch.no_grad()
def prediction(project):
    project.run("text")
    context, family = project.context(), family_in(project)
    return family.prediction(family.load([family.denoiser], torch.float32), cached_input(context, family))


def test_the_original_flux_names_are_those_that_diffusers_converts():
    with torch.device("meta"):
        network = diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=1, guidance_embeds=True)
    tensors = {name: torch.rand(len(tensor)) for name, tensor in network.state_dict().items()}
    back = convert_flux_transformer_checkpoint_to_diffusers(comfy_files.original_flux_names(tensors))
    assert same(tensors, back)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["four files", "one file"])
@pytest.mark.thorough
def test_flux_trains_from_files_as_from_its_folder(filled, form):
    filled.run("train", model={"source": "miniature:flux"})
    expected, tensors = filled.weights(), comfy_files.miniature_flux()
    if form == "four files":
        use_flux_files(filled, tensors)
    else:
        prefixes = FAMILIES["flux"].prefixes
        whole = {prefixes[part] + name: t for part in tensors for name, t in tensors[part].items()}
        filled.set(
            model={"source": save(filled.root / "all.safetensors", whole), "configs": "miniature:flux"}
        )
    assert filled.run(store="second", evaluate={"prompts": ["a star"]}).exports
    assert same(expected, filled.weights())


@pytest.mark.parametrize("scale_name", ["scale_weight", "weight_scale"])
def test_scaled_fp8_files_predict_what_their_values_would_in_float32(filled, scale_name):
    tensors = comfy_files.miniature_flux()
    use_flux_files(filled, tensors)
    exact = prediction(filled)
    small = {part: scaled_fp8(tensors[part], scale_name) for part in ("transformer", "text_encoder_2")}
    use_flux_files(filled, tensors | small)
    found = prediction(filled)
    widened = {
        part: {
            n: file[n].float() * file.get(f"{n.rpartition('.')[0]}.{scale_name}", 1) ** (t.ndim - 1)
            for n, t in tensors[part].items()
        }
        for part, file in small.items()
    }
    use_flux_files(filled, tensors | widened)
    assert found.equal(prediction(filled))
    assert 0 < (found - exact).norm() / exact.norm() < 2**-4  # half a step of e4m3


@pytest.fixture
def sdxl_file(filled):
    """The miniature's tensors, as a single file has them."""
    family = family_in(filled)
    return family.single_file_tensors(family.load(family.model.components, torch.float16))


def use_sdxl_file(project, tensors):
    project.set(model={"source": save(project.root / "a.safetensors", tensors), "configs": "miniature:sdxl"})


def test_a_unet_alone_takes_its_companions_and_names_those_it_lacks(filled, sdxl_file):
    expected, prefix = prediction(filled), "model.diffusion_model."
    use_sdxl_file(filled, {n.removeprefix(prefix): t for n, t in sdxl_file.items() if n.startswith(prefix)})
    with pytest.raises(
        UserError, match=r"only a part of SDXL; list .* in model.text_encoders, and name a VAE"
    ):
        filled.open()
    parts = "vae", "text_encoder", "text_encoder_2"
    vae, *encoders = (str(next((MINIATURES / "sdxl" / part).glob("*.safetensors"))) for part in parts)
    filled.set(model={"text_encoders": encoders, "vae": vae})
    assert prediction(filled).equal(expected)
    for wrong, message in (([encoders[0], encoders[0]], "two of the files"), ([vae], "not a whole CLIP")):
        with pytest.raises(UserError, match=f"model.text_encoders: .*{message}"):
            filled.open(model={"text_encoders": wrong})


def test_sdxls_text_projection_is_read_under_both_its_names(filled, sdxl_file):
    expected, name = prediction(filled), "conditioner.embedders.1.model.text_projection"
    sdxl_file[f"{name}.weight"] = sdxl_file.pop(name).T
    use_sdxl_file(filled, sdxl_file)
    assert prediction(filled).equal(expected)


@pytest.mark.parametrize(("mark", "name"), [("edm_mean", "Playground"), ("edm_vpred.sigma_max", "CosXL")])
def test_an_edm_model_is_refused(filled, sdxl_file, mark, name):
    use_sdxl_file(filled, sdxl_file | {mark: torch.ones(1)})
    with pytest.raises(UserError, match=f"EDM noise schedule, like {name}"):
        filled.open()


def test_another_familys_vae_is_refused_by_its_name_its_config_or_its_weights(filled):
    folder = shutil.copytree(MINIATURES / "sdxl/vae", filled.root / "vae")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"scaling_factor": 0.18215}))
    own = load_file(folder / "diffusion_pytorch_model.safetensors")
    torch.manual_seed(0)
    for vae, message in {
        str(folder): "is a VAE for SD1",
        save(filled.root / "vae-ft-mse-840000-ema-pruned.safetensors", own): "is a VAE for SD1",
        save(filled.root / "b.safetensors", {n: torch.randn_like(t) for n, t in own.items()}): "unrelated",
    }.items():
        with pytest.raises(UserError, match=f"model.vae: .*{message}"):
            filled.open(model={"vae": vae})


def described(**description):
    return torch.tensor(list(json.dumps(description).encode()), dtype=torch.uint8)


LAYER = "double_blocks.0.img_attn.proj"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{LAYER}.weight.quant_state.bitsandbytes__nf4": torch.ones(1)}, "bitsandbytes NF4"),
        ({f"{LAYER}.weight_scale_2": torch.ones(1)}, "NVFP4"),
        ({f"{LAYER}.wscales": torch.ones(1)}, "Nunchaku"),
        ({f"{LAYER}.weight": torch.ones(128, 128, dtype=torch.int8)}, r"integers \(I8\)"),
        ({f"{LAYER}.weight_scale": torch.ones(128, 4, dtype=torch.uint8)}, "MXFP8"),
        ({f"{LAYER}.weight_scale": torch.ones(2, 2)}, "block-scaled"),
        ({f"{LAYER}.comfy_quant": described(format="int8_tensorwise")}, "int8_tensorwise"),
        ({f"{LAYER}.comfy_quant": described(format="float8_e4m3fn", convrot=True)}, "with ConvRot"),
        ({"distilled_guidance_layer.in_proj.weight": torch.ones(1)}, "is Chroma"),
        ({"controlnet_blocks.0.weight": torch.ones(1)}, "is a ControlNet"),
        ({"img_in.weight": torch.ones(128, 96)}, "FLUX Fill"),
        ({"ip_adapter.weight": torch.ones(1)}, "also has ip_adapter.weight"),
    ],
)
def test_a_kind_that_cannot_be_read_is_named_before_anything_is_encoded(filled, changes, message):
    tensors = comfy_files.miniature_flux()
    use_flux_files(filled, tensors | {"transformer": tensors["transformer"] | changes})
    with pytest.raises(UserError, match=message):
        filled.run()
    assert not filled.packs("latents")


def test_a_gguf_file_and_a_companion_in_the_denoisers_place_are_named(filled):
    use_flux_files(filled, comfy_files.miniature_flux())
    (filled.root / "q8.gguf").write_bytes(b"GGUF\3\0\0\0" + bytes(99))
    for changes, message in (
        ({"source": "q8.gguf"}, "model.source: .* is a GGUF file"),
        ({"text_encoders": ["q8.gguf"]}, "model.text_encoders: .* is a GGUF file"),
        ({"source": f"models/{PLACES['vae']}"}, "is a VAE. Name it in model.vae"),
        ({"source": f"models/{PLACES['text_encoder_2']}"}, "is a text encoder"),
    ):
        with pytest.raises(UserError, match=message):
            filled.open(model=changes)


@pytest.fixture
def full_size(filled, monkeypatch):
    """A ComfyUI folder with FLUX.1 dev's shapes. The tokenizers are the miniature's."""
    if sys.platform == "win32":
        pytest.skip("needs sparse files")
    tensors = {part: build("flux", part, "meta").state_dict() for part in PLACES}
    tensors["transformer"] = comfy_files.original_flux_names(tensors["transformer"])
    vae = {n: t for n, t in tensors["vae"].items() if "quant_conv" not in n}
    tensors["vae"] = vae_tensors(vae, build("flux", "vae", "meta").config)
    for part, subfolder in (("text_encoder", "tokenizer"), ("text_encoder_2", "tokenizer_2")):
        monkeypatch.setitem(flux.FluxSpec.tokenizers, part, ("miniature:flux", subfolder))
    shapes = {part: {name: t.shape for name, t in tensors[part].items()} for part in PLACES}
    models = filled.root / "ComfyUI/models"
    return {part: comfy_files.save_hollow(models / PLACES[part], shapes[part]) for part in PLACES}, shapes


def test_the_built_in_configs_fit_the_full_size_files(filled, full_size):
    filled.set(model=model_table(full_size[0]))
    family, counts = family_in(filled), {}
    for part in family.model.components:
        network = empty_network(family.model, part)
        ComponentReader(network, family.model, part)
        counts[part] = sum(p.numel() for name, p in network.named_parameters() if "embed_tokens" not in name)
    assert counts == {
        "transformer": 11_901_408_320,
        "vae": 83_819_683,
        "text_encoder": 123_060_480,
        "text_encoder_2": 4_762_310_656,
    }
    assert (family.model.takes_guidance, family.model.distillation_warning) == (True, None)


def test_init_finds_the_companions_and_passes_over_what_does_not_fit(filled, full_size, monkeypatch):
    monkeypatch.setattr(WorkerProcess, "call", lambda *_: DeviceInfo("A GPU", 24, None))
    monkeypatch.chdir(filled.root)
    (paths, shapes), models = full_size, filled.root / "ComfyUI/models"
    umt5 = shapes["text_encoder_2"] | {"shared.weight": (256384, 4096)}
    comfy_files.save_hollow(models / "text_encoders/umt5_xxl.safetensors", umt5)
    comfy_files.save_hollow(models / "vae/sd3_vae.safetensors", shapes["vae"])
    (models / "text_encoders/broken.safetensors").write_text("<html>")
    init("data", paths["transformer"], filled.root / "a.toml")
    near = {part: f"ComfyUI/models/{place}" for part, place in PLACES.items()}
    expected = model_table(near) | {"text_encoders": [near["text_encoder"], near["text_encoder_2"]]}
    assert tomllib.loads((filled.root / "a.toml").read_text())["model"] == expected
    (filled.root / near["text_encoder_2"]).unlink()
    with pytest.raises(UserError, match=r"list T5-XXL in model.text_encoders.*--text-encoder"):
        init("data", paths["transformer"], filled.root / "b.toml")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "warns"), [("sdxl_Lightning_4step", True), ("hyperrealism", False)])
def test_a_distilled_model_gets_a_warning(filled, name, warns):
    filled.own_model().rename(filled.root / name)
    assert ("Training undoes a distillation" in filled.run("train", model={"source": name}).notes) == warns
