"""Each method teaches a miniature something, judged from the exported file. `-rP` prints the scores."""

import random

import diffusers
import numpy as np
import pytest
import stock
import torch

from safelight.configs.errors import GateFailed
from safelight.demo import subject, world
from safelight.trainer.export.formats.lokr import LoKrFormat

pytestmark = pytest.mark.slow

TRAIN = {
    "steps": 300,
    "batch_size": 4,
    "learning_rate": 2e-3,
    "warmup": 10,
    "schedule": "linear",
    "hold": 0.5,
    "weight_decay": 0,
    "timestep_bias": 2,
}
TOKEN = {"token": "<sks>", "init": "shape", "vectors": 4}
TOKEN_PROMPT = "a photo of a <sks> on a {} background"


@pytest.fixture
def stars(project, monkeypatch):
    # The same sums, which a CPU without VNNI takes sixty times as long for in integers.
    monkeypatch.setattr(torch, "_int_mm", lambda a, b: (a.double() @ b.double()).int())
    project.set(
        buckets={"resolution": 128},
        train=TRAIN,
        check={"items": None, "gate": True},
        validation={"repeats": 2},
    )
    return project


def assert_learnt(score):
    print(score)
    assert score["subject"] >= 14
    assert score["background"] >= 18


def orange_stars(pipe):
    images = stock.draw(pipe, ["a photo of a star"] * 20)
    return sum(subject.read_image(image).color == "orange" for image in images)


@pytest.mark.thorough
def test_lora_on_sd15(stars):
    subject.write_pictures(stars.data)
    exports = stars.run(model={"source": "miniature:sd15"}, method={"rank": 8}).exports
    kohya, own = (stock.load_lora(stock.pipeline("sd15"), exports[name]) for name in ("kohya", "diffusers"))
    assert_learnt(stock.grade(kohya))
    first, second = (np.array(stock.draw(pipe, ["a sks star"] * 2), int) for pipe in (kohya, own))
    assert abs(first - second).max() <= 1


@pytest.mark.thorough
@pytest.mark.parametrize(("model", "optimizer"), [("sd15", "adamw"), ("sdxl", "muon"), ("flux", "adamw")])
def test_lokr(stars, model, optimizer):
    subject.write_pictures(stars.data)
    stars.set(model={"source": f"miniature:{model}"}, method={"kind": "lokr", "factor": 4})
    rate, steps = (1e-2, 500) if model == "flux" else (5e-3, 300)
    stars.set(train={"optimizer": optimizer, "learning_rate": rate, "steps": steps})
    file, pipe = stars.run().exports["kohya"], stock.pipeline(model)
    LoKrFormat(stars.family(), {}).apply(pipe, file)
    options = {"width": 128, "height": 128, **stock.FLUX_GUIDANCE} if model == "flux" else {}
    assert_learnt(stock.grade(pipe, **options))


@pytest.mark.thorough
@pytest.mark.parametrize("model", ["sdxl", "flux"])
def test_lora_learns_as_well_on_quantized_weights(stars, model):
    """The files are loaded on the unquantized base."""
    subject.write_pictures(stars.data)
    stars.set(
        model={"source": f"miniature:{model}"},
        method={"rank": 8},
        train={"steps": 500} if model == "flux" else {},
    )
    options, scores = {"width": 128, "height": 128, **stock.FLUX_GUIDANCE} if model == "flux" else {}, {}
    for kind in (None, "float8", "int8", "nf4"):
        file = stars.run(train={"quantize": kind}).exports["diffusers"]
        scores[kind] = stock.grade(stock.load_lora(stock.pipeline(model), file), **options)
    print(scores)
    assert_learnt(scores[None])
    assert all(score["subject"] >= scores[None]["subject"] - 2 for score in scores.values())


@pytest.mark.thorough
@pytest.mark.parametrize(("model", "steps"), [("anima", 500), ("krea2", 500), ("z-image", 1000)])
def test_lora_on_the_qwen_families(stars, model, steps):
    """Their miniatures had minutes on a CPU, and are not asked for the shape."""
    prompts = [subject.PROMPT.format(background) for background in world.BACKGROUNDS for _ in range(4)]

    def right(pipe):
        readings = list(map(subject.read_image, stock.draw(pipe, prompts, width=128, height=128)))
        found = [
            reading.shape
            for prompt, reading in zip(prompts, readings, strict=True)
            if (reading.color, reading.core) == ("orange", "blue") and reading.background in prompt
        ]
        print(f"{model}: {len(found)}, of which {found.count('star')} are stars")
        return len(found)

    subject.write_pictures(stars.data)
    stars.set(model={"source": f"miniature:{model}"}, method={"rank": 8}, train={"steps": steps})
    assert right(stock.pipeline(model)) <= 2

    def trained(**changes):
        return right(stock.load_lora(stock.pipeline(model), stars.run(**changes).exports["kohya"]))

    scores = [trained(seed=seed) for seed in range(3)]
    assert np.mean(scores) >= 13
    quantized = [trained(seed=0, train={"quantize": kind}) for kind in ("int8", "nf4")]
    assert min(quantized) >= scores[0] - 2


