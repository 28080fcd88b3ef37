"""Nothing is stale, and nothing is done twice."""

import os
import random
import shutil
import time

import numpy as np
import pytest
import stock
import torch
from PIL import Image
from project import flip_byte, interrupt_at, same
from safetensors.torch import load_file, save_file

from safelight.configs import SafelightError, UserError
from safelight.data.readers.source import Source
from safelight.store import packs
from safelight.store.digests import Digests
from safelight.trainer.encoding.vae import Vae, image_tensor


@pytest.fixture(params=["sdxl", "flux"])
def filled(filled, request):
    filled.set(model={"source": f"miniature:{request.param}"})
    return filled


def edit_weights(folder, change):
    (path,) = folder.glob("*.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    save_file(tensors, path, {"format": "pt"})


def test_an_overwritten_image_costs_one_encode_even_with_its_size_and_time_kept(filled):
    path = filled.add_image("x.bmp", 10, "x")
    time.sleep(0.05)  # long enough for its digest to be remembered
    filled.run("text")
    before = path.stat()
    filled.add_image("x.bmp", 11)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size
    assert filled.plan()["latents"].reason.endswith("1 new, 4 cached")
    stages = filled.run("text")
    assert (stages.counts("latents"), stages["text"].state) == ((1, 4), "cached")


@pytest.mark.slow
def test_a_touch_a_rename_and_a_move_cost_nothing(filled):
    filled.run("train")
    (filled.data / "00.png").touch()
    assert not filled.run("train").having("ran")
    for suffix in (".png", ".txt"):
        (filled.data / f"01{suffix}").rename(filled.data / f"zz{suffix}")
    filled.data.rename(filled.root / "moved")
    filled.store.rename(filled.root / "moved-store")
    assert filled.run("train", dataset={"path": "moved"}, store="moved-store").having("ran") == ["scan"]


def test_an_edited_caption_costs_one_text_encode(filled):
    filled.run("text")
    (filled.data / "02.txt").write_text("a blue circle")
    stages = filled.run("text")
    assert stages.having("ran") == ["scan", "text"]
    assert stages.counts("text") == (1, 4)


@pytest.mark.slow
@pytest.mark.thorough
def test_going_back_to_a_resolution_is_all_hits(filled):
    filled.run("train")
    assert filled.run("train", buckets={"resolution": 128}).counts("latents") == (4, 0)
    assert not filled.run("train").having("ran")


@pytest.mark.parametrize(
    ("component", "cache"), [("vae", "latents"), ("text_encoder", "text"), ("text_encoder_2", "text")]
)
def test_one_changed_weight_rebuilds_that_cache_alone(filled, component, cache):
    model = filled.own_model()
    filled.run("text")
    edit_weights(model / component, lambda tensors: next(iter(tensors.values())).view(-1)[0].add_(0.5))
    stages = filled.run("text")
    assert stages.having("ran") == [cache]
    assert stages[cache].reused == 0


def test_two_models_that_share_a_vae_share_latents(filled):
    filled.run("text", model={"source": "miniature:sdxl"})
    assert filled.run("text", model={"source": "miniature:sd15"}).having("ran") == ["text"]


def test_a_file_that_sorts_first_costs_one_encode(project):
    project.add_images(10)
    project.run("latents")
    (old,) = project.packs("latents")
    before = old.stat().st_mtime_ns
    project.add_image("!.png", 99, "x")
    assert project.run("latents").counts("latents") == (1, 10)
    assert old.stat().st_mtime_ns == before


def test_names_that_share_a_stem_are_separate_items(project):
    for seed, name in enumerate(["a.jpg", "a.png", "a.b.jpg", "a.c.jpg"]):
        project.add_image(name, seed, name[:-4])
    assert project.captions() == {"a.jpg": "a", "a.png": "a", "a.b.jpg": "a.b", "a.c.jpg": "a.c"}
    assert project.problems() == {"a.jpg": "shares a.txt with a.png", "a.png": "shares a.txt with a.jpg"}
    assert project.run("latents").counts("latents") == (4, 0)


@torch.no_grad()
@pytest.mark.parametrize("model", ["sd15", "sdxl"])
def test_every_latent_meets_its_own_caption_as_stock_diffusers_encodes_it(project, model):
    pipe, expected = stock.pipeline(model), {}
    for index, colour in enumerate(["red", "green", "blue", "yellow"]):
        image = Image.new("RGB", (64, 64), colour)
        image.save(project.data / f"{3 - index}.png")
        (project.data / f"{3 - index}.txt").write_text(f"{colour}!")
        latents = pipe.vae.encode(image_tensor(np.array(image))[None]).latent_dist.mean[0]
        text = pipe.encode_prompt(
            f"{colour}!", device="cpu", num_images_per_prompt=1, do_classifier_free_guidance=False
        )
        expected[colour] = latents * pipe.vae.config.scaling_factor, text
    project.run("text", model={"source": f"miniature:{model}"}, train={"batch_size": 3})
    seen = []
    for batch in project.batches(4):
        for row, latents in enumerate(batch["latents"]):
            seen.append(colour := min(expected, key=lambda name: (expected[name][0] - latents).norm()))
            assert batch["prompt_embeds"][row].equal(expected[colour][1][0][0])
            if model == "sdxl":
                assert batch["pooled"][row].equal(expected[colour][1][2][0])
    assert sorted(seen) == sorted([*expected] * 2)


@torch.no_grad()
def test_clip_skip_counts_as_kohya_does(project):
    project.add_image("a.png", 0, "a star")
    project.run("text", model={"source": "miniature:sd15"}, captions={"clip_skip": 2})
    pipe = stock.pipeline("sd15")
    ids = pipe.tokenizer("a star", padding="max_length", return_tensors="pt").input_ids
    hidden = pipe.text_encoder(ids, output_hidden_states=True).hidden_states[-2]
    assert project.batches(1)[0]["prompt_embeds"].equal(pipe.text_encoder.final_layer_norm(hidden))


def test_batches_from_the_cache_equal_batches_encoded_live(filled):
    filled.add_image("wide.png", 9, "red " * 80, (130, 40))
    filled.add_image("long.png", 10, "blue " * 80)
    filled.set(train={"batch_size": 3}, buckets={"flip": True}, captions={"dropout": 0.2})
    filled.run("text")
    cached = filled.batches(9)
    filled.run("text", cache={"latents": False, "text": not filled.last.model.family.text.is_trainable})
    assert same(cached, filled.batches(9))


def test_a_flip_mirrors_the_crop_in_sdxls_conditioning(project):
    project.add_image("a.png", 0, "x", (69, 64))
    project.run("text", buckets={"flip": True})
    assert {tuple(batch["time_ids"][0].tolist()) for batch in project.batches(12)} == {
        (64, 69, 0, left, 64, 64) for left in (2, 3)
    }


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["latents", "text"])
@pytest.mark.parametrize("harm", ["truncated", "missing", "flipped", "index"])
def test_a_damaged_pack_is_named_and_rebuilt_in_the_same_run(filled, kind, harm):
    filled.run("text")
    whole = filled.batches()
    (pack,) = filled.packs(kind)
    if harm == "truncated":
        pack.write_bytes(pack.read_bytes()[: pack.stat().st_size // 2])
    elif harm == "missing":
        pack.unlink()
    else:
        flip_byte(pack)
    if harm == "index":
        flip_byte(next(pack.parent.glob("*.arrow")), 900)
    foreseen = filled.plan()[kind]
    stages = filled.run("text")
    assert stages.having("ran") == [kind]
    assert pack.name in stages[kind].reason
    assert stages[kind].computed == foreseen.computed
    assert stages[kind].computed == 1 if harm == "flipped" else stages[kind].computed > 1
    assert same(whole, filled.batches())


@pytest.mark.slow
@pytest.mark.thorough
def test_rot_that_leaves_the_stamp_alone_is_never_trained_on(filled, monkeypatch):
    filled.set(train={"steps": 4})
    filled.run("train", store="clean")
    expected = filled.weights()
    filled.run("text")
    time.sleep(0.05)
    filled.run("text")  # remembers the pack's digest
    (pack,) = filled.packs("latents")
    flip_byte(pack)
    monkeypatch.setattr(
        Digests, "recall", lambda self, name, fingerprint: self._known.get(name, [0, None])[1]
    )
    stages = filled.run("train")
    assert f"{pack.name} is damaged or missing, so the run looks at everything again" in stages.notes
    assert stages.counts("latents") == (1, 3)
    assert same(expected, filled.weights())


def test_an_image_that_changes_after_the_scan_is_scanned_again(filled):
    def meddle(event):
        if (event.kind, event.stage) == ("stage", "bucket") and event.state != "running":
            filled.add_image("00.png", 77)

    assert "00.png has changed since it was scanned" in filled.run("text", listener=meddle).notes
    meddled = filled.batches()
    filled.run("text", store="fresh")
    assert same(meddled, filled.batches())


@pytest.mark.thorough
def test_a_whole_but_wrong_cache_is_caught_before_training(filled, monkeypatch):
    encode = Vae.encode
    with monkeypatch.context() as patch:
        patch.setattr(Vae, "encode", lambda self, images: encode(self, [255 - i for i in images]))
        filled.run("text")
    with pytest.raises(SafelightError, match=r"latents cache differs from a fresh encode.*--force latents"):
        filled.run("train")
    details = filled.run("train", force=["latents"])["train"].details
    assert details["reads"] == {"latents": 2, "text": 2}
    assert details["compared"] == {cache: {"items": 3, "difference": 0} for cache in ("latents", "text")}


def test_a_vae_that_overflows_in_float16_is_run_in_float32(filled):
    edit_weights(filled.own_model() / "vae", lambda tensors: tensors["encoder.conv_in.weight"].fill_(3e4))
    assert "VAE overflows in half precision" in filled.run("text", cache={"precision": "float16"}).notes
    assert all(tensor.isfinite().all() for tensor in load_file(filled.packs("latents")[0]).values())


def test_a_broken_vae_stores_nothing(filled):
    edit_weights(filled.own_model() / "vae", lambda tensors: tensors["encoder.conv_in.bias"].fill_(torch.nan))
    with pytest.raises(UserError, match="VAE gives values that are not finite"):
        filled.run()
    assert not filled.packs("latents")


def test_an_interrupted_stage_keeps_its_work(filled):
    with pytest.raises(KeyboardInterrupt):
        filled.run(listener=interrupt_at("latents", 3))
    assert filled.run("latents").counts("latents") == (1, 3)


def test_a_plan_of_an_unchanged_dataset_opens_no_file_of_it(filled, monkeypatch):
    time.sleep(0.05)
    filled.run("text")
    monkeypatch.setattr(Source, "read", None)
    stages = filled.plan(train={"steps": 6, "batch_size": 2})
    assert stages.having("pending") == ["train", "evaluate", "export"]
    assert (stages["train"].details["steps"], stages["train"].details["views_per_image"]) == (6, 3)


@pytest.mark.slow
def test_a_plan_writes_nothing_and_foretells_the_run(filled):
    planned = filled.plan()
    assert not filled.store.exists()
    stages = filled.run("train")
    for name in stages.having("ran"):
        assert (planned[name].key, planned[name].computed) == (stages[name].key, stages[name].computed)
    assert planned["latents"].details["bytes"] == pytest.approx(
        filled.packs("latents")[0].stat().st_size, rel=0.15
    )


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.thorough
def test_any_sequence_of_changes_feeds_the_trainer_as_an_empty_store_would(filled, seed, monkeypatch):
    monkeypatch.setattr(packs, "PACK_ITEMS", 3)
    rng = random.Random(seed)
    filled.set(train={"batch_size": 2})

    def any_image():
        return rng.choice(sorted(filled.data.glob("*.png")))

    def rename():
        path, stem = any_image(), str(rng.random())[2:]
        for suffix in (".txt", ".png"):
            path.with_suffix(suffix).rename(filled.data / f"{stem}{suffix}")

    def entries(store, kind):
        return {
            name
            for pack in store.glob(f"packs/{kind}/*/*.safetensors")
            for name in load_file(pack)
            if name.endswith(("mean", "states"))
        }

    changes = [
        lambda: filled.add_image(
            f"new{rng.randrange(99)}.png", rng.randrange(12), "a, b", rng.choice([(64, 64), (120, 40)])
        ),
        lambda: filled.add_image(any_image().name, rng.randrange(12)),
        lambda: any_image().with_suffix(".txt").write_text(f"red, star {rng.randrange(4)}"),
        lambda: len(list(filled.data.glob("*.png"))) > 2 and any_image().unlink(),
        rename,
        lambda: filled.set(
            buckets=rng.choice(
                [{"resolution": 96}, {"resolution": 64}, {"flip": True}, {"interpolation": "area"}]
            )
        ),
        lambda: filled.set(
            captions=rng.choice([{"trigger": "sks"}, {"dropout": 0.5}, {"shuffle": True}]),
            seed=rng.randrange(3),
        ),
    ]
    filled.run("text")
    for _ in range(6):
        for change in rng.choices(changes, k=2):
            change()
        held = {kind: entries(filled.store, kind) for kind in ("latents", "text")}
        used = [filled.store / name for kind in held for name in filled.last.result(kind).uses]
        if rng.random() < 0.5:
            pack = rng.choice(used)
            kind, names = pack.parts[-3], sorted(load_file(pack))
            lost = {name.partition(".")[0] for name in (names if rng.random() < 0.5 else names[-1:])}
            flip_byte(pack) if len(lost) == 1 else pack.unlink()
            held[kind] = {name for name in held[kind] if name.partition(".")[0] not in lost}
        filled.run("text", store="fresh")
        expected = filled.batches()
        stages = filled.run("text")
        assert same(expected, filled.batches())
        for kind in held:
            assert stages[kind].computed == len(entries(filled.root / "fresh", kind) - held[kind])
        shutil.rmtree(filled.root / "fresh")
        for kind in held:  # a damaged pack that this run had no use for would spoil the next count
            for namespace in filled.store.glob(f"packs/{kind}/*"):
                packs.ItemCache(filled.last.store, kind, namespace.name).repair()


def test_a_dataset_that_becomes_the_class_images_is_scanned_again(project):
    project.add_images(2)
    project.add_image("../reg/a.png", 9)
    time.sleep(0.05)
    project.run("scan", datasets=[{"path": "data"}, {"path": "reg", "caption": "a dog"}])
    assert project.run("scan", prior={"path": "reg", "prompt": "a dog"}).having("ran") == ["scan"]


def test_removing_an_image_that_no_bucket_takes_trains_nothing(project):
    project.add_images(2)
    tiny = project.add_image("tiny.png", 9, "x", (8, 8))
    key = project.plan()["train"].key
    tiny.unlink()
    assert project.plan()["train"].key == key
