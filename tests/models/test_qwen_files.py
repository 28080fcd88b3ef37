"""The families with a Qwen text encoder from ComfyUI's files, and at full size."""

import contextlib
import json
import re
import tomllib
from pathlib import Path

import pytest
import torch
from architectures import build
from comfy_files import FILES, original_denoiser, qwen_files, save, save_hollow, scaled_fp8
from diffusers.loaders import lora_conversion_utils as lora_converters
from full_size import full_size_family
from project import same
from safetensors.torch import load_file

from safelight.api.recipes.init import init
from safelight.configs import UserError
from safelight.models.families import FAMILIES
from safelight.models.sources import MINIATURES
from safelight.tasks.workers.process import WorkerProcess
from safelight.trainer.export.formats.lora import Kohya
from safelight.trainer.families import family_of
from safelight.trainer.methods import Trainable
from safelight.trainer.protocol.requests import DeviceInfo
from safelight.trainer.weights.reader import ComponentReader, empty_network

PARAMETERS = {  # in hundreds of millions
    "anima": {"transformer": 19.6, "vae": 1.3, "text_encoder": 6.0, "text_conditioner": 1.3},
    "krea2": {"transformer": 128.2, "vae": 1.3, "text_encoder": 40.2},
    "z-image": {"transformer": 61.5, "vae": 0.8, "text_encoder": 40.2},
    "flux3": {"transformer": 55.4, "vae": 0.8, "text_encoder": 40.2},
    "qwen-image": {"transformer": 71.2, "vae": 3.4, "text_encoder": 81.4},
}


def family_in(project, **model):
    session = project.open(model=model)
    return family_of(session.model, session.recipe, torch.device("cpu"))


def weights_of(family):
    loaded = family.load(family.model.components, torch.float32)
    return {f"{part}.{key}": t for part, network in loaded.items() for key, t in network.state_dict().items()}


@pytest.mark.parametrize("name", FILES)
def test_comfyuis_files_give_the_weights_of_the_folder(filled, name):
    folder = MINIATURES / name
    parts = {
        part: load_file(next((folder / part).glob("*.safetensors"))) for part in FAMILIES[name].components
    }
    config, expected = (
        json.loads((folder / "vae/config.json").read_text()),
        weights_of(family_in(filled, source=f"miniature:{name}")),
    )
    model = qwen_files(filled.root, name, parts, config, save) | {"configs": f"miniature:{name}"}
    assert same(weights_of(family_in(filled, **model)), expected)
    save(filled.root / "fp8.safetensors", scaled_fp8(load_file(model["source"]), "weight_scale"))
    for key, tensor in weights_of(family_in(filled, **model | {"source": "fp8.safetensors"})).items():
        assert (tensor - expected[key]).float().norm() <= 0.05 * tensor.float().norm()


@pytest.fixture
def full_size(filled, monkeypatch):
    def write(name):
        for part in FAMILIES[name].encoders:
            place = f"miniature:{name}", FAMILIES[name].tokenizer_subfolder(part)
            monkeypatch.setitem(FAMILIES[name].tokenizers, part, place)
        networks = {part: build(name, part, "meta") for part in FAMILIES[name].components}
        parts = {part: network.state_dict() for part, network in networks.items()}

        def hollow(path, tensors):
            return save_hollow(path, {key: tensor.shape for key, tensor in tensors.items()})

        return qwen_files(filled.root, name, parts, networks["vae"].config, hollow)

    return write


@pytest.mark.slow
@pytest.mark.parametrize("name", FILES)
def test_the_built_in_configs_fit_the_full_size_files(filled, full_size, name):
    model, counts = family_in(filled, **full_size(name)).model, {}
    for part in model.components:
        ComponentReader(network := empty_network(model, part), model, part)
        counts[part] = round(sum(p.numel() for p in network.parameters()) / 1e8, 1)
    assert counts == PARAMETERS[name]
    assert (model.resolution, model.is_distilled) == (1024, name in ("krea2", "z-image"))


@pytest.mark.slow
def test_init_finds_the_companions_and_gives_a_turbo_its_adapter(filled, full_size, monkeypatch):
    monkeypatch.setattr(WorkerProcess, "call", lambda *_: DeviceInfo("A GPU", 12, None))
    models = {name: full_size(name) for name in FILES}
    for name, model in models.items():
        with contextlib.chdir(filled.root):
            init("data", model["source"], filled.root / f"{name}.toml")
        recipe = tomllib.loads((filled.root / f"{name}.toml").read_text("utf-8"))
        found = [
            str(filled.root / path) for path in (*recipe["model"]["text_encoders"], recipe["model"]["vae"])
        ]
        assert found == [*model["text_encoders"], model["vae"]]
        assert recipe["model"].get("training_adapter", "") == FAMILIES[name].training_adapter
        assert recipe["train"].get("quantize") == {"anima": None, "krea2": "nf4", "qwen-image": "nf4"}.get(
            name, "float8"
        )
    with pytest.raises(UserError, match=r"is Qwen3 4B.* needs Qwen3-VL 4B"):
        family_in(filled, **models["krea2"] | {"text_encoders": models["z-image"]["text_encoders"]})
    with pytest.raises(UserError, match="latents of another shape"):
        family_in(filled, **models["z-image"] | {"vae": models["anima"]["vae"]})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "references", "layers"),
    [
        ("anima", 0, 28 * 10),
        ("krea2", 0, 264),
        ("z-image", 0, 30 * 7),
        ("flux3", 0, 38 * 6),
        ("flux3", 1, 43 * 6),
        ("qwen-image", 1, 32 * 7),
    ],
)
def test_every_exported_key_is_one_that_comfyui_and_diffusers_map(name, references, layers):
    family = full_size_family(name, torch.device("meta"), references, method={"kind": "lora"})
    network = build(name, "transformer", "meta")
    ours = dict(network.state_dict())
    with torch.device("meta"):
        weights = Trainable(family, {"transformer": network}).weights
    form = Kohya(family, {})
    form._cast = dict  # which looks at the values
    tensors = form.tensors(weights)
    assert len(tensors) == 2 * layers
    # ComfyUI takes `diffusion_model.` before any name of the model's file, and for some diffusers' names.
    prefix = "transformer." if name in ("z-image", "qwen-image") else "diffusion_model."
    known = ours if prefix == "transformer." else original_denoiser(name, ours)
    assert {re.sub(r"lora_[AB]\.", "", key) for key in tensors} <= {prefix + key for key in known}
    convert = getattr(lora_converters, f"_convert_non_diffusers_{name}_lora_to_diffusers", dict)
    assert convert(dict(tensors)).keys() == weights.keys()


