import json
from pathlib import Path

import diffusers
import numpy as np
import pytest
import stock
import torch
from architectures import ARCHITECTURES, build
from PIL import Image
from project import daily, flip_byte, picture, same
from safetensors import safe_open
from safetensors.torch import load_file
from stock import drawn, samples

from safelight.configs import SafelightError, UserError
from safelight.models.files.headers import read_header
from safelight.trainer.export.formats import FORMATS, lora
from safelight.trainer.families import family_of
from safelight.trainer.methods import Trainable

TOKENS = [{"token": "<a>", "init": "star", "vectors": 2}]


@pytest.fixture
def drawing(filled):
    filled.set(
        evaluate={"prompts": ["a star"]}, train={"learning_rate": 0.02}, export={"precision": "float32"}
    )
    return filled


@pytest.mark.slow
@pytest.mark.parametrize("model", ["sd15", "sdxl"])
@pytest.mark.thorough
def test_each_lora_format_gives_the_trained_picture_with_no_key_unused(drawing, model):
    method = {"rank": 4, "alpha": 1, "conv": True, "text_encoders": True}
    exports = drawing.run(model={"source": f"miniature:{model}"}, method=method).exports
    base, tuned = samples(drawing)
    assert abs(base - drawn(stock.pipeline(model))).max() <= 1
    assert abs(base - tuned).max() > 20
    for path in exports.values():
        pipe = stock.load_lora(stock.pipeline(model), path)
        assert abs(drawn(pipe) - tuned).max() <= 1
        components = [part for part in pipe.components.values() if isinstance(part, torch.nn.Module)]
        loaded = [name for network in components for name in network.state_dict() if "lora_" in name]
        saved = [name for name in load_file(path) if name.endswith(".weight")]
        assert len(loaded) == len(drawing.weights()) == len(saved)


@pytest.mark.slow
def test_a_wrong_export_is_not_published(filled, monkeypatch):
    tensors = lora.Kohya.tensors
    monkeypatch.setattr(
        lora.Kohya,
        "tensors",
        lambda *args: {n: t * 2 if n.endswith("alpha") else t for n, t in tensors(*args).items()},
    )
    with pytest.raises(SafelightError, match=r"kohya export.*differs from the trained model"):
        filled.run()
    assert not (filled.root / "out").exists()


@pytest.mark.slow
@pytest.mark.thorough
def test_a_deleted_or_damaged_export_is_written_again(filled):
    kohya, own = map(Path, filled.run().exports.values())
    whole = kohya.read_bytes(), own.read_bytes()
    kohya.unlink()
    flip_byte(own)
    assert filled.plan().having("pending") == ["export"]
    assert filled.run().having("ran") == ["export"]
    assert (kohya.read_bytes(), own.read_bytes()) == whole


@pytest.mark.slow
@pytest.mark.thorough
def test_targets(filled):
    names = load_file(filled.run(method={"targets": ["to_q", "attn2.to_v"]}).exports["kohya"])
    assert {name.partition(".")[0][-10:] for name in names} == {"attn1_to_q", "attn2_to_q", "attn2_to_v"}
    with pytest.raises(UserError, match="no layer's name ends in to_z"):
        filled.run(method={"targets": ["to_z"]})


