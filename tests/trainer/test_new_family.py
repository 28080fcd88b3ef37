"""The manual's "Adding a family": one spec, one class, and a line in each of two tables.

The toy differs from FLUX at every seam but the VAE's class: a language model on a template, captions of
unlike length, reversed time, and the opposite target.
"""

from typing import ClassVar

import diffusers
import numpy as np
import pytest
import torch
import transformers
from project import same
from stock import samples

from safelight.configs import UserError
from safelight.models.families import FAMILIES, FamilySpec
from safelight.models.sources import MINIATURES
from safelight.models.text import TemplatedText
from safelight.trainer.families import FAMILY_CLASSES
from safelight.trainer.families.flow import FlowFamily


class ToySpec(FamilySpec):
    title = "Toy"
    pipeline = "ZImagePipeline"
    components: ClassVar = {
        "transformer": "diffusers.ZImageTransformer2DModel",
        "vae": "diffusers.AutoencoderKL",
        "text_encoder": "transformers.Qwen3Model",
    }
    patch = 2
    guidance = 1.0
    quantized_layers = r"^layers\."
    lora_targets = r"^layers\..*\.attention\."
    qkv_groups = (("attention.to_q", "attention.to_k", "attention.to_v"),)

    class text(TemplatedText):
        template = "a photo of {caption}"
        multiple = 16


class Toy(FlowFamily):
    velocity_sign = -1

    def model_time(self, timesteps):
        return (1000 - timesteps) / 1000

    def encode_text(self, components, ids, eos_positions):
        return {"prompt_embeds": components["text_encoder"](ids[:, 0, 0]).last_hidden_state}

    def predict(self, components, noisy, timesteps, conditions):
        rows = zip(conditions["prompt_embeds"], conditions["prompt_mask"], strict=True)
        captions = [embeds[mask] for embeds, mask in rows]
        outputs = components["transformer"](list(noisy[:, :, None]), timesteps, captions, return_dict=False)
        return torch.stack(outputs[0])[:, :, 0]


@pytest.fixture
def toy(filled, monkeypatch):
    monkeypatch.delitem(FAMILIES, "z-image")  # whose pipeline the toy borrows
    monkeypatch.setitem(FAMILIES, "toy", ToySpec())
    monkeypatch.setitem(FAMILY_CLASSES, "toy", Toy)

    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINIATURES / "flux/tokenizer_2")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1, "num_key_value_heads": 1}
    config = transformers.Qwen3Config(vocab_size=len(tokenizer), num_hidden_layers=1, **sizes)
    transformer = diffusers.ZImageTransformer2DModel(
        in_channels=4,
        dim=32,
        n_layers=1,
        n_refiner_layers=1,
        n_heads=2,
        n_kv_heads=2,
        cap_feat_dim=16,
        axes_dims=[4, 6, 6],
    )
    for token in (transformer.x_pad_token, transformer.cap_pad_token):
        torch.nn.init.normal_(token)
    filled.pipe = diffusers.ZImagePipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        vae=diffusers.AutoencoderKL.from_pretrained(MINIATURES / "flux/vae"),
        text_encoder=transformers.Qwen3Model(config).eval(),
        tokenizer=tokenizer,
        transformer=transformer.eval(),
    )
    filled.pipe.save_pretrained(filled.root / "toy")
    filled.add_image("long.png", 9, "red " * 20)
    filled.set(
        model={"source": "toy"},
        train={"batch_size": 5, "learning_rate": 0.05},
        evaluate={"prompts": ["a star"], "guidance": 1},
        export={"formats": ["diffusers"], "precision": "float32"},
    )
    return filled


def stock_sample(pipe):
    ids = pipe.tokenizer("a photo of a star", return_tensors="pt").input_ids
    embeds = list(pipe.text_encoder(ids).last_hidden_state)
    options = {"width": 64, "height": 64, "num_inference_steps": 2, "guidance_scale": 0}
    return np.array(
        pipe(prompt_embeds=embeds, generator=torch.Generator().manual_seed(0), **options).images[0], int
    )


def test_it_trains_and_stock_diffusers_gives_its_samples_from_the_export(toy):
    stages = toy.run()
    base, tuned = samples(toy)
    assert abs(stock_sample(toy.pipe) - base).max() <= 1
    toy.pipe.load_lora_weights(stages.exports["diffusers"])
    assert abs(stock_sample(toy.pipe) - tuned).max() <= 1 < abs(base - tuned).max()
    assert not toy.run().having("ran")


def test_real_tokens_are_cached_and_a_batch_is_padded_and_masked(toy):
    toy.run("text")
    (batch,), context = toy.batches(1), toy.context()
    texts = [example.item.caption for example in context.dataset]
    cached = [len(context.reader("text").read(context.text_keys.of(text))["states"]) for text in texts]
    assert sorted(batch["prompt_mask"].sum(1).tolist()) == sorted(cached)
    assert len(set(cached)) > 1
    assert batch["prompt_embeds"].shape[1] == -(-max(cached) // 16) * 16
    assert not batch["prompt_embeds"][~batch["prompt_mask"]].any()


def test_the_template_is_keyed(toy, monkeypatch):
    toy.run("train")
    weights = toy.weights()
    monkeypatch.setattr(ToySpec.text, "template", "a {caption}")
    assert toy.run("train").having("ran") == ["text", "train"]
    assert not same(weights, toy.weights())


def test_no_default_stands_in_for_the_vaes_scale(toy):
    config = toy.root / "toy/vae/config.json"
    config.write_text(config.read_text().replace("scaling_factor", "other"))
    with pytest.raises(UserError, match="has no scaling_factor"):
        toy.run("latents")