def miniature_parts(name):
    folder = MINIATURES / name
    parts = {
        part: load_file(next((folder / part).glob("*.safetensors"))) for part in FAMILIES[name].components
    }
    return parts, json.loads((folder / "vae/config.json").read_text())


def miniature_files(project, name):
    return qwen_files(project.root, name, *miniature_parts(name), save) | {"configs": f"miniature:{name}"}


@pytest.mark.parametrize(
    ("vae", "text"), [("vae", "text_encoders"), ("first_stage_model", "cond_stage_model")]
)
def test_an_all_in_one_file_loads(filled, vae, text):
    files = miniature_files(filled, "anima")
    prefixes = {
        files["source"]: "model.diffusion_model.",
        files["vae"]: f"{vae}.",
        files["text_encoders"][0]: f"{text}.qwen3_06b.transformer.",
    }
    tensors = {
        prefix + name.removeprefix("net."): tensor
        for path, prefix in prefixes.items()
        for name, tensor in load_file(path).items()
    }
    whole = family_in(
        filled, source=save(filled.root / "all.safetensors", tensors), configs="miniature:anima"
    )
    assert same(weights_of(whole), weights_of(family_in(filled, **files)))


def test_known_spare_tensors_get_a_note_while_others_and_missing_weights_are_fatal(filled):
    filled.set(model=(files := miniature_files(filled, "krea2")))
    tensors, one = load_file(files["source"]), torch.ones(1)
    save(Path(files["source"]), tensors | dict.fromkeys(["last.up.weight", "model_sampling.sigmas"], one))
    assert (
        "also has last.up.weight, model_sampling.sigmas, which the model does not use"
        in filled.run("train").notes
    )
    save(Path(files["source"]), tensors | {"last.other.weight": one})
    with pytest.raises(UserError, match=r"also has last\.other\.weight"):
        filled.run()
    save(Path(files["source"]), {name: t for name, t in tensors.items() if name != "last.linear.weight"})
    with pytest.raises(UserError, match=r"lacks final_layer\.linear\.weight"):
        filled.run()


def test_a_z_image_of_another_kind_is_named(filled):
    files = miniature_files(filled, "z-image")
    save(Path(files["source"]), load_file(files["source"]) | {"siglip_embedder.0.weight": torch.ones(1)})
    with pytest.raises(UserError, match="is Z-Image Omni"):
        filled.open(model=files)


@pytest.mark.parametrize(
    ("stem", "distilled", "is_distilled", "told"),
    [
        ("my_mix", None, False, "If it comes from Turbo, set model.distilled = true"),
        ("my_mix", True, True, "my_mix.safetensors is distilled. Training undoes"),
        ("my_mix", False, False, None),
        ("turbo_mix", None, True, "taken as distilled unless model.distilled is false"),
        ("turbo_mix", False, False, None),
    ],
)
def test_the_recipe_overrides_the_guess_from_a_files_name(filled, stem, distilled, is_distilled, told):
    files = miniature_files(filled, "z-image")
    source = Path(files["source"]).rename(filled.root / f"{stem}.safetensors")
    notes = filled.run("train", model=files | {"source": str(source), "distilled": distilled}).notes
    assert filled.last.model.is_distilled == is_distilled
    assert told in notes if told else "distilled" not in notes


def test_flux3s_fused_projections_are_read_from_its_file_and_from_a_lora(filled):
    files = miniature_files(filled, "flux3")
    expected, tensors = weights_of(family_in(filled, **files)), load_file(files["source"])
    for key in [key for key in tensors if ".q_proj." in key]:
        parts = [tensors.pop(key.replace("q_proj", f"{letter}_proj")) for letter in "qkv"]
        tensors[key.replace("q_proj", "qkv")] = torch.cat(parts)
    save(Path(files["source"]), tensors)
    assert same(weights_of(family_in(filled, **files)), expected)
    halves = {"lora_A": torch.randn(2, 96), "lora_B": torch.randn(3 * 96, 2)}
    lora = {f"diffusion_model.single_blocks.1.qkv.{half}.weight": t for half, t in halves.items()}
    method = {"init": save(filled.root / "lora.safetensors", lora), "rank": 2}
    filled.run("train", model=files, method=method, train={"steps": 1, "learning_rate": 1e-30})
    found = filled.weights()["transformer.single_transformer_blocks.1.attn.to_k.lora_B.weight"]
    assert found.equal(halves["lora_B"][96:192])
