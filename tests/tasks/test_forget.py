"""`forget` and `lineage` where they meet other features."""

import shutil
import threading

import pytest
from fake_worker import AUTOCAPTION, Captioner
from PIL import Image
from project import answer_of

from safelight.api.maintenance import collect
from safelight.cli.commands import lineage as lineage_commands
from safelight.configs import SafelightError, UserError
from safelight.store.kinds import UndeclaredKind
from safelight.store.local_cache import LocalCache, keep_only
from safelight.store.packs import ItemCache
from safelight.store.results import Store
from safelight.store.upkeep import without_runs
from safelight.store.verify import verify


def forget(project, name):
    return answer_of(lineage_commands.forget, project.write(), (), [str(project.root / name)])


def seen(project, name):
    return answer_of(lineage_commands.lineage, project.write(), (), None, str(project.root / name))


def numbers(versions):
    return [version["version"] for version in versions]


def gc(project):
    collect(Store(str(project.store)), 1, 0)
    assert not verify(Store(str(project.store))).problems


def holders(folder, data):
    return [path for path in folder.rglob("*") if path.is_file() and data in path.read_bytes()]


def test_a_kind_that_is_not_declared_cannot_be_written(tmp_path):
    store = Store(str(tmp_path))
    with pytest.raises(UndeclaredKind, match="packs/masks"):
        ItemCache(store, "masks", "space")
    with pytest.raises(UndeclaredKind, match="notes"):
        store.folder.write("notes/a.json", b"")
    with store.draft() as draft:
        with pytest.raises(UndeclaredKind, match="results/upscale"):
            store.publish("upscale", "key", {}, draft)
        draft.uses = {"packs/captions/space/a.safetensors": "digest"}
        with pytest.raises(UndeclaredKind, match="bucket uses"):
            store.publish("bucket", "key", {}, draft)


def test_a_generated_caption_goes_from_everywhere_and_the_others_stay(fake):
    for name in ("01", "02", "03"):  # the model card quotes the first caption, and stays with its weights
        (fake.data / f"{name}.txt").unlink()
    fake.set(autocaption=AUTOCAPTION, evaluate={"prompts": None}, train={"sample_every": 1})
    with (captioner := Captioner()).serving():
        fake.run()
        card = (fake.root / "out/test.md").read_text()
        name = next(
            n for n in ("01", "02") if Captioner.caption(Image.open(fake.data / f"{n}.png")) not in card
        )
        caption = Captioner.caption(Image.open(fake.data / f"{name}.png")).encode()
        assert len(holders(fake.store, caption)) >= 5
        forget(fake, f"data/{name}.png")
        assert not holders(fake.store, caption)
        assert not fake.packs("samples") + fake.packs("losses")
        gc(fake)
        stages = fake.run()
    assert captioner.asked == 3
    assert [stages.counts(stage)[0] for stage in ("caption", "latents", "text")] == [0, 0, 0]


def test_another_recipes_work_outlives_it(fake):
    fake.set(evaluate={"prompts": ["a star"]})
    other = {"name": "other", "dataset": {"exclude": ["00.png"]}}
    fake.run()
    fake.run(**other)
    forget(fake, "data/00.png")
    assert [path.name for path in fake.store.glob("samples/*")] == ["other"]
    gc(fake)
    assert not fake.run(**other).having("ran")


@pytest.mark.parametrize("role", ["control", "mask"])
def test_a_control_or_mask_is_reached_even_once_its_file_is_gone(fake, role, capsys):
    fake.add_controls()
    fake.set(model={"source": "miniature:sdxl"})
    fake.set(
        **{"method": {"kind": "lllite"}}
        if role == "control"
        else {"dataset": {"control": None, "mask": "control"}}
    )
    fake.run()
    (fake.root / "control/00.png").rename(fake.root / "aside.png")
    answer = forget(fake, "control/00.png")
    assert numbers(answer["versions"]) == [1]
    assert f"as a {role}" in " ".join(capsys.readouterr().out.split())
    (fake.root / "aside.png").rename(fake.root / "control/00.png")
    gc(fake)
    stages = fake.run()
    assert f"has a {role}, 00.png, that was forgotten" in stages.notes
    assert stages.counts("latents") == (0, 3)


def test_the_control_of_a_prompt_is_reached(fake):
    fake.add_controls()
    fake.set(model={"source": "miniature:sdxl"})
    pixels = Image.open(fake.add_image("../pose.png", 50)).tobytes()
    fake.set(method={"kind": "lllite"}, evaluate={"prompts": [{"prompt": "a star", "control": "pose.png"}]})
    fake.run()
    assert holders(fake.store, pixels)
    forget(fake, "pose.png")
    assert not holders(fake.store, pixels) + list(fake.store.rglob("*.png"))
    with pytest.raises(UserError, match=r"pose\.png was forgotten"):
        fake.run()


