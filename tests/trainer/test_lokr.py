"""A LoKr changes a layer by a Kronecker product, which it never builds, and its file says the same."""

import pytest
import stock
import torch
from project import daily, same
from safetensors.torch import load_file, save_file
from torch import nn

from safelight.configs import SafelightError, UserError
from safelight.trainer.export.formats.lokr import LoKrFormat
from safelight.trainer.methods.lokr import LoKrLayer, factorization

NAMES = {
    "flux": "transformer.transformer_blocks.0.attn.to_q",
    "sd15": "lora_unet_mid_block_attentions_0_proj_in",
    "sdxl": "lora_unet_middle_block_1_transformer_blocks_0_attn1_to_q",
    "anima": "diffusion_model.blocks.0.self_attn.q_proj",
    "krea2": "diffusion_model.blocks.0.attn.wq",
    "z-image": "transformer.layers.0.attention.to_q",
    "flux3": "diffusion_model.single_blocks.0.q_proj",
    "qwen-image": "transformer.transformer_blocks.0.img_mlp.gate_layer",
}
QUERY = "transformer.transformer_blocks.0.attn.to_q"


@pytest.fixture
def lokr(filled):
    filled.set(model={"source": "miniature:flux"}, method={"kind": "lokr"}, export={"precision": "float32"})
    return filled


def test_the_small_factor_is_the_largest_divisor_within_the_limit():
    cases = {(1280, 8): (8, 160), (1280, 1024): (32, 40), (768, 7): (6, 128), (13, 8): (1, 13)}
    assert {given: factorization(*given) for given in cases} == cases


@pytest.mark.parametrize(
    ("base", "shape"),
    [(nn.Linear(24, 96), (2, 5, 24)), (nn.Linear(96, 20), (3, 96)), (nn.Conv2d(24, 16, 1), (1, 24, 3, 5))],
    ids=["widening", "narrowing", "convolution"],
)
def test_outputs_and_gradients_are_those_of_the_dense_change(base, shape):
    torch.manual_seed(0)
    layer, inputs = LoKrLayer(base, 4), torch.randn(shape, requires_grad=True)
    assert layer(inputs).equal(base(inputs))
    nn.init.normal_(layer.lokr_w2)
    layer.strength, leaves = 0.5, [inputs, layer.lokr_w1, layer.lokr_w2]
    weight = base.weight + 0.5 * torch.kron(layer.lokr_w1, layer.lokr_w2).view_as(base.weight)
    found, dense = layer(inputs), torch.func.functional_call(base, {"weight": weight}, inputs)
    torch.testing.assert_close(found, dense, check_stride=True)
    gradients = (torch.autograd.grad(outputs.square().mean(), leaves) for outputs in (found, dense))
    torch.testing.assert_close(*gradients)


@pytest.mark.slow
@pytest.mark.parametrize("model", daily(NAMES, "flux"))
def test_each_family_has_a_file_and_snapshots_with_whole_factors_and_no_alpha(lokr, model):
    stages = lokr.run(model={"source": f"miniature:{model}"}, export={"snapshots": True})
    tensors = load_file(stages.exports["kohya"])
    assert {name.rpartition(".")[2] for name in tensors} == {"lokr_w1", "lokr_w2"}
    assert len(tensors) == len(lokr.weights())
    assert tensors[f"{NAMES[model]}.lokr_w1"].shape == (8, 8)
    assert tensors[f"{NAMES[model]}.lokr_w2"].any()
    assert same(tensors, load_file(lokr.root / "out/snapshots/test-000002.safetensors"))


@pytest.mark.slow
def test_a_file_with_one_transposed_factor_is_not_published(lokr, monkeypatch):
    write, name = LoKrFormat.write, f"{QUERY}.lokr_w1"
    monkeypatch.setattr(LoKrFormat, "write", lambda self, w, to: write(self, w | {name: w[name].T}, to))
    with pytest.raises(SafelightError, match=r"differs from the trained model in .*to_q"):
        lokr.run()
    assert not (lokr.root / "out").exists()


@pytest.mark.slow
@pytest.mark.thorough
def test_stock_diffusers_draws_the_trained_picture_from_z_images_file(lokr):
    lokr.set(model={"source": "miniature:z-image"}, train={"learning_rate": 0.05})
    file = lokr.run(evaluate={"prompts": ["a star"]}).exports["kohya"]
    base, tuned = stock.samples(lokr)
    assert abs(base - tuned).max() > 20
    assert abs(stock.drawn(stock.load_lora(stock.pipeline("z-image"), file)) - tuned).max() <= 1


def start_from(project, tensors, stem=QUERY, **method):
    save_file({f"{stem}.{name}": t for name, t in tensors.items()}, project.root / "a.safetensors")
    method = {"init": "a.safetensors", **method}
    project.run("train", method=method, train={"steps": 1, "learning_rate": 1e-12})
    return torch.kron(*(project.weights()[f"{QUERY}.lokr_w{n}"] for n in (1, 2)))


@pytest.mark.slow
def test_alpha_scales_a_starting_file_only_if_a_factor_has_a_rank(lokr):
    small, a, b, alpha = torch.randn(8, 8), torch.randn(16, 4), torch.randn(4, 16), torch.tensor(2.0)
    found = start_from(lokr, {"lokr_w1": small, "lokr_w2": a @ b, "alpha": alpha})
    torch.testing.assert_close(found, torch.kron(small, a @ b))
    found = start_from(lokr, {"lokr_w1": small, "lokr_w2_a": a, "lokr_w2_b": b, "alpha": alpha})
    torch.testing.assert_close(found, 2 / 4 * torch.kron(small, a @ b))
    with pytest.raises(UserError, match=r"Set method\.factor to that of the file: 4"):
        start_from(lokr, {"lokr_w1": torch.ones(4, 4), "lokr_w2": torch.ones(32, 32)})
    with pytest.raises(UserError, match="one LoKr for the fused layer"):
        fused = {"lokr_w1": small, "lokr_w2": torch.ones(48, 16)}
        start_from(lokr, fused, "lora_unet_double_blocks_0_img_attn_qkv")


def test_a_lora_as_a_start_is_named_before_any_work(fake):
    save_file({"a.lora_down.weight": torch.zeros(1, 1)}, fake.root / "a.safetensors")
    with pytest.raises(UserError, match=r'is a LoRA\. Set method\.kind = "lora"'):
        fake.plan(method={"kind": "lokr", "init": "a.safetensors"})
