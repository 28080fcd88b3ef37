"""`train.quantize` and `cache.quantize_text`."""

import pytest
import torch
from quantized_blocks import block_cosine

from safelight.configs import UserError
from safelight.trainer.sizing import QUANTIZED_BYTES
from safelight.trainer.weights import quantized
from safelight.trainer.weights.quantized import LAYERS, QuantizedLinear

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
    column_scales = 4 * 128 if kind == "int8" else 0
    assert (
        sum(tensor.nbytes for tensor in kept) - column_scales
        < 1.1 * QUANTIZED_BYTES[kind] * layer.weight.numel()
    )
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


def beside_outliers(kind, size, place):
    """The error of the ordinary channels' products, forward and backward, against the unquantized layer."""
    generator = torch.Generator().manual_seed(0)
    weight, inputs, gradient = (
        torch.randn(s, generator=generator) for s in ((512, 768), (96, 768), (96, 512))
    )
    channels = [3, 100, 101, 400]
    if place == "activations":  # they meet zeros, or their own product would hide the others'
        weight[:, channels], weight[channels] = 0, 0
        inputs[:, channels], gradient[:, channels] = size * inputs[:, channels], size
    else:
        weight[:, channels] *= size
        inputs[:, channels] = 0
    layer = torch.nn.Linear(768, 512, bias=False).requires_grad_(False)
    layer.weight.copy_(weight)
    outputs = LAYERS[kind](layer)(inputs.requires_grad_())
    others = [channel for channel in range(768) if channel not in channels]
    backward = torch.autograd.grad(outputs, inputs, gradient)[0]
    return error(outputs, layer(inputs)), error(backward[:, others], (gradient @ weight)[:, others])


@pytest.mark.parametrize("place", ["activations", "weights"])
@pytest.mark.parametrize("size", [30, 100, 300])
def test_int8_bears_outliers_about_as_float8_does(size, place):
    found, float8 = (beside_outliers(kind, size, place) for kind in ("int8", "float8"))
    assert all(own <= 2 * theirs < 0.06 for own, theirs in zip(found, float8, strict=True))


@pytest.mark.parametrize("rows", [4, 64])
def test_int8_does_not_overflow_float16_where_outliers_meet(rows):
    generator, layer = torch.Generator().manual_seed(0), torch.nn.Linear(512, 256, bias=False)
    weight, inputs = (
        0.02 * torch.randn(256, 512, generator=generator),
        torch.randn(rows, 512, generator=generator),
    )
    weight[:, :4] *= 300
    inputs[:, :4] *= 300
    layer.weight.data, wanted = weight.half(), inputs @ weight.T
    assert (quantized.Int8Linear(layer)(inputs.half()) - wanted).norm() < 0.02 * wanted.norm()


def test_int8_that_rounds_its_outliers_is_refused_by_the_kernel_check(monkeypatch):
    monkeypatch.setattr(quantized, "_OUTLIER_CHANNELS", 0)
    assert quantized.kernel_fault("int8", torch.device("cpu"), torch.float32) == "its products come out wrong"


@pytest.mark.parametrize("is_lossy", [False, True])
def test_a_run_compares_its_integer_products_with_widened_ones(filled, monkeypatch, is_lossy):
    product = quantized._integer_product

    def lossy(inputs, codes):  # only in the model's own layers, so the kernel check passes
        return product(inputs, codes) * (1 if inputs.ndim == 2 and len(inputs) == 40 else 0.3)

    monkeypatch.setattr(quantized, "_integer_product", lossy if is_lossy else product)
    notes = filled.run("train", model={"source": "miniature:krea2"}, train={"quantize": "int8"}).notes
    assert ("int8 does not suit this model" in notes) == is_lossy


def test_int8_of_an_earlier_release_is_kept_until_forced(fake, monkeypatch):
    fake.set(train={"quantize": "int8"})
    with monkeypatch.context() as earlier:
        earlier.setattr("safelight.trainer.checkpoint_manager.INT8_MARK", "no such mark then")
        fake.run()
    stages = fake.run()
    assert not stages.having("ran")
    assert "beside outliers accurate. `--force train` applies that" in stages.notes
    stages = fake.run(force=["train"])
    assert "evaluate" in stages.having("ran")  # the base model is measured in the new arithmetic too
    assert "earlier release" not in stages.notes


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


def test_int8_that_goes_on_from_an_earlier_releases_checkpoint_still_names_the_correction(fake, monkeypatch):
    fake.set(train={"quantize": "int8"})
    with monkeypatch.context() as earlier:
        earlier.setattr("safelight.trainer.checkpoint_manager.INT8_MARK", "no such mark then")
        fake.run("train")
    assert "--force train" in fake.run("train", train={"steps": 4}).notes