def test_a_held_out_image_is_listed_apart_and_taints_no_weights(fake):
    fake.add_image("../held/a.png", 50, "a star")
    fake.set(
        datasets=[{"path": "data"}, {"path": "held", "held_out": True}], train={"start_from": "promoted"}
    )
    fake.run()
    answer = forget(fake, "held/a.png")
    assert (answer["versions"], numbers(answer["held_out_by"])) == ([], [1])
    assert "seen a forgotten" not in fake.run(datasets=[{"path": "data"}]).notes


def test_a_resumed_run_inherits_the_mask_that_was_replaced_since(fake):
    fake.add_controls()
    fake.set(dataset={"control": None, "mask": "control"}, train={"steps": 4, "save_every": 1})
    fake.run("train")
    shutil.copy(fake.root / "control/00.png", fake.root / "old.png")
    fake.add_image("../control/00.png", 60)
    fake.run("train", train={"resume_from": 2})
    fake.run(train={"resume_from": 3, "learning_rate": 0.5})
    assert [bool(v["inherited_images"]) for v in forget(fake, "old.png")["versions"]] == [True]
    with pytest.raises(UserError, match="seen a forgotten image"):
        fake.run(train={"resume_from": 3, "learning_rate": 0.2})


def test_side_copies_and_other_recipes_are_listed(fake):
    fake.run()
    fake.add_image("new.png", 50, "a star")
    fake.run(name="other")
    fake.overrides = [f"export.to={fake.root}/side"]
    fake.run()
    answer = seen(fake, "data/new.png")
    assert (answer["versions"], [each["history"] for each in answer["other_versions"]]) == ([], ["other"])
    assert [each["to"].rpartition("/")[2] for each in answer["side_copies"]] == ["side"]


@pytest.mark.slow
@pytest.mark.thorough
def test_a_fine_tune_passes_its_images_on_as_a_base_model(filled):
    filled.set(model={"source": "miniature:sd15"})
    filled.run(name="whole", method={"kind": "full"}, export={"formats": ["pipeline"]})
    filled.add_image("../later/a.png", 50, "a star")
    filled.set(dataset={"path": "later"}, export={"formats": ["kohya"], "to": "loras"})
    filled.run()
    filled.set(model={"source": "out/whole-pipeline"})
    filled.run()
    assert numbers(forget(filled, "data/00.png")["versions"]) == [2]
    with pytest.raises(UserError, match="model: it starts from a file of version 1 of whole"):
        filled.run()


def test_a_run_excludes_forget_before_its_first_stage(fake):
    with fake.open().running(will_train=False), pytest.raises(SafelightError, match="A run is using"):
        forget(fake, "data/00.png")


def test_a_run_waits_for_forget(fake):
    fake.run("scan")
    waits, stages = threading.Event(), []

    def listen(event):
        if event.kind == "note":
            waits.set()
        elif event.kind == "stage" and event.state == "running":
            stages.append(event.stage)

    with without_runs(Store(str(fake.store))) as is_alone:
        (run := threading.Thread(target=lambda: fake.run("scan", listener=listen))).start()
        assert is_alone and waits.wait(60) and not stages
    run.join()
    assert stages == ["scan"]


def test_a_file_that_is_no_image_is_not_said_to_be_forgotten(fake):
    fake.run("scan")
    with pytest.raises(UserError, match="is not an image"):
        forget(fake, "data/00.txt")


def test_the_local_cache_keeps_the_other_entries_and_no_byte_of_the_rest(tmp_path):
    cache = LocalCache(tmp_path, 10**7)
    for name, data in {"kept": b"kept" * 99, "small": b"secret" * 99, "large": b"secret" * 10**4}.items():
        cache.put(name, data)
    cache._cache.close()
    keep_only(tmp_path, {"kept"})
    assert not holders(tmp_path, b"secret")
    assert LocalCache(tmp_path, 10**7).get("kept") == b"kept" * 99


def test_two_recipes_with_one_token_each_keep_their_embedding(fake):
    fake.set(method={"kind": "textual_inversion", "tokens": [{"token": "<a>", "init": "star"}]})
    fake.set(captions={"trigger": "<a>"})
    first = fake.run().exports["embedding"]
    before = (fake.root / "out/embeddings/a.safetensors").read_bytes()
    second = fake.run(name="other", seed=1)
    assert second.exports["embedding"].endswith("out/embeddings/other/a.safetensors")
    assert "embeddings/other/a.safetensors'" in (fake.root / "out/other.md").read_text()
    again = fake.run()
    assert (again.having("ran"), again.exports["embedding"]) == ([], first)
    assert (fake.root / "out/embeddings/a.safetensors").read_bytes() == before
    assert not fake.run(name="other", seed=1).having("ran")