@pytest.mark.slow
@pytest.mark.parametrize("form", daily(["kohya", "diffusers"], "kohya"))
@pytest.mark.thorough
def test_a_lora_goes_on_from_a_file_of_another_rank_and_alpha(drawing, form):
    exports = drawing.run(method={"rank": 2, "alpha": 1, "text_encoders": True}).exports
    _, expected = samples(drawing)
    drawing.set(
        method={"init": exports[form], "rank": 4, "text_encoders": True}, train={"learning_rate": 1e-12}
    )
    with pytest.raises(UserError, match="would overwrite"):
        drawing.run()
    drawing.set(export={"to": "second"})
    drawing.run("evaluate")
    assert abs(samples(drawing)[1] - expected).max() <= 1
    with pytest.raises(UserError, match="would drop"):
        drawing.run(method={"text_encoders": False})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "shapes"), [("sd15", {"emb_params": (2, 64)}), ("sdxl", {"clip_l": (2, 32), "clip_g": (2, 48)})]
)
@pytest.mark.thorough
def test_embedding_files_bundles_and_starting_from_one(filled, model, shapes):
    tokens = [{"token": "<other>", "init": "red blue circle"}, *TOKENS]
    filled.set(model={"source": f"miniature:{model}"}, captions={"trigger": "<a> <other>"})
    pivotal = {"kind": "pivotal", "tokens": tokens}
    exports = filled.run(method=pivotal, export={"bundle_embeddings": True}).exports
    file = Path(exports["embedding"], "a.safetensors")
    vectors, bundled = load_file(file), load_file(exports["kohya"])
    assert {name: tuple(tensor.shape) for name, tensor in vectors.items()} == shapes
    for name, tensor in vectors.items():
        assert bundled[f"bundle_emb.a.{'string_to_param.*' if model == 'sd15' else name}"].equal(tensor)
    method = {"kind": "textual_inversion", "tokens": [{"token": "<a>", "file": str(file)}]}
    filled.run("train", method=method, train={"learning_rate": 1e-30}, export={"to": "second"})
    assert all(any(rows.equal(old) for old in vectors.values()) for rows in filled.weights().values())


@pytest.mark.slow
@pytest.mark.parametrize("model", ["sd15", "sdxl"])
@pytest.mark.thorough
def test_a_full_fine_tune_loads_from_its_folder_and_its_single_file(drawing, model):
    drawing.set(model={"source": f"miniature:{model}"}, method={"kind": "full", "text_encoders": True})
    exports = drawing.run(train={"learning_rate": 1e-3}).exports
    folder = diffusers.DiffusionPipeline.from_pretrained(exports["pipeline"])
    single = type(folder).from_single_file(exports["checkpoint"], config=exports["pipeline"])
    base, tuned = samples(drawing)
    assert abs(base - tuned).max() > 20
    assert abs(drawn(folder) - tuned).max() <= 1
    assert abs(drawn(single) - tuned).max() <= 1
    assert same(folder.vae.state_dict(), single.vae.state_dict())


@pytest.mark.slow
@pytest.mark.thorough
def test_a_second_lllite_gives_the_same_picture_from_the_file(drawing):
    drawing.add_controls()
    picture(7).save(drawing.root / "pose.png")
    prompts = [{"prompt": "a star", "control": "pose.png"}, "with one of the dataset's controls"]
    stages = drawing.run(method={"kind": "lllite"}, evaluate={"prompts": prompts}, train={"steps": 12})
    exports = stages.exports
    base, tuned = samples(drawing)
    pipe = stock.pipeline("sdxl")
    stock.attach_lllite(
        pipe.unet, exports["lllite"], torch.from_numpy(np.array(picture(7))).permute(2, 0, 1)[None] / 255
    )
    assert abs(base - tuned).max() > 20
    assert abs(drawn(pipe) - tuned).max() <= 1


@pytest.mark.slow
@pytest.mark.parametrize("kind", daily(["pivotal", "lllite", "full"], "lllite"))
@pytest.mark.thorough
def test_the_sample_command_draws_what_evaluate_drew(drawing, kind):
    prompt, extra = {"prompt": "a star"}, []
    if kind == "lllite":
        drawing.add_controls()
        prompt["control"], extra = "control/00.png", ["--control", "control/00.png"]
    elif kind == "pivotal":
        drawing.set(
            model={"source": "miniature:sd15"},
            method={"tokens": TOKENS},
            captions={"trigger": "<a>", "clip_skip": 2},
        )
        prompt["prompt"] = "a <a>"
    drawing.run(method={"kind": kind}, evaluate={"prompts": [prompt]}, train={"learning_rate": 2e-3})
    drawing.cli("sample", "recipe.toml", "--prompt", prompt["prompt"], "--out", "new/a.png", *extra)
    assert abs(np.array(Image.open(drawing.root / "new/a.png"), int) - samples(drawing)[1]).max() <= 1


