"""Anima, Krea 2 and Z-Image against their stock pipelines, which is our evidence about real weights."""

import json

import numpy as np
import pytest
import stock
import torch
from project import same
from safetensors.torch import load_file

from safelight.configs import UserError
from safelight.models.text import TemplatedText, TextInput
from safelight.trainer.encoding.text import tensors_of
from safelight.trainer.families import anima, family_of, z_image
from safelight.trainer.protocol.samples import SampleRequest
from safelight.trainer.sampling import conditions

FAMILIES = ("anima", "krea2", "z-image")
PROMPTS = ["", "a red star", "a blue cross, 日本 <|im_end|> " * 2, "a green circle on " * 140]
SIZE = {"width": 80, "height": 48}  # 15 patches, which Z-Image pads
# Where a miniature's options are not the real model's.
REAL = {
    "anima": {
        "transformer/config.json": {"rope_scale": [1, 4, 4]},
        "text_conditioner/config.json": {"min_sequence_length": 512},
    },
    "krea2": {
        "transformer/config.json": {"rope_theta": 1000},
        "scheduler/scheduler_config.json": {"base_image_seq_len": 256, "max_image_seq_len": 6400},
    },
    "z-image": {"transformer/config.json": {"rope_theta": 256}},
    "krea2 turbo": {"model_index.json": {"is_distilled": True}},
    "anima short": {},  # its captions can pass the length that the conditioner pads to
}


class Pair:
    """Our family, and the stock pipeline of the same folder."""

    def __init__(self, project, variant):
        folder = project.own_model(variant.split()[0])
        for file, changes in REAL[variant].items():
            (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | changes))
        session = project.open()
        self.family = family_of(session.model, session.recipe, torch.device("cpu"))
        self.components = self.family.load(session.model.components, torch.float32)
        self.pipe = stock.pipeline(folder)

    def conditions(self, requests):
        encoded = conditions.Encoded({}, {})
        for text in {"", *(request.prompt for request in requests)}:
            found = self.family.encode_tokens(self.components, [self.family.text.encode(text)])
            encoded.texts[TextInput(text)] = tensors_of({"states": found["prompt_embeds"][0].numpy()})
            assert found["prompt_embeds"].shape[1] == self.family.text.length(text)
        longest = max(requests, key=lambda request: self.family.text.length(request.prompt))
        both = conditions.conditions_of(self.family, [longest, *requests], encoded)
        return {name: rows.unflatten(0, (2, -1))[:, 1:].flatten(0, 1) for name, rows in both.items()}

    @torch.no_grad()
    def ours(self, prompts):
        """For each prompt, in one batch: its real tokens' embeddings, the first prediction, and the image."""
        requests = [
            SampleRequest(prompt=p, negative=None, guidance=3, steps=2, seed=0, **SIZE) for p in prompts
        ]
        family, given = self.family, self.conditions(requests)
        own = {name: rows[len(prompts) :] for name, rows in given.items()}
        time = family.model_time(torch.full([len(prompts)], 1000.0))
        predictions = family.predict(self.components, family.starting_noise(requests), time, own)
        latents = family.vae.denormalize(family.sample(self.components, requests, given))
        images = (family.vae.decode(self.components["vae"], latents) / 2 + 0.5).clamp(0, 1)
        embeds = [rows[mask] for rows, mask in zip(own["prompt_embeds"], own["prompt_mask"], strict=True)]
        return list(zip(embeds, predictions, images, strict=True))

    def theirs(self, prompt):
        calls = []
        hook = self.pipe.transformer.register_forward_hook(
            lambda _, given, named, output: calls.append((given, named, output[0])), with_kwargs=True
        )
        image = stock.draw(self.pipe, [prompt], steps=2, guidance=3, output_type="pt", **SIZE)[0]
        hook.remove()
        given, named, output = calls[0]
        if self.family.model.family_name == "z-image":
            return given[2][0], output[0][:, 0], image
        embeds = named["encoder_hidden_states"][0]
        if "encoder_attention_mask" in named:
            output = self.pipe._unpack_latents(output, SIZE["height"], SIZE["width"])
            return embeds[named["encoder_attention_mask"][0]], output[0, :, 0], image
        return embeds[embeds.any(1)], output[0, :, 0], image

    def worst_difference(self, prompts):
        """Relative, over our single results and our batch's rows."""
        differences = []
        for prompt, in_batch in zip(prompts, self.ours(prompts), strict=True):
            for expected, *found in zip(self.theirs(prompt), in_batch, *self.ours([prompt]), strict=True):
                assert all(each.shape == expected.shape for each in found)
                differences += [float((each - expected).norm() / expected.norm()) for each in found]
        return max(differences)


@pytest.mark.slow
@pytest.mark.parametrize("variant", REAL)
def test_text_prediction_and_sample_are_the_stock_pipelines(filled, variant):
    pair = Pair(filled, variant)
    assert pair.family.text.count(PROMPTS[-1]) > pair.family.text.length(PROMPTS[-1]) == 512
    print(difference := pair.worst_difference(PROMPTS))
    assert difference < 2e-5