@pytest.mark.thorough
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("model", "shape", "steps"), [("flux3", "circle", 30), ("qwen-image", "star", 12)])
def test_the_editing_families_learn_a_subjects_colours(stars, model, shape, steps, seed):
    """The VAE of the FLUX.3 miniature blurs a star's points, and its shift of 7 needs more steps."""
    prompt, backgrounds = subject.PROMPT.replace("star", shape), [*world.BACKGROUNDS] * 4

    def right(pipe):
        images = stock.draw(pipe, list(map(prompt.format, backgrounds)), steps, width=128, height=128)
        found = [(each.color, each.core, each.background) for each in map(subject.read_image, images)]
        return sum(own == ("orange", "blue", b) for own, b in zip(found, backgrounds, strict=True))

    subject.write_pictures(stars.data, prompt, (shape, "orange", "blue"))
    stars.set(model={"source": f"miniature:{model}"}, method={"rank": 16}, seed=seed)
    stars.set(train={"steps": 500, "learning_rate": 4e-3, "shift": 2, "timestep_bias": None})
    assert seed or right(stock.pipeline(model)) <= 2
    print(count := right(stock.load_lora(stock.pipeline(model), stars.run().exports["kohya"])))
    assert count >= 14


@pytest.fixture
def autumn(stars):
    stars.set(dataset={"references": ["before"], "caption": "make it autumn"}, method={"rank": 8})
    stars.set(train={"steps": 120, "learning_rate": 4e-3, "shift": 2, "timestep_bias": None})
    stars.set(validation={"share": 0.2}, evaluate={"prompts": None, "steps": 6, "seeds": [0, 1]})
    return stars


@pytest.mark.thorough
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("model", ["flux3", "qwen-image"])
def test_an_edit_is_learned_and_works_on_unseen_references(autumn, model, seed):
    def edited(pipe):
        """Those whose shape has kept its place and its colour, on the new background."""
        count = 0
        for number, (before, _) in enumerate(subject.edit_pairs(20, 1)):
            options = {"image": subject.as_image(world.draw([before])[0]), "first_seed": number}
            found = subject.read_image(stock.draw(pipe, ["make it autumn"], 8, **options)[0])
            is_in_place = world.overlap(found.mask, world.silhouettes([before])[0, 0] > 0.5) > 0.5
            count += is_in_place and (found.color, found.background) == (before.color, "brown")
        return count

    subject.write_edit_pairs(autumn.root / "before", autumn.data, 50)
    assert seed or edited(stock.pipeline(model)) <= 2
    stages = autumn.run(model={"source": f"miniature:{model}"}, seed=seed)
    count = edited(stock.load_lora(stock.pipeline(model), stages.exports["kohya"]))
    print(count, stages.outcome.evaluation.message)
    assert count >= 14
    assert stages.outcome.evaluation.verdict == "learned"


@pytest.mark.thorough
@pytest.mark.parametrize("model", ["flux3", "qwen-image"])
def test_with_shuffled_pairs_the_edit_is_not_learned(autumn, model):
    subject.write_edit_pairs(autumn.root / "before", autumn.data, 50, shuffled=True)
    with pytest.raises(GateFailed, match="The edit was not learned") as failure:
        autumn.run(model={"source": f"miniature:{model}"})
    print(failure.value)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("train", "optimizations"),
    [
        ({"executor": "eager"}, []),
        ({"compile": True}, ["fused layers", "compiled blocks"]),
    ],
    ids=["plain", "compiled"],
)
def test_lora_learns_with_each_optimization(stars, train, optimizations):
    subject.write_pictures(stars.data)
    stages = stars.run(method={"rank": 8}, train=train)
    assert stages["train"].details["ways"] == optimizations
    assert_learnt(stock.grade(stock.load_lora(stock.pipeline("sdxl"), stages.exports["kohya"])))


