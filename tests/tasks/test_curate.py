"""The curate and mask stages among their neighbours. The stand-in worker sees dogs and teapots."""

import json
from pathlib import Path

import numpy as np
import pytest
from fake_worker import FakeWorker, save_stand_ins
from PIL import Image
from project import flip_byte, picture

from safelight.api import inspect, lineage, maintenance
from safelight.api.recipes.first_recipe import Wishes, first_recipe
from safelight.configs import Stale, UserError, load_recipe
from safelight.store.compaction import caches
from safelight.store.verify import verify
from safelight.tasks.engine.runner import run_stage
from safelight.trainer.protocol.requests import DescribeDevice, DeviceInfo


def add(project, name, seed, shows="dog", caption="a photo of a sks dog"):
    image = picture(seed)
    image.putpixel((0, 0), (0 if shows == "teapot" else 255, 0, 0))
    image.save(path := project.add_image(name, seed, caption))
    return path


@pytest.fixture
def dogs(project):
    """Six dogs, one of them with another caption, and a teapot."""
    project.worker, project.tables = FakeWorker, save_stand_ins(project.root / "models")
    for index in range(5):
        add(project, f"{index}.png", index)
    add(project, "wrong.png", 5, caption="a red teapot on a table")
    add(project, "teapot.png", 6, "teapot", "a teapot")
    project.set(model={"source": "miniature:sd15"})
    return project


def flags(project, **changes):
    items = project.inspect(**changes)["items"]
    return {item["path"]: (*item["flags"], item["split"]) for item in items if item["flags"]}


def test_reporting_changes_nothing_that_is_trained(dogs):
    plain = dogs.run()
    assert not {"curate", "mask"} & plain.keys()
    dogs.set(curate=dogs.tables["curate"])
    assert dogs.plan().having("pending") == ["curate"]
    assert "with --until curate" in dogs.inspect()["notes"][-1]
    stages = dogs.run()
    assert (stages.having("ran"), stages.counts("curate")) == (["curate"], (7, 0))
    assert stages["curate"].details.items() >= {"flagged": 2, "dropped": 0, "class_word": "dog"}.items()
    assert "teapot.png looks like a teapot, and the others like a dog" in stages.notes
    assert "wrong.png looks like a dog, but its caption names a teapot" in stages.notes
    assert "It was trained on 2 flagged images" in " ".join(stages.outcome.evaluation.conclusion.evidence)
    assert flags(dogs) == {"teapot.png": ("stranger", "train"), "wrong.png": ("mismatch", "train")}
    again = dogs.run()
    assert not again.having("ran")
    assert "teapot.png looks like" in again.notes


def test_dropping_trains_what_a_folder_without_those_would(dogs):
    dogs.set(curate=dogs.tables["curate"])
    dogs.run("curate")
    dogs.set(curate={"drop": ["stranger", "mismatch"]})
    assert dogs.plan()["latents"].reason == "follows curate"
    stages = dogs.run()
    assert (stages.counts("curate"), stages.counts("latents")) == ((0, 7), (5, 0))
    assert flags(dogs) == {"teapot.png": ("stranger", "dropped"), "wrong.png": ("mismatch", "dropped")}
    assert not dogs.plan().having("pending")
    (version,) = lineage.lineages_of(load_recipe(dogs.write()))
    assert [image.path for image in version.images] == [f"{index}.png" for index in range(5)]
    assert dogs.run(curate=None, dataset={"exclude": ["teapot.png", "wrong.png"]}).having("ran") == ["scan"]
    page = Path(inspect(dogs.write(), page=dogs.root / "page.html").page).read_text()
    assert page.index("teapot.png") < page.index("0.png")
    assert "1 stranger<" in page


def test_one_new_photo_or_caption_costs_one_pass_also_after_gc(dogs):
    dogs.set(**dogs.tables)
    dogs.run("mask")
    add(dogs, "new.png", 7)
    assert (dogs.plan().counts("curate"), dogs.plan().counts("mask")) == ((1, 7), (1, 7))
    stages = dogs.run("mask")
    assert (stages.counts("curate"), stages.counts("mask")) == ((1, 7), (1, 7))
    maintenance.collect(dogs.last.store, 1, 0)
    (dogs.data / "wrong.txt").write_text("a dog on a table")
    (dogs.data / "0.png").rename(dogs.data / "renamed.png")
    (dogs.data / "0.txt").rename(dogs.data / "renamed.txt")
    stages = dogs.run("mask")
    assert (stages.counts("curate"), stages.counts("mask")) == ((1, 7), (0, 8))
    assert list(flags(dogs)) == ["teapot.png"]


@pytest.mark.parametrize(("stage", "model"), [("curate", "siglip"), ("mask", "sam"), ("mask", "dinov2")])
def test_other_weights_and_damage_are_noticed(dogs, stage, model):
    dogs.set(**dogs.tables)
    dogs.run("mask")
    flip_byte(dogs.packs(stage)[0])
    assert verify(dogs.last.store).problems
    assert dogs.run("mask").having("ran") == [stage]
    flip_byte(dogs.root / f"models/{model}/model.safetensors")
    assert dogs.run("mask").counts(stage) == (7, 0)


