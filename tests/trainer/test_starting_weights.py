"""Other trainers' files as a start: what stock diffusers applies is what training starts from."""

import json

import pytest
import stock
import torch
from project import daily
from safetensors.torch import load_file, save_file

from safelight.configs import UserError
from safelight.trainer.methods.lora import adapted_layers
from safelight.trainer.weights.reader import empty_network

ATTENTION = "mid_block.attentions.0.transformer_blocks.0.attn1"
UNET = {
    f"{ATTENTION}.to_q": (2, 64, 64),
    f"{ATTENTION}.to_k": (4, 64, 64),
    f"{ATTENTION}.to_out.0": (4, 64, 64),
}
FLUX = {
    "transformer_blocks.0.attn.to_q": (4, 128, 128),
    "transformer_blocks.0.norm1.linear": (2, 768, 128),
    "single_transformer_blocks.0.norm.linear": (4, 384, 128),
}
HEADER = {"r": 4, "lora_alpha": 2, "rank_pattern": {"to_q": 2}, "alpha_pattern": {f"{ATTENTION}.to_k": 16}}
HEADER["target_modules"] = list(UNET)


def processor(path):
    return "unet." + path.replace("to_", "processor.to_").removesuffix(".0") + "_lora"


def kohya(path):
    return f"lora_unet_{path}".replace(".", "_")


# The model, its layers, a layer's name, the two ends, whether alphas lie beside them, and the header.
FILES = {
    "diffusers' scripts": ("sdxl", UNET, "unet.{}".format, ("lora.down", "lora.up"), False, None),
    "attention processors": ("sd15", UNET, processor, ("down", "up"), False, None),
    "alphas in tensors": ("sd15", UNET, kohya, ("lora_down", "lora_up"), True, None),
    "alphas in the header": ("sd15", UNET, "unet.{}".format, ("lora_A", "lora_B"), False, HEADER),
    "modulation": ("flux", FLUX, "transformer.{}".format, ("lora_A", "lora_B"), False, None),
}


def changes(network):
    layers = adapted_layers(network)
    found = {path: layer.get_delta_weight(next(iter(layer.lora_A))) for path, layer in layers}
    return {path: change for path, change in found.items() if change.abs().max() > 1e-6}


@pytest.mark.slow
@pytest.mark.parametrize("name", daily(FILES, "alphas in the header", "modulation"))
@pytest.mark.thorough
def test_each_layer_starts_as_other_programs_apply_it(filled, name):
    model, layers, stem, (down, up), has_alphas, header = FILES[name]
    torch.manual_seed(0)
    tensors = {}
    for index, (path, (rank, outputs, inputs)) in enumerate(layers.items()):
        tensors[f"{stem(path)}.{down}.weight"] = 0.1 * torch.randn(rank, inputs)
        tensors[f"{stem(path)}.{up}.weight"] = 0.1 * torch.randn(outputs, rank)
        tensors |= {f"{stem(path)}.alpha": torch.tensor(index + 1.0)} if has_alphas else {}
    metadata = header and {"lora_adapter_metadata": json.dumps({f"unet.{k}": v for k, v in header.items()})}
    save_file(tensors, file := filled.root / "start.safetensors", metadata)
    filled.set(model={"source": f"miniature:{model}"}, method={"init": file.name, "rank": 8, "alpha": 3})
    exports = filled.run(train={"steps": 1, "learning_rate": 1e-12}, export={"precision": "float32"}).exports
    pipes = (stock.load_lora(stock.pipeline(model), each) for each in (file, exports["diffusers"]))
    theirs, ours = (changes(pipe.transformer if model == "flux" else pipe.unet) for pipe in pipes)
    assert theirs.keys() == layers.keys()
    if has_alphas:  # diffusers drops the alphas that differ by layer, and ComfyUI applies them
        for path, (rank, _, _) in layers.items():
            product = tensors[f"{stem(path)}.{up}.weight"] @ tensors[f"{stem(path)}.{down}.weight"]
            theirs[path] = tensors[f"{stem(path)}.alpha"] / rank * product
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize(
    ("end", "kind"),
    [("dora_scale", "DoRA"), ("lokr_w1", "LoKr"), ("hada_w1_a", "LoHa"), ("x", "holds no LoRA")],
)
def test_another_kind_of_adapter_is_named_before_any_work(fake, end, kind):
    names = [end, "lora_down.weight"] if kind == "DoRA" else [end]
    save_file({f"lora_unet_a.{name}": torch.zeros(1, 1) for name in names}, fake.root / "a.safetensors")
    with pytest.raises(UserError, match=f"method.init: .*{kind}"):
        fake.plan(method={"init": "a.safetensors"})


