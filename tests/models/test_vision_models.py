"""Each type of model that a setting accepts is used as its publisher does. The real ones are downloaded."""

import csv
import os
import random
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from matplotlib.cbook import get_sample_data
from PIL import Image
from project import picture
from safetensors.torch import load_file, save_file
from scorers import CROP, VISION, downloaded

from safelight.configs import UserError
from safelight.demo import subject, world
from safelight.models import scorers
from safelight.models.sources import MINIATURES
from safelight.store.folder import Folder
from safelight.store.keys import key_of
from safelight.store.results import Store
from safelight.trainer.encoding.embedder import Embedder

CPU = torch.device("cpu")
SMALL = VISION | {"intermediate_size": 16}
STAGES = {"hidden_sizes": [8] * 4, "depths": [1] * 4}
IMAGE_CONFIGS = {
    **dict.fromkeys(["resnet", "convnext", "convnextv2"], STAGES),
    "swin": {"image_size": 32, "embed_dim": 8, "depths": [1], "num_heads": [1], "window_size": 4},
}


@pytest.mark.parametrize("kind", scorers.TEXT_AND_IMAGE)
@torch.no_grad()
def test_cosines_are_those_of_the_models_own_logits(kind, tmp_path):
    shutil.copytree(MINIATURES / "sd15/tokenizer", tmp_path, dirs_exist_ok=True)
    tokenizer = transformers.CLIPTokenizer.from_pretrained(tmp_path)
    ids = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id, "project_dim": 16}
    config = transformers.AutoConfig.for_model(kind, text_config=SMALL | ids, vision_config=SMALL)
    (model := transformers.AutoModel.from_config(config).eval()).save_pretrained(tmp_path)
    processor = transformers.CLIPImageProcessorPil(**CROP)
    if kind == "siglip2":
        processor = transformers.Siglip2ImageProcessorPil(patch_size=8, max_num_patches=16)
    processor.save_pretrained(tmp_path)
    texts, images = ["A red star", "a blue circle on a white background"], [picture(0), picture(1, (48, 80))]
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    if kind in scorers.SIGLIPS:
        own = transformers.AutoTokenizer.from_pretrained(tmp_path)  # siglip2 has a class of its own
        padded = own(list(map(str.lower, texts)), padding="max_length", max_length=64, return_tensors="pt")
        inputs = {"input_ids": padded["input_ids"]}
    logits = model(**inputs, **processor(images=images, return_tensors="pt")).logits_per_image
    expected = (logits - getattr(model, "logit_bias", 0)) / model.logit_scale.exp()
    embedder = Embedder(str(tmp_path), CPU)
    alone = np.concatenate([embedder.texts([text]) for text in texts])
    assert np.allclose(embedder.images(images) @ alone.T, expected, atol=1e-5)


@pytest.mark.parametrize("kind", scorers.IMAGE_ONLY)
@torch.no_grad()
def test_features_are_those_that_the_models_classifier_reads(kind, tmp_path):
    config = transformers.AutoConfig.for_model(kind, **IMAGE_CONFIGS.get(kind, SMALL))
    (processor := transformers.BitImageProcessorPil(**CROP)).save_pretrained(tmp_path)
    inputs = processor(images=[picture(0)], return_tensors="pt")
    if kind.startswith("dino"):  # published without one; their papers take the class token
        model = transformers.AutoModel.from_config(config).eval()
        read = [model(**inputs).last_hidden_state[:, 0]]
    else:
        model, read = transformers.AutoModelForImageClassification.from_config(config).eval(), []
        model.classifier.register_forward_pre_hook(lambda _, given: read.append(given[0].flatten(1)))
        model(**inputs)
    model.save_pretrained(tmp_path)
    expected = torch.nn.functional.normalize(read[0])
    assert np.allclose(Embedder(str(tmp_path), CPU).images([picture(0)]), expected, atol=1e-5)


def test_weights_that_would_be_filled_in_at_random_are_refused(filled, lookers):
    folder = shutil.copytree(lookers["automask"]["subject_model"], filled.root / "dino")
    weights = load_file(folder / "model.safetensors")
    save_file(
        {name: w.clone() for name, w in weights.items() if "cls" not in name}, folder / "model.safetensors"
    )
    with pytest.raises(UserError, match=r"automask.subject_model: .*its weights lack embeddings.cls_token"):
        filled.run("mask", automask=lookers["automask"] | {"subject_model": "dino"})


def test_only_scores_that_were_cached_the_wrong_way_get_new_keys(lookers, tmp_path):
    digests, folder = Store(str(tmp_path)).digests, lookers["curate"]["model"]
    names = [name for name in os.listdir(folder) if name.endswith((".json", ".txt", ".safetensors"))]
    as_released = key_of({name: digests.of_file(Folder(folder), name) for name in names})
    found = [scorers.find_scorer(folder, f"evaluate.{r}_model", digests, None) for r in ("subject", "prompt")]
    assert [each.digest == as_released for each in found] == [True, False]


def portraits():
    photo = Image.open(get_sample_data("grace_hopper.jpg"))  # the US Navy's, in the public domain
    return [
        photo.crop(box)
        for box in ((0, 0, 512, 600), (60, 0, 460, 420), (0, 60, 512, 520), (90, 20, 512, 600))
    ]