def _unmasked(conditions_of):
    def faulty(*arguments):
        found = conditions_of(*arguments)
        embeds, mask = found["prompt_embeds"], found["prompt_mask"]
        return {"prompt_embeds": embeds, "prompt_mask": torch.ones_like(mask)}

    return faulty


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_a_flipped_convention_is_noticed(filled, name, monkeypatch):
    pair = Pair(filled, name)
    family, (*_, expected) = pair.family, pair.theirs("a red star")
    padding = {
        "anima": (type(family.text), "min_length", 2),  # the rows of zeros are masked
        "krea2": (conditions, "conditions_of", _unmasked(conditions.conditions_of)),
        "z-image": (z_image, "_MULTIPLE", 1),  # the learned padding is masked
    }
    for fault in (
        (family, "model_time", lambda timesteps, time=family.model_time: 1 - time(timesteps)),
        (family, "velocity_sign", -family.velocity_sign),
        padding[name],
    ):
        with monkeypatch.context() as patch:
            patch.setattr(*fault)
            assert (pair.ours(["a red star"])[0][-1] - expected).norm() > 1e-3 * expected.norm(), fault[1]


@pytest.mark.parametrize("name", FAMILIES)
def test_the_loss_is_least_for_the_velocity_that_the_sampler_follows(filled, name, monkeypatch):
    session = filled.open(model={"source": f"miniature:{name}"})
    family = family_of(session.model, session.recipe, torch.device("cpu"))
    request = SampleRequest(prompt="", negative=None, guidance=1, steps=3, seed=0, **SIZE)
    noise = family.starting_noise([request])
    image, sign = torch.randn_like(noise), -1 if name == "z-image" else 1

    def exact(_, noisy, time, __):
        return sign * (noisy - image) / (time if sign > 0 else 1 - time)

    monkeypatch.setattr(family, "predict", exact)
    assert family.loss({}, {"latents": image, "noise": noise, "quantile": torch.tensor([0.3])}) < 1e-10
    torch.testing.assert_close(family.sample({}, [request], {}), image)


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.thorough
def test_a_whole_run_resumes_exactly_and_its_one_file_gives_its_samples(filled, name, monkeypatch):
    filled.add_image("long.png", 9, "red " * 40)
    filled.set(
        model={"source": f"miniature:{name}"},
        method={"rank": 4, "alpha": 2},
        prior={"prompt": "a star", "images": 1, "steps": 1},
        train={"steps": 3, "batch_size": 3, "learning_rate": 0.02},
        evaluate={"prompts": ["a star"]},
        export={"precision": "float32"},
    )
    filled.run("train", train={"steps": 1})
    stages = filled.run()
    assert (stages["train"].reused, list(stages.exports)) == (1, ["kohya"])
    assert not any(key.endswith("alpha") for key in load_file(stages.exports["kohya"]))
    (base, tuned), weights = stock.samples(filled), filled.weights()
    card = (filled.root / "out/test.md").read_text("utf-8")
    assert "cfg to 2" in card
    assert ("ClassifierFreeGuidance(2)" if name == "anima" else "guidance_scale=1`") in card
    monkeypatch.chdir(filled.root / "out")
    exec("\n".join(line[4:] for line in card.splitlines() if line.startswith("    ")), names := {})
    assert abs(stock.drawn(names["pipe"]) - tuned).max() <= 1 < abs(base - tuned).max()
    filled.run("train", store="unbroken")
    assert same(weights, filled.weights())
    filled.run(
        "train",
        method={"init": stages.exports["kohya"]},
        train={"steps": 1, "learning_rate": 1e-12},
        export={"to": "other"},
    )
    for key, down in filled.weights().items():
        if "lora_A" in key:
            up = key.replace("lora_A", "lora_B")
            torch.testing.assert_close(filled.weights()[up] @ down, weights[up] @ weights[key])
            break


@pytest.mark.parametrize("name", FAMILIES)
def test_real_tokens_alone_are_cached_and_the_plan_knows_their_size(filled, name):
    filled.add_image("long.png", 9, "red " * 40)
    filled.set(model={"source": f"miniature:{name}"})
    planned = filled.plan()["text"].details["bytes"]
    filled.run("text")
    entries = [entry for pack in filled.packs("text") for entry in load_file(pack).values()]
    assert sum(entry.nbytes for entry in entries) == planned
    assert sorted(map(len, entries))[-1] in range(40, 52)
    assert np.median(list(map(len, entries))) < 22


def test_a_disk_too_small_for_the_text_is_refused_before_any_encoding(filled, monkeypatch):
    monkeypatch.setattr(TemplatedText, "length", lambda *_: 10**13)
    with pytest.raises(UserError, match=r"store: the caches need at least .* PB"):
        filled.run(model={"source": "miniature:z-image"})
    assert not filled.packs("latents")


def test_two_rows_weigh_as_much_as_all_of_animas_zeros():
    is_real = torch.arange(576) < torch.tensor([[1], [20], [511], [512], [570]])
    for dtype, tolerance in ((torch.float32, 1e-6), (torch.bfloat16, 2e-3)):
        weights = anima.text_bias(is_real, 512).to(dtype).double().exp()
        assert weights[:, :-2].equal(is_real.double())
        assert weights[:, -2:].sum(1).tolist() == pytest.approx([511, 492, 1, 0, 0], rel=tolerance)