def test_an_sdxl_embedding_is_known_by_its_widths(filled):
    vectors = {"a_big": torch.rand(2, 48), "b_small": torch.rand(2, 32)}
    save_file(vectors, filled.root / "e.safetensors")
    method = {"kind": "textual_inversion", "tokens": [{"token": "<a>", "file": "e.safetensors"}]}
    filled.run(
        "train", method=method, captions={"trigger": "<a>"}, train={"steps": 1, "learning_rate": 1e-30}
    )
    assert filled.weights()["embeddings.text_encoder"].equal(vectors["b_small"])
    assert filled.weights()["embeddings.text_encoder_2"].equal(vectors["a_big"])


def saved_lora(project, layers):
    """`layers` has each one's outputs and inputs, by its name in the file. Returns what each adds."""
    generator, tensors, expected = torch.Generator().manual_seed(0), {}, {}
    for name, (outputs, inputs) in layers.items():
        up, down = (0.1 * torch.randn(shape, generator=generator) for shape in ((outputs, 2), (2, inputs)))
        tensors |= {f"{name}.lora_A.weight": down, f"{name}.lora_B.weight": up}
        expected[name] = up @ down
    save_file(tensors, project.root / "start.safetensors")
    project.set(method={"init": "start.safetensors", "rank": 2})
    return expected


def shape_of(project, path):
    project.run("text")
    family = project.family()
    return empty_network(family.model, family.denoiser).get_submodule(path).weight.shape


@pytest.mark.parametrize(
    ("model", "name", "path"),
    [
        (
            "z-image",
            "diffusion_model.layers.0.adaLN_modulation.0",
            "layers.0.adaLN_modulation.0",
        ),  # ai-toolkit
        ("z-image", "lora_unet_layers_0_attention_to_q", "layers.0.attention.to_q"),  # musubi-tuner
        # OneTrainer's ORIGINAL_LORA and COMFY_LORA
        ("z-image", "layers.0.attention.out", "layers.0.attention.to_out.0"),
        ("anima", "net.blocks.0.mlp.layer1", "transformer_blocks.0.ff.net.0.proj"),
        ("krea2", "blocks.0.attn.wq", "transformer_blocks.0.attn.to_q"),
        ("flux", "double_blocks.0.img_mlp.0", "transformer_blocks.0.ff.net.0.proj"),
        ("flux", "diffusion_model.single_blocks.0.linear2", "single_transformer_blocks.0.proj_out"),
        ("sdxl", "middle_block.1.transformer_blocks.0.attn1.to_q", f"{ATTENTION}.to_q"),
    ],
)
def test_other_trainers_names_reach_their_layers(filled, model, name, path):
    filled.set(model={"source": f"miniature:{model}"})
    expected = saved_lora(filled, {name: shape_of(filled, path)})
    filled.run("text")
    train_step, _ = filled.train_step()
    train_step.start(None)
    found = changes(train_step.model.denoiser)
    assert list(found) == [path] and torch.allclose(found[path], expected[name], atol=1e-6)
    if "adaLN" in name:
        assert f"transformer.{path}.lora_A.weight" in load_file(filled.run().exports["kohya"])


def test_layers_of_animas_conditioner_are_named_and_a_misfit_is_refused_before_any_encoding(filled):
    filled.set(model={"source": "miniature:anima"})
    own = {"diffusion_model.blocks.0.mlp.layer1": shape_of(filled, "transformer_blocks.0.ff.net.0.proj")}
    saved_lora(filled, own | {"diffusion_model.llm_adapter.blocks.0.self_attn.q_proj": (8, 8)})
    assert "also changes diffusion_model.llm_adapter.blocks.0.self_attn.q_proj" in filled.run("train").notes
    saved_lora(filled, own | {"diffusion_model.blocks.99.mlp.layer1": (8, 8)})
    with pytest.raises(UserError, match=r"blocks\.99.*This Anima has no such layers"):
        filled.run(store="other")
    assert not list(filled.root.glob("other/packs/*"))