@pytest.mark.slow
@pytest.mark.thorough
def test_the_real_siglip_finds_a_stranger_and_a_wrong_caption(project, monkeypatch):
    model = downloaded("google/siglip2-base-patch16-224", "curate.model")
    # Most of the time would go to the other class words.
    names = {name: name for name in ("woman", "dog", "teapot", "logo", "car", "forest")}
    for module in ("classes", "findings", "mismatches"):
        monkeypatch.setattr(f"safelight.data.curation.{module}.class_of_names", lambda: names)
    monkeypatch.setattr(
        "safelight.data.curation.mismatches._places", lambda: {n: i for i, n in enumerate(names)}
    )
    captions = ["A photo of a sks woman", "ohwx", "A Woman in uniform, before a flag", "a photo of a teapot"]
    for index, (image, caption) in enumerate(zip(portraits(), captions, strict=True)):
        image.save(project.add_image(f"{index}.png", 0, caption))
    Image.open(get_sample_data("logo2.png")).save(project.add_image("logo.png", 0, "a logo"))
    project.set(curate={"model": model})
    assert project.run("curate")["curate"].details["class_word"] == "woman"
    flags = {item["path"]: item["flags"] for item in project.inspect()["items"] if item["flags"]}
    assert flags == {"3.png": ["mismatch"], "logo.png": ["stranger"]}


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "google/siglip2-base-patch16-224",
        pytest.param("google/siglip-base-patch16-224", marks=pytest.mark.thorough),
    ],
)
@torch.no_grad()
def test_the_real_siglips_prompt_score_is_its_publishers(name):
    folder = downloaded(name, "evaluate.prompt_model")
    texts = ["A photo of a Woman in uniform.", "A photo of a teapot."]
    embedder = Embedder(folder, CPU)
    (found,) = embedder.images(portraits()[:1]) @ embedder.texts(texts).T
    inputs = transformers.AutoProcessor.from_pretrained(folder)(
        text=[text.lower() for text in texts],
        images=portraits()[:1],
        padding="max_length",
        max_length=64,
        return_tensors="pt",
    )
    model = embedder._model
    (expected,) = (model(**inputs).logits_per_image - model.logit_bias) / model.logit_scale.exp()
    assert np.allclose(found, expected, atol=1e-5)
    assert found[0] > found[1] + 0.03


@pytest.mark.slow
@pytest.mark.thorough
def test_the_real_models_outline_a_star_on_a_wide_image(project):
    models = {
        "model": downloaded("facebook/sam-vit-base", "automask.model"),
        "subject_model": downloaded("facebook/dinov2-small", "automask.subject_model"),
    }
    star = replace(world.random_scene(random.Random(0)), shape="star", color="orange", core="blue", radius=40)
    scenes = [replace(star, x=x, y=64, background="navy") for x in (55, 135)]
    for index, scene in enumerate(scenes):
        subject.as_image(world.draw([scene], 128, 192)[0]).save(
            project.add_image(f"{index}.png", 0, "a star")
        )
    project.set(automask=models, buckets={"resolution": [192, 128], "single": True})
    assert project.run("mask")["mask"].details["masks"] == 2
    for mask, scene in zip(project.previews("mask_preview").values(), scenes, strict=True):
        truth = world.silhouettes([scene], 128, 192)[0, 0].reshape(16, 8, 24, 8).mean((1, 3)).numpy()
        assert mask[truth > 0.3].min() > 200
        assert (mask > 128).sum() < 2.5 * truth.sum()


# torchvision's compiled operators fit no CPU build of torch here. timm uses none, but they must be declared.
DECLARATIONS = """
import torch
for name in ("nms", "qnms"):
    torch.library.define(f"torchvision::{name}", "(Tensor boxes, Tensor scores, float threshold) -> Tensor")
"""
TAGGING = """
import sys, timm, torch
from PIL import Image
from project import Project
from pathlib import Path
project, folder = Project(Path("project").absolute()), str(Path("tagger").absolute())
photo = Image.open("photo.png")
photo.save(project.data / "a.png")
project.set(autocaption={"tagger": folder, "tag_threshold": 0.05})
project.run("caption")

# The publisher's steps, through timm's own transform.
model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
square = Image.new("RGB", (max(photo.size),) * 2, "white")
square.paste(photo, ((square.width - photo.width) // 2, (square.height - photo.height) // 2))
transform = timm.data.create_transform(**timm.data.resolve_data_config({"crop_pct": 1.0}, model=model))
confidences = model(transform(square)[None, [2, 1, 0]]).sigmoid()[0]
print(project.captions()["a.png"])
print(", ".join(f"tag {i}" for i in confidences.argsort(descending=True).tolist() if confidences[i] > 0.05))
"""


@pytest.mark.slow
@pytest.mark.thorough
def test_the_tagger_on_a_real_timm_model(tmp_path):
    libraries = Path(sys.prefix, "tagger")
    if not libraries.is_dir():
        pytest.skip("`make test` installs timm for this")
    folder = shutil.copytree(downloaded("timm/resnet18.a1_in1k", "autocaption.tagger"), tmp_path / "tagger")
    with (folder / "selected_tags.csv").open("w", newline="") as file:
        rows = [(index, f"tag_{index}", 0, 1) for index in range(1000)]
        csv.writer(file).writerows([("tag_id", "name", "category", "count"), *rows])
    portraits()[3].crop((0, 0, 421, 580)).save(tmp_path / "photo.png")
    paths = os.pathsep.join([str(libraries), str(Path(__file__).parents[1] / "support")])
    command, env = [sys.executable, "-c", DECLARATIONS + TAGGING], {**os.environ, "PYTHONPATH": paths}
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert not done.returncode, done.stderr
    found, expected = done.stdout.splitlines()[-2:]
    assert found == expected != ""
