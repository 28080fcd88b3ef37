"""`train.quantize` and `cache.quantize_text`."""

import pytest
import torch
from quantization import block_cosine

from safelight.configs import UserError
from safelight.trainer.weights import quantized
from safelight.trainer.weights.quantized import BYTES, LAYERS, QuantizedLinear

ERRORS = {"float8": 0.04, "int8": 0.02, "nf4": 0.13}


def error(found, expected):
    return (found - expected).norm() / expected.norm()


@pytest.mark.parametrize(
    "backend", [None, pytest.param("aot_eager_decomp_partition", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("kind", LAYERS)
def test_a_layer_is_near_its_weights_and_keeps_no_wide_copy_for_the_backward_pass(kind, backend):
    torch.manual_seed(0)
    layer, inputs, kept = torch.nn.Linear(128, 32, bias=False), torch.randn(40, 128, requires_grad=True), []
    layer.weight.data *= (sizes := torch.logspace(-4, 4, 32))[
        :, None
    ]  # one scale for all would lose most rows
    narrow, gradient = LAYERS[kind](layer.requires_grad_(False)), torch.randn(40, 32) / sizes
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        outputs = (torch.compile(narrow, backend=backend) if backend else narrow)(inputs)
    assert sum(tensor.nbytes for tensor in kept) < 1.1 * BYTES[kind] * layer.weight.numel()
    assert error(outputs / sizes, layer(inputs) / sizes) < ERRORS[kind]
    assert error(torch.autograd.grad(outputs, inputs, gradient)[0], gradient @ layer.weight) < ERRORS[kind]


@pytest.mark.parametrize("shape", [(3, 128, 32), (40, 100, 30)], ids=["few rows", "odd sides"])
@pytest.mark.parametrize("kind", LAYERS)
def test_any_shape_and_a_row_of_zeros_will_do(kind, shape):
    torch.manual_seed(0)
    layer, inputs = (
        torch.nn.Linear(*shape[1:]).requires_grad_(False),
        torch.randn(shape[:2], requires_grad=True),
    )
    layer.weight[0] = 0
    outputs = LAYERS[kind](layer)(inputs)
    assert error(outputs, layer(inputs)) < ERRORS[kind]
    assert error(torch.autograd.grad(outputs.sum(), inputs)[0][0], layer.weight.sum(0)) < ERRORS[kind]


def test_int8_multiplies_integers_forward_and_backward(monkeypatch):
    products, multiply = [], torch._int_mm
    monkeypatch.setattr(torch, "_int_mm", lambda a, b: products.append((a.dtype, b.dtype)) or multiply(a, b))
    LAYERS["int8"](torch.nn.Linear(64, 32).requires_grad_(False))(
        torch.ones(20, 64, requires_grad=True)
    ).sum().backward()
    assert products == [(torch.int8, torch.int8)] * 2


@pytest.mark.slow
@pytest.mark.thorough
def test_int8_gives_a_full_width_block_the_gradients_of_bfloat16():
    assert block_cosine("sdxl", "int8") >= 0.99


def test_a_kernel_that_gives_wrong_products_is_refused_before_any_work(filled, monkeypatch):
    product = quantized._integer_product
    monkeypatch.setattr(quantized, "_integer_product", lambda inputs, codes: product(inputs, codes.flip(1)))
    with pytest.raises(UserError, match=r"train\.quantize: int8 does not work on this cpu device"):
        filled.run(train={"quantize": "int8"})
    assert not filled.packs("latents")


def test_both_spellings_of_float8_are_one_run(fake):
    fake.run(train={"float8": True})
    assert not fake.run(train={"quantize": "float8"}).having("ran")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "kind"),
    [
        pytest.param(
            model,
            kind,
            marks=[pytest.mark.thorough] * (f"{model} {kind}" not in "sdxl float8, flux nf4, krea2 int8"),
        )
        for model in ("sdxl", "flux", "anima", "krea2", "z-image")
        for kind in LAYERS
    ],
)
def test_it_trains_again_and_every_stage_gets_the_quantized_model(filled, model, kind, monkeypatch):
    filled.set(
        model={"source": f"miniature:{model}"},
        evaluate={"prompts": ["a star"]},
        cache={"quantize_text": False},
    )
    filled.run("train")
    losses, load, found = filled.metrics(), type(filled.family())._load, []

    def loading(self, name, *arguments):
        network = load(self, name, *arguments)
        if name == self.denoiser:
            found.append({type(layer) for layer in network.modules() if isinstance(layer, QuantizedLinear)})
        return network

    monkeypatch.setattr(type(filled.family()), "_load", loading)
    assert filled.run(train={"quantize": kind}).having("ran") == ["train", "evaluate", "export"]
    assert losses != filled.metrics() == pytest.approx(losses, rel=0.3)
    assert len(found) > 2
    assert all(kinds == {LAYERS[kind]} for kinds in found)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["flux", "krea2"])
def test_a_quantized_text_encoder_has_a_cache_of_its_own(filled, model):
    filled.set(model={"source": f"miniature:{model}"})
    filled.run("text")
    (plain,) = filled.batches(1)
    assert filled.run("text", train={"quantize": "nf4"}).having("ran") == ["text"]
    assert 0 < error(filled.batches(1)[0]["prompt_embeds"], plain["prompt_embeds"]) < 0.05
    assert not filled.run("text", cache={"quantize_text": True}).having("ran")
