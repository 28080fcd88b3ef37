"""The checks of caches, exports and the prediction type: they pass rounding, and fail a real fault."""

import dataclasses

import pytest
import torch
from project import daily
from safetensors.torch import load_file, save_file
from standins import TOKENS

from safelight.configs import SafelightError
from safelight.trainer.device import Runtime
from safelight.trainer.encoding.text import PromptEncoder
from safelight.trainer.export import verify
from safelight.trainer.export.formats import FORMATS
from safelight.trainer.families import family_of
from safelight.trainer.families.stable_diffusion import StableDiffusionXL
from safelight.trainer.methods import Trainable

EXPORTS = [
    ("sdxl", "lora", "kohya"),
    ("sdxl", "lora", "diffusers"),
    ("flux", "lora", "kohya"),
    ("flux", "lora", "diffusers"),
    ("sd15", "textual_inversion", "embedding"),
    ("sdxl", "pivotal", "embedding"),
    ("sdxl", "pivotal", "kohya"),
    ("sd15", "full", "pipeline"),
    ("sdxl", "full", "checkpoint"),
    ("sdxl", "lllite", "lllite"),
]


def briefly_trained(project, model, kind, form):
    """At a real model's rate, so that the prediction hardly moves."""
    project.set(model={"source": f"miniature:{model}"}, method={"kind": kind}, export={"formats": [form]})
    project.set(train={"learning_rate": 1e-5 if kind == "full" else 1e-4})
    if kind in ("textual_inversion", "pivotal"):
        project.set(method={"tokens": TOKENS}, captions={"trigger": "<a>"})
    if (kind, form) == ("pivotal", "kohya"):
        project.set(export={"formats": [form, "embedding"]})
    if kind == "lllite":
        project.add_controls()
    return project


@pytest.mark.slow
@pytest.mark.parametrize(("model", "kind", "form"), daily(EXPORTS, *EXPORTS[::2]))
def test_an_export_of_untrained_weights_fails_and_the_trained_one_passes(
    filled, monkeypatch, model, kind, form
):
    write = FORMATS[form].write

    def write_untrained(self, weights, path):
        components = self.family.load([self.family.denoiser, *self.family.encoders], torch.float32)
        write(
            self, {name: t.detach() for name, t in Trainable(self.family, components).weights.items()}, path
        )

    briefly_trained(filled, model, kind, form)
    with monkeypatch.context() as patch:
        patch.setattr(FORMATS[form], "write", write_untrained)
        with pytest.raises(SafelightError, match=f"The {form} export.*differs from the trained model"):
            filled.run()
    assert not (filled.root / "out").exists()
    assert filled.run().having("ran") == ["export"]


@pytest.mark.slow
def test_right_weights_that_the_stock_pipeline_ignores_fail_by_the_prediction(filled, monkeypatch):
    apply = FORMATS["kohya"].apply
    monkeypatch.setattr(
        FORMATS["kohya"], "apply", lambda self, pipe, path: apply(self, pipe, path) or pipe.disable_lora()
    )
    with pytest.raises(SafelightError, match=r"differs from the trained model in prediction\."):
        briefly_trained(filled, "sdxl", "lora", "kohya").run()


def test_the_export_check_runs_on_a_training_image_and_its_caption(project):
    project.add_image("wide.png", 0, "a red star", (128, 32))
    project.run("text")
    family = family_of(project.last.model, project.last.recipe, torch.device("cpu"))
    found, (trained,) = verify.cached_input(project.context(), family), project.batches(1)
    assert found["prompt_embeds"].equal(trained["prompt_embeds"])
    assert torch.cosine_similarity(found["latents"].flatten(), trained["latents"].flatten(), 0) > 0.9


@pytest.fixture
def touchy_t5(project):
    """A T5 whose large activations cancel, so that bfloat16 moves its states by over 10%, like T5-XXL's."""
    path = project.own_model("flux") / "text_encoder_2/model.safetensors"
    weights = {name: tensor.float() for name, tensor in load_file(path).items()}
    gate, up, down = (
        weights[f"encoder.block.0.layer.1.DenseReluDense.{n}.weight"] for n in ("wi_0", "wi_1", "wo")
    )
    gate[64:], up[64:], down[:, 64:] = gate[:64], up[:64] * 1.3, down[:, :64] * -100 / 1.3
    down[:, :64] *= 101
    save_file(weights, path, {"format": "pt"})
    for seed, caption in enumerate(["a red star", "a blue circle on green", "yellow square"]):
        project.add_image(f"{seed}.png", seed, caption)
    return project


def test_a_text_cache_that_differs_by_much_rounding_passes(touchy_t5, monkeypatch):
    of = Runtime.of
    with monkeypatch.context() as patch:  # as on a GPU
        patch.setattr(Runtime, "of", lambda *both: dataclasses.replace(of(*both), cache_dtype=torch.bfloat16))
        touchy_t5.run("text")
    assert touchy_t5.run("train")["train"].details["compared"]["text"]["difference"] > 0.1


@pytest.mark.parametrize("model", ["sdxl", "flux"])
def test_a_text_cache_with_one_wrong_word_fails_among_much_padding(filled, monkeypatch, model):
    filled.set(
        model={"source": f"miniature:{model}"}, captions={"max_tokens": 512 if model == "flux" else 75}
    )
    encode = PromptEncoder.encode
    with monkeypatch.context() as patch:
        patch.setattr(
            PromptEncoder, "encode", lambda c, texts: encode(c, [t.replace("red", "blue") for t in texts])
        )
        filled.run("text")
    with pytest.raises(SafelightError, match=r"text cache differs from a fresh encode.*--force text"):
        filled.run("train")


def test_rows_of_padding_do_not_outvote_a_captions_own(filled, monkeypatch):
    filled.set(model={"source": "miniature:flux"}, captions={"max_tokens": 512})
    encode = PromptEncoder.encode

    def with_wrong_start(encoder, texts):
        entries = encode(encoder, texts)
        for entry in entries:
            entry["states"][:8] *= -1
        return entries

    with monkeypatch.context() as patch:
        patch.setattr(PromptEncoder, "encode", with_wrong_start)
        filled.run("text")
    with pytest.raises(SafelightError, match="text cache differs from a fresh encode"):
        filled.run("train")


@pytest.mark.slow
@pytest.mark.parametrize(("predicts", "setting"), [("epsilon", None), ("v", None), ("v", "v_prediction")])
def test_an_unmarked_v_prediction_model_is_found_by_its_loss(filled, monkeypatch, predicts, setting):
    predict = StableDiffusionXL.predict

    def as_velocity(self, components, noisy, timesteps, *rest):
        signal = self._sqrt_alpha_bar[timesteps.long()].view(-1, 1, 1, 1)
        return (predict(self, components, noisy, timesteps, *rest) - (1 - signal**2).sqrt() * noisy) / signal

    if predicts == "v":
        monkeypatch.setattr(StableDiffusionXL, "predict", as_velocity)
    notes = filled.run("train", model={"prediction": setting}).notes
    assert ('set model.prediction = "v_prediction"' in notes) == (predicts == "v" and not setting)