@pytest.mark.slow
@pytest.mark.thorough
def test_metadata_tells_uis_the_base_model(filled):
    exports = filled.run(captions={"trigger": "sks"}).exports
    with safe_open(exports["kohya"], "pt") as file:
        expected = {
            "ss_base_model_version": "sdxl_base_v1-0",
            "ss_output_name": "test",
            "modelspec.architecture": "stable-diffusion-xl-v1-base/lora",
            "modelspec.trigger_phrase": "sks",
        }
        assert file.metadata().items() >= expected.items()
        assert str(filled.root) not in json.dumps(file.metadata())


def full_size(project, model, **method):
    """The family, and the method's weights, on the real architecture."""
    run = project.open(model={"source": f"miniature:{model}"}, method=method)
    networks = {name: build(model, name, "meta") for name in ARCHITECTURES[model]}
    components = dict(run.model.components)
    for name in components.keys() - set(run.model.family.encoders):
        components[name] = components[name].model_copy(update={"config": dict(networks[name].config)})
    family = family_of(
        run.model.model_copy(update={"components": components}), run.recipe, torch.device("cpu")
    )
    return family, networks, Trainable(family, networks).weights


def kohya_shapes(project, model, **method):
    family, _, weights = full_size(project, model, rank=4, text_encoders=True, **method)
    weights = {name: torch.zeros(weight.shape) for name, weight in weights.items()}
    return {
        name: tuple(tensor.shape) for name, tensor in FORMATS["kohya"](family, {}).tensors(weights).items()
    }


def count(shapes, prefix):
    return sum(name.startswith(prefix) and name.endswith(".alpha") for name in shapes)


def test_full_size_sd15_names_and_shapes(project):
    shapes = kohya_shapes(project, "sd15")
    assert (count(shapes, "lora_unet_"), count(shapes, "lora_te_"), len(shapes)) == (192, 72, 3 * 264)
    expected = {
        "lora_unet_down_blocks_0_attentions_0_proj_in.lora_down.weight": (4, 320, 1, 1),
        "lora_unet_down_blocks_0_attentions_0_proj_in.lora_up.weight": (320, 4, 1, 1),
        "lora_unet_mid_block_attentions_0_transformer_blocks_0_attn2_to_k.lora_down.weight": (4, 768),
        "lora_unet_up_blocks_3_attentions_2_transformer_blocks_0_ff_net_0_proj.lora_up.weight": (2560, 4),
        "lora_te_text_model_encoder_layers_11_mlp_fc2.lora_down.weight": (4, 3072),
        "lora_te_text_model_encoder_layers_0_self_attn_q_proj.alpha": (),
    }
    assert shapes.items() >= expected.items()


@pytest.mark.slow
def test_full_size_sdxl_names_and_shapes(project):
    shapes = kohya_shapes(project, "sdxl")
    prefixes = "lora_unet_", "lora_te1_text_model_", "lora_te2_text_model_"
    assert [count(shapes, prefix) for prefix in prefixes] == [722, 72, 192]
    blocks = {name.split("_1_proj_in")[0][10:] for name in shapes if "proj_in" in name}
    assert blocks == {
        "middle_block",
        *(f"input_blocks_{n}" for n in (4, 5, 7, 8)),
        *(f"output_blocks_{n}" for n in range(6)),
    }
    expected = {
        "lora_unet_input_blocks_4_1_proj_in.lora_down.weight": (4, 640),
        "lora_unet_middle_block_1_transformer_blocks_9_attn2_to_v.lora_down.weight": (4, 2048),
        "lora_unet_output_blocks_2_1_transformer_blocks_9_attn1_to_out_0.lora_up.weight": (1280, 4),
        "lora_te2_text_model_encoder_layers_31_mlp_fc1.lora_up.weight": (5120, 4),
        "lora_unet_input_blocks_1_0_in_layers_2.lora_down.weight": (4, 320, 3, 3),
        "lora_unet_input_blocks_3_0_op.lora_up.weight": (320, 4, 1, 1),
        "lora_unet_middle_block_2_emb_layers_1.lora_down.weight": (4, 1280),
        "lora_unet_output_blocks_5_2_conv.lora_down.weight": (4, 640, 3, 3),
        "lora_unet_output_blocks_8_0_skip_connection.lora_down.weight": (4, 640, 1, 1),
    }
    assert kohya_shapes(project, "sdxl", conv=True).items() >= expected.items()