def test_several_subjects_and_styles_have_no_strangers(dogs):
    dogs.set(curate=dogs.tables["curate"])
    (dogs.data / "wrong.png").unlink()
    assert "shows a style or several" in dogs.run("curate", captions={"trigger": "xyz style"}).notes
    assert not flags(dogs, captions={"trigger": "xyz style"})
    for index in (7, 8):
        add(dogs, f"teapot{index}.png", index, "teapot", "a teapot")
    assert dogs.run("curate")["curate"].details.items() >= {"flagged": 0, "class_word": None}.items()


def test_each_folder_is_a_set(dogs):
    for index in range(4):
        add(dogs, f"pots/{index}.png", 10 + index, "teapot", "a teapot")
    add(dogs, "pots/dog.png", 15)
    dogs.set(curate=dogs.tables["curate"])
    assert "The folder pots shows a teapot in 4 different images" in dogs.run("curate").notes
    assert sorted(flags(dogs)) == ["pots/dog.png", "teapot.png", "wrong.png"]


@pytest.mark.parametrize("table", ["curate", "automask", "autocaption"])
def test_the_split_and_the_problems_are_todays(dogs, table):
    def seen(share, **changes):
        dogs.run("bucket", validation={"share": share}, **changes)
        found = dogs.inspect(validation={"share": share}, **changes)
        skipped = [problem["path"] for problem in found["problems"] if problem["skipped"]]
        return dogs.last.dataset().held_out.tolist(), skipped

    add(dogs, "bare.png", 9, caption=None)
    dogs.set(validation={"group_duplicates": True}, dataset={"caption": "a dog"})
    own = {"autocaption": {"tagger": "models/tagger"}} | {n: t for n, t in dogs.tables.items() if n == table}
    for number, share in enumerate((0.1, 0.6, 0, 0.1)):
        if number == 3:
            (dogs.data / "bad.png").write_bytes(b"no image")
        assert seen(share, **own) == seen(share)


def test_dropping_everything_is_refused(dogs):
    dogs.set(curate=dogs.tables["curate"] | {"drop": ["mismatch"]}, dataset={"template": "a cat"})
    with pytest.raises(UserError, match=r"curate.drop would leave no image(.|\n)*names a cat"):
        dogs.run()


def test_class_images_are_left_alone(dogs):
    add(dogs, "../class/0.png", 20, "teapot", None)
    stages = dogs.run("mask", **dogs.tables, prior={"path": "class", "prompt": "a cat"})
    assert (stages.counts("curate"), stages.counts("mask")) == ((7, 0), (7, 0))


def test_a_forgotten_stranger_leaves_nothing_though_it_was_dropped(dogs):
    dogs.set(**dogs.tables)
    dogs.run(curate={"drop": ["stranger"]})
    (image,) = lineage.forget_images(load_recipe(dogs.write()), [str(dogs.data / "teapot.png")]).digests
    assert not [c.prefix for c in caches(dogs.last.store) if image in c.index().table["source"].to_pylist()]
    assert not [f for f in dogs.store.rglob("*.*") if f.is_file() and b"like a teapot" in f.read_bytes()]
    stages = dogs.run(curate={"drop": ["stranger"]})
    assert [stages[name].computed for name in ("curate", "mask", "latents", "train")] == [0] * 4


def test_masks_reach_the_loss_and_keep_some_background(dogs):
    dogs.set(automask=dogs.tables["automask"])
    dogs.add_image("../own/a.png", 30, "a dog")
    Image.new("L", (64, 64), 128).save(dogs.add_image("../own-masks/a.png", 0))
    dogs.set(datasets=[{"path": "data"}, {"path": "own", "mask": "own-masks"}])
    plan = dogs.plan()
    assert (plan["latents"].reason, plan["text"].computed) == ("follows mask", 5)
    stages = dogs.run()
    assert stages["mask"].details.items() >= {"masks": 6, "withheld": 1}.items()
    assert dogs.problems()["teapot.png"] == "shows a teapot, and is trained without a mask"
    context = dogs.context()
    keys = {each.item.path: context.latent_keys.of(each, False).get("mask") for each in context.dataset}
    generated, own = (context.reader("latents").read(keys[name])["mask"][0] for name in ("0.png", "a.png"))
    assert (generated[0, 0], generated[0, -1], own.max()) == pytest.approx((1, 0.1, 0.5), abs=0.01)
    assert keys["teapot.png"] is None
    (version,) = lineage.lineages_of(load_recipe(dogs.write()))
    assert [image.path for image in version.images if image.mask] == ["a.png"]
    stages = dogs.run(automask={"background": 0.5})
    assert (stages.counts("mask"), stages.having("cached")) == ((0, 7), ["scan", "bucket", "text"])