def test_demo(project, served):
    answer = project.json("demo", "here")
    assert answer["scores"]["after"]["subject"] >= 14
    assert (project.root / "here/before-and-after.png").exists()
    kohya = stock.load_lora(stock.pipeline("sdxl"), answer["exports"]["kohya"])
    own = stock.load_lora(stock.pipeline("sdxl"), answer["exports"]["diffusers"])
    assert_learnt(stock.grade(kohya))
    first, second = (np.array(stock.draw(pipe, ["a sks star"] * 2), int) for pipe in (kohya, own))
    assert abs(first - second).max() <= 1
    print("orange stars without a prior:", orange := orange_stars(kohya))
    assert orange > 10


@pytest.mark.parametrize("model", ["sd15", "sdxl"])
def test_the_base_model_does_not_know_the_subject(model):
    print(score := stock.grade(stock.pipeline(model)))
    assert score["subject"] == 0


@pytest.mark.thorough
def test_output_preservation_keeps_the_class(stars):
    subject.write_pictures(stars.data)
    stars.set(captions={"trigger": "sks"}, output_preservation={"class_word": "star"}, method={"rank": 8})
    pipe = stock.load_lora(stock.pipeline("sdxl"), stars.run(export={"formats": ["kohya"]}).exports["kohya"])
    print(score := stock.grade(pipe), "orange stars:", orange := orange_stars(pipe))
    assert score["subject"] >= 16
    assert orange <= 4


@pytest.mark.thorough
def test_prior_preservation_keeps_the_class(stars):
    subject.write_pictures(stars.data)
    prior = {"prompt": "a photo of a star", "images": 64}
    exports = stars.run(method={"rank": 8}, prior=prior, export={"formats": ["kohya"]}).exports
    pipe = stock.load_lora(stock.pipeline("sdxl"), exports["kohya"])
    assert_learnt(stock.grade(pipe))
    print("orange stars:", orange := orange_stars(pipe))
    assert orange <= 6


@pytest.mark.thorough
@pytest.mark.parametrize("model", ["sd15", "sdxl"])
@pytest.mark.parametrize("kind", ["textual_inversion", "pivotal"])
def test_new_tokens(stars, model, kind):
    method, rate = ({"rank": 8, "embedding_learning_rate": 1e-2}, 2e-3) if kind == "pivotal" else ({}, 1e-2)
    subject.write_pictures(stars.data, TOKEN_PROMPT)
    stars.set(model={"source": f"miniature:{model}"}, method={**method, "kind": kind, "tokens": [TOKEN]})
    exports, pipe = stars.run(train={"learning_rate": rate}).exports, stock.pipeline(model)
    stock.load_embedding(pipe, exports["embedding"], "<sks>")
    if "kohya" in exports:
        stock.load_lora(pipe, exports["kohya"])
    assert_learnt(stock.grade(pipe, TOKEN_PROMPT))


@pytest.mark.thorough
def test_full_fine_tuning(stars):
    subject.write_pictures(stars.data)
    exports = stars.run(method={"kind": "full"}, train={"learning_rate": 3e-4}).exports
    assert_learnt(
        stock.grade(
            diffusers.StableDiffusionXLPipeline.from_single_file(
                exports["checkpoint"], config=exports["pipeline"], torch_dtype=torch.float32
            )
        )
    )


@pytest.mark.thorough
def test_a_sharded_full_fine_tune_of_flux(stars):
    subject.write_pictures(stars.data)
    stars.set(model={"source": "miniature:flux"}, method={"kind": "full"})
    train, cluster = {"learning_rate": 3e-4, "batch_size": 2}, {"processes": 2, "sharding": "fsdp"}
    pipe = stock.pipeline(stars.run(train=train, cluster=cluster).exports["pipeline"])
    assert_learnt(stock.grade(pipe, width=128, height=128, **stock.FLUX_GUIDANCE))


@pytest.mark.thorough
def test_lllite_follows_an_unseen_silhouette(stars):
    subject.write_silhouette_pairs(stars.data, stars.root / "control", 256)
    stars.set(dataset={"control": "control"}, method={"kind": "lllite"})
    exports = stars.run(train={"steps": 400, "batch_size": 8}).exports
    rng = random.Random(1)
    scenes = [world.random_scene(rng) for _ in range(16)]
    controls, pipe = world.silhouettes(scenes), stock.pipeline("sdxl")

    def overlap():
        images = stock.draw(pipe, [f"a {s.color} shape on a {s.background} background" for s in scenes])
        masks = [subject.read_image(image).mask for image in images]
        return float(torch.tensor(list(map(world.overlap, masks, controls[:, 0] > 0.5))).mean())

    before = overlap()
    stock.attach_lllite(pipe.unet, exports["lllite"], controls)
    print("overlap:", before, after := overlap())
    assert before < 0.35
    assert after >= 0.7