def test_full_size_lllite_has_the_136_documented_modules(project):
    *_, weights = full_size(project, "sdxl", kind="lllite")
    expected = {}
    for block, layers, width in [
        ("input_blocks_4", 2, 640),
        ("input_blocks_5", 2, 640),
        ("input_blocks_7", 10, 1280),
        ("input_blocks_8", 10, 1280),
        ("middle_block", 10, 1280),
    ]:
        later = [(32, 16, 4, 4)] if width == 640 else [(16, 16, 4, 4), (32, 16, 2, 2)]
        convs = [(16, 3, 4, 4), *later]
        parts = {f"conditioning1.{2 * n}": shape for n, shape in enumerate(convs)}
        parts |= {"down.0": (64, width), "mid.0": (64, 96), "up.0": (width, 64)}
        names = "attn1_to_q", "attn1_to_k", "attn1_to_v", "attn2_to_q"
        stems = [f"lllite_unet_{block}_1_transformer_blocks_{k}_{n}" for k in range(layers) for n in names]
        for stem in stems:
            for part, shape in parts.items():
                expected |= {f"{stem}.{part}.weight": shape, f"{stem}.{part}.bias": shape[:1]}
    assert len({name.partition(".")[0] for name in weights}) == 136
    assert {name: tuple(weight.shape) for name, weight in weights.items()} == expected


@pytest.mark.parametrize("model", ["sd15", "sdxl"])
def test_full_size_single_files_convert_back_through_diffusers(project, model):
    from diffusers.loaders import single_file_utils as theirs

    family, components, _ = full_size(project, model, kind="full")
    tensors = family.single_file_tensors(components)
    for name, convert in (
        ("unet", theirs.convert_ldm_unet_checkpoint),
        ("vae", theirs.convert_ldm_vae_checkpoint),
    ):
        back = convert(dict(tensors), components[name].config)
        assert {key: t.shape for key, t in back.items()} == {
            key: t.shape for key, t in components[name].state_dict().items()
        }


@pytest.mark.slow
@pytest.mark.thorough
def test_a_file_that_was_in_the_way_is_kept(filled):
    (filled.root / "out").mkdir()
    (filled.root / "out/test.safetensors").write_text("from another trainer")
    filled.run(export={"formats": ["kohya"]})
    filled.run(export={"formats": ["kohya"], "precision": "float32"})
    assert [path.read_text() for path in (filled.root / "out").glob("*.replaced-*")] == [
        "from another trainer"
    ]


@pytest.mark.parametrize(
    ("model", "path", "name", "module"),
    [
        ("anima", "transformer_blocks.0.attn2.to_out.0", "blocks_0_cross_attn_output_proj", "lora_anima"),
        ("krea2", "transformer_blocks.0.attn.to_q", "blocks_0_attn_wq", "lora_krea2"),
        ("z-image", "layers.0.attention.to_k", "layers_0_attention_to_k", "lora_zimage"),
    ],
)
def test_the_sd_scripts_file_has_that_tools_keys_and_alone_names_its_module(
    filled, model, path, name, module
):
    filled.set(model={"source": f"miniature:{model}"}, method={"rank": 4, "alpha": 2})
    exports = filled.run(export={"formats": ["kohya", "sd-scripts"], "precision": "float32"}).exports
    tensors, weights = load_file(exports["sd-scripts"]), filled.weights()
    assert 2 * len(tensors) == 3 * len(weights)
    assert tensors[f"lora_unet_{name}.lora_up.weight"].equal(weights[f"transformer.{path}.lora_B.weight"])
    assert tensors[f"lora_unet_{name}.alpha"] == 2
    assert read_header(exports["sd-scripts"]).metadata["ss_network_module"] == f"networks.{module}"
    assert "ss_network_module" not in read_header(exports["kohya"]).metadata


def test_a_family_whose_kohya_file_is_sd_scripts_own_has_no_second_one(filled):
    with pytest.raises(UserError, match="sd-scripts reads SDXL's kohya file"):
        filled.open(export={"formats": ["sd-scripts"]})