def test_written_masks_can_be_edited_and_take_the_place_of_the_generated(dogs):
    dogs.set(automask=dogs.tables["automask"])
    with pytest.raises(UserError, match="First run with --until mask"):
        inspect(dogs.write(), save_masks=dogs.root / "masks")
    dogs.run("mask")
    shown = {i["path"]: i.get("mask_preview") for i in dogs.inspect(previews=True)["items"]}
    generated = np.array(Image.open(shown["0.png"]), int)
    assert len(inspect(dogs.write(), save_masks=dogs.root / "masks").mask_files) == 7
    Image.new("L", (64, 64), 9).save(dogs.root / "masks/1.png")
    assert inspect(dogs.write(), save_masks=dogs.root / "masks").mask_files == []
    dogs.set(dataset={"mask": "masks"})
    assert dogs.run("mask")["mask"].details["masks"] == 0
    masks = dogs.previews("mask_preview")
    assert abs(masks["0.png"] - generated).max() <= 4
    assert (masks["1.png"].max(), masks["teapot.png"].min()) == (9, 255)
    add(dogs, "new.png", 7)
    assert dogs.run("mask")["mask"].details["masks"] == 1
    assert inspect(dogs.write(), save_masks=dogs.root / "masks").mask_files == [
        str(dogs.root / "masks/new.png")
    ]
    dogs.run("mask")
    with pytest.raises(UserError, match="inside a dataset"):
        inspect(dogs.write(), save_masks=dogs.data / "masks")


def test_each_runs_in_a_session_of_its_own_or_is_left_out(dogs):
    dogs.set(**dogs.tables)

    def call(stage, *references, **changes):
        dogs.session = dogs.open(**changes)
        with dogs.session.running(will_train=False):
            return run_stage(dogs.session, stage, [each.model_dump_json() for each in references])

    items = call("scan")
    masked = call("mask", call("curate", items))
    latents = call("latents", call("bucket", masked))
    assert dogs.run("latents")["latents"].key == latents.key
    with pytest.raises(Stale, match="background"):
        call("bucket", masked, automask={"background": 0.3})
    with pytest.raises(UserError, match="Call curate first"):
        call("curate", call("mask", items))
    call("bucket", items)
    assert "have not been through `curate`" in dogs.session.notes[0]


@pytest.fixture
def initialised(dogs, monkeypatch):
    class Worker(FakeWorker):
        def call(self, request, *others):
            is_about_device = isinstance(request, DescribeDevice)
            return DeviceInfo("cpu", None, None) if is_about_device else super().call(request, *others)

    monkeypatch.setattr("safelight.tasks.engine.session.WorkerProcess", Worker)

    def init(model=dogs.tables["curate"]["model"], **wishes):
        wishes = Wishes(
            dogs.root / "new.toml", overrides=[f"curate.model={json.dumps(model)}"] * bool(model), **wishes
        )
        text, notes = first_recipe(str(dogs.data), {"source": "miniature:sd15"}, str, wishes)
        (dogs.root / "new.toml").write_text(text)
        return load_recipe(dogs.root / "new.toml"), "\n".join(notes)

    return init


def test_init_reports_strangers_and_writes_prompts_with_the_class_word(dogs, initialised):
    (dogs.data / "0.txt").write_text("a sks dog on a beach")
    recipe, notes = initialised(curate=True)
    assert "teapot.png looks like a teapot" in notes
    assert "wrong.png looks like a dog" in notes
    prompts = [prompt.prompt.removeprefix("a photo of a sks dog") for prompt in recipe.evaluate.prompts]
    assert prompts == ["", " in the snow", " in a library"]
    assert (recipe.curate.drop, "siglip" in recipe.evaluate.prompt_model) == ((), True)
    for caption in dogs.data.glob("*.txt"):
        caption.unlink()
    assert initialised(curate=True, trigger="zwx")[0].datasets[0].caption == "a photo of a zwx dog"
    captioner = initialised(curate=True, autocaption=True)[0].autocaption
    assert (captioner.rewrite, captioner.class_word) == (True, "dog")
    assert dogs.plan(curate=dogs.tables["curate"], dataset={"caption": ""}).counts("curate") == (0, 7)


def test_init_does_without_for_a_miniature_or_when_the_download_fails(initialised):
    recipe, notes = initialised(None)
    assert (recipe.curate, "looked at" in notes) == (None, False)
    recipe, notes = initialised("owner/unreachable", curate=True)
    assert ("siglip" in recipe.evaluate.prompt_model, "were not looked at" in notes) == (False, True)


@pytest.mark.slow
@pytest.mark.thorough
def test_both_run_in_batches_on_a_gpu_and_agree_with_the_cpu(filled, lookers, plug_in):
    from safelight.store.packs import ItemReader

    def entries(device):
        filled.run("mask", **lookers, store=device, train={"device": device})
        for stage in ("curate", "mask"):
            index = filled.last.table(stage, "index")
            yield from ItemReader(filled.last.store, index).read_many(index["key"].to_pylist())

    expected, card = dict(entries("cpu")), plug_in()
    found = dict(entries("cuda"))
    assert card.counts["allocations"]
    assert found.keys() == expected.keys()
    for key, arrays in expected.items():
        for name in arrays.keys() & {"vector", "tokens", "embedding"}:
            assert np.allclose(found[key][name], arrays[name], atol=5e-3)
