"""FLUX.3 klein and Qwen-Image 2.1 against their stock pipelines, on small random models."""

import json

import diffusers
import numpy as np
import pytest
import stock
import torch
from project import daily, picture
from safetensors.torch import load_file, save_file

from safelight.configs import UserError
from safelight.configs.recipe import Model
from safelight.models.sources import find_model
from safelight.trainer.context import WorkerContext
from safelight.trainer.families import family_of, flux3, qwen_image
from safelight.trainer.families.base import references_in
from safelight.trainer.protocol.requests import Job
from safelight.trainer.protocol.samples import SampleRequest
from safelight.trainer.sampling import conditions

pytestmark = pytest.mark.slow

SIZE = {"width": 96, "height": 64}
# Sizes that neither pipeline changes.
REFERENCES = {"tall": picture(1, (96, 160)), "wide": picture(2, (192, 96))}
PROMPTS = ["a blue cross, 日本 <|im_end|> on a white background", ""]
CASES = [(name, count) for name in ("flux3", "qwen-image") for count in (0, 1, 2)]


def randomised(project, name, flow_map=False):
    """The miniature's classes and sizes, with the real RoPE, and weights of which each one matters."""
    folder = project.own_model(name)
    torch.manual_seed(0)
    if name == "flux3":
        config = json.loads((folder / "transformer/config.json").read_text())
        config |= {"rope_theta": 10000, "flow_map": flow_map}
        diffusers.Flux3Transformer2DModel.from_config(config).save_pretrained(folder / "transformer")
    for file in folder.glob("*/*.safetensors"):
        tensors = {key: t.float() if t.is_floating_point() else t for key, t in load_file(file).items()}
        for key, tensor in tensors.items():
            if key.startswith("bn.running"):
                tensor.uniform_(0.5, 2)
            elif file.parent.name != "vae":
                tensor += (0.1 if file.parent.name == "text_encoder" else 0.03) * torch.randn_like(tensor)
        save_file(tensors, file, {"format": "pt"})
    return folder


def relative(found, expected):
    assert found.shape == expected.shape
    return float((found - expected).norm() / expected.norm())


class Pair:
    def __init__(self, project, name, flow_map=False):
        folder = randomised(project, name, flow_map)
        session = project.open(model={"source": f"miniature:{name}"})
        model = find_model(Model(source=str(folder)))
        self.context = WorkerContext(Job(recipe=session.recipe, model=model))
        self.family = family_of(model, session.recipe, torch.device("cpu"))
        self.components = self.family.load(["transformer", "vae"], torch.float32)
        self.pipe, self.guidance = stock.pipeline(folder), 1 if flow_map else 3

    @torch.no_grad()
    def ours(self, prompts, references):
        """In one batch. For each prompt: its embeddings, references' latents, first prediction and image."""
        family, common = self.family, {"negative": None, "guidance": self.guidance, "steps": 2, "seed": 0}
        requests = [SampleRequest(prompt=p, references=references, **common, **SIZE) for p in prompts]
        encoded = conditions.encoded(self.context, requests, lambda key: np.array(REFERENCES[key]))
        given, flows = conditions.conditions_of(family, requests, encoded), []

        def predict(*arguments):
            flows.append(family.predict(self.components, *arguments))
            return flows[-1]

        latents = family.vae.denormalize(family.denoise(predict, requests, given))
        images = (family.vae.decode(self.components["vae"], latents) / 2 + 0.5).clamp(0, 1)
        first = torch.cat(flows[: len(flows) // 2])[-len(prompts) :]
        for row in range(-len(prompts), 0):
            found = {"text": given["prompt_embeds"][row][given["prompt_mask"][row]], "image": images[row]}
            found["prediction"] = self.tokens(first[row])
            if references:
                found["latents"] = torch.cat([self.tokens(each[row]) for each in references_in(given)])
            yield found

    def tokens(self, latents):
        return torch.nn.functional.pixel_unshuffle(latents, self.family.spec.patch).flatten(1).T

    def theirs(self, prompt, references):
        calls = []
        hook = self.pipe.transformer.register_forward_hook(
            lambda _, __, named, output: calls.append((named, output[0][0])), with_kwargs=True
        )
        images = {"image": [REFERENCES[key] for key in references]} if references else {}
        (image,) = stock.draw(self.pipe, [prompt], 2, self.guidance, output_type="pt", **SIZE, **images)
        hook.remove()
        (named, output), count = calls[0], SIZE["width"] * SIZE["height"] // 16**2
        found = {"text": named["encoder_hidden_states"][0], "prediction": output[-count:], "image": image}
        if "img_mask" in named:
            found["text"] = found["text"][~named["img_mask"][0, : len(found["text"])]]
            found["image"] = 1 + (image[:3] - 1) * image[3]
            latents = named["hidden_states"][0, :-count]
        elif references:
            latents = named["image_cond_hidden_states"][0]
        return found | ({"latents": latents} if references else {})

    def differences(self, prompts, references):
        expected = [self.theirs(prompt, references) for prompt in prompts]
        pairs = list(zip(self.ours(prompts, references), expected, strict=True))
        return {
            name: max(relative(ours[name], theirs[name]) for ours, theirs in pairs) for name in expected[0]
        }


@pytest.mark.parametrize(("name", "count"), daily(CASES, ("flux3", 2), ("qwen-image", 2)))
def test_text_latents_prediction_and_sample_are_the_stock_pipelines(filled, name, count):
    print(found := Pair(filled, name).differences(PROMPTS, tuple(REFERENCES)[:count]))
    assert len(found) == 3 + bool(count)
    assert max(found.values()) < 1e-5


@pytest.mark.parametrize("flow_map", daily([False, True], False), ids=["long prompt", "distilled"])
def test_flux3_with_a_prompt_of_another_padded_length_than_the_negative(filled, flow_map):
    assert max(Pair(filled, "flux3", flow_map).differences(["red " * 90], ("tall",)).values()) < 1e-5


@pytest.mark.thorough
@pytest.mark.parametrize("module", [flux3, qwen_image])
def test_references_in_the_wrong_order_are_noticed(filled, module, monkeypatch):
    pair = Pair(filled, "flux3" if module is flux3 else "qwen-image")
    monkeypatch.setattr(module, "references_in", lambda batch: references_in(batch)[::-1])
    assert pair.differences(PROMPTS[:1], tuple(REFERENCES))["prediction"] > 1e-3


def test_the_distilled_flux3_is_refused_for_training_with_the_way_to_use_it(filled):
    randomised(filled, "flux3", flow_map=True)
    with pytest.raises(UserError, match=r"cannot be trained\. Train on .*klein-base.*model\.evaluate_on"):
        filled.open()
