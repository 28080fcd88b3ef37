"""What reruns, and why."""

import pytest
from project import same

from safelight.configs import UserError
from safelight.data.cache_entries import LatentKeys
from safelight.store.keys import key_of

pytestmark = pytest.mark.usefixtures("on_flux")


@pytest.mark.slow
def test_each_change_reruns_what_follows_it_and_says_why(filled):
    filled.set(evaluate={"prompts": ["a star"]}, train={"learning_rate": 1e-4})
    assert filled.run().having("ran") == ["scan", "bucket", "latents", "text", "train", "evaluate", "export"]
    assert len(filled.run().having("cached")) == 7
    filled.set(train={"learning_rate": 5e-5})
    assert filled.plan()["train"].reason == "learning_rate 1e-4 → 5e-5; 2 steps"
    stages = filled.run()
    assert stages.having("ran") == ["train", "evaluate", "export"]
    assert stages.counts("evaluate") == (1, 1)  # the base model's picture stays
    stages = filled.run(
        evaluate={"prompts": ["a star", {"prompt": "a", "negative": "b", "size": [96, 64], "guidance": 5}]}
    )
    assert (stages.having("ran"), stages.counts("evaluate")) == (["evaluate"], (2, 2))
    train = {"executor": "eager", "gradient_checkpointing": True, "weight_decay": 0.01}
    assert not filled.run(train=train).having("ran")


def test_without_prompts_the_datasets_captions_are_drawn(filled):
    assert filled.run("evaluate", evaluate={"prompts": None}).counts("evaluate") == (8, 0)


def test_only_names_what_is_missing_upstream(filled):
    filled.run("bucket")
    with pytest.raises(UserError, match=r"--only train needs latents, text, .*--until train"):
        filled.run(only="train")
    assert filled.run(only="text").having("ran") == ["text"]
    filled.run(only="latents")
    stages = filled.run(only="train")
    assert (stages.having("ran"), stages.having("skipped")) == (["train"], ["evaluate", "export"])


def test_force_makes_a_new_generation_under_the_same_key(filled):
    first = filled.run("train")
    weights = filled.weights()
    second = filled.run("train", force=["latents", "train"])
    assert (second.counts("latents"), second.counts("train")) == ((4, 0), (2, 0))
    assert second["train"].key == first["train"].key
    assert len(list(filled.store.glob("results/train/*/*.json"))) == 2
    assert same(weights, filled.weights())


@pytest.mark.parametrize(
    "flags", [{"until": "trian"}, {"until": "text", "only": "scan"}, {"until": "scan", "force": ["train"]}]
)
def test_flags_that_make_no_sense(filled, flags):
    with pytest.raises(UserError, match="--"):
        filled.run(**flags)


def test_the_dataset_is_left_as_it_was(filled):
    before = {path: path.stat().st_mtime_ns for path in filled.data.rglob("*")}
    filled.run()
    assert {path: path.stat().st_mtime_ns for path in filled.data.rglob("*")} == before


def test_known_keys(project):
    """If these change, every user's caches are thrown away. A new setting must leave them as they are."""
    (project.data / "a.bmp").write_bytes(
        b"BM"
        + b"".join(n.to_bytes(4, "little") for n in (12342, 0, 54, 40, 64, 64, 24 << 16 | 1, *[0] * 6))
        + bytes(range(256)) * 48
    )
    (project.data / "a.txt").write_text("a red star")
    stages = project.plan()
    assert {name: stages[name].key for name in ("scan", "bucket", "latents", "text", "train")} == {
        "scan": "7f45dd2e4a9a3bf177e0eb2732d118b5",
        "bucket": "2a5e53ac690b4f9c34a63bed8cd84a31",
        "latents": "2b442d64ec3951d594f7565617e2fbdb",
        "text": "994fe224941d0042bd1c2080a97eaa2d",
        "train": "aba58063a60692abce3de757ab4603d0",
    }


@pytest.mark.parametrize("flip", [False, True])
@pytest.mark.parametrize("mask", ["masks", "alpha"])
def test_latent_keys_are_the_hashes_of_canonical_json(project, mask, flip):
    project.add_image("a.png", 0, "a star", (100, 70))
    project.add_image("../masks/a.png", 1, size=(100, 70))
    project.add_controls()
    run = project.scanned(method={"kind": "lllite"}, dataset={"mask": mask})
    keys, (example,) = LatentKeys(run.recipe, {"vae": "digest"}), run.dataset()
    item = example.item._replace(control_orientation=6, mask_orientation=3)
    sources = {
        "image": [item.image],
        "control": [item.control, "6"],
        "mask": ["alpha", item.image] if mask == "alpha" else [item.mask, "3"],
    }
    assert keys.of(example._replace(item=item), flip) == {
        role: key_of([keys.namespace, role, source, example.geometry, flip])
        for role, source in sources.items()
    }
