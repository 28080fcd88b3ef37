"""`lineage` and `forget`."""

import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
from project import answer_of
from safetensors.numpy import load_file

from safelight.api.maintenance import collect
from safelight.cli.commands import lineage as lineage_commands
from safelight.configs import SafelightError, UserError
from safelight.store.compaction import caches
from safelight.store.keys import digest
from safelight.store.local_cache import LocalCache, cache_home
from safelight.store.packs import ItemReader
from safelight.store.results import Store
from safelight.store.verify import verify


def lineage(project, version=None, image=None):
    answer = answer_of(
        lineage_commands.lineage, project.write(), (), version, image and str(project.data / image)
    )
    return answer["versions"]


def forget(project, *names):
    answer = answer_of(
        lineage_commands.forget, project.write(), (), [str(project.data / name) for name in names]
    )
    return [each["version"] for each in answer["versions"]]


def paths(images):
    return sorted(image["path"] for image in images)


@pytest.fixture
def nightly(fake):
    """Three versions, each continuing the last. Only the second was trained on `once.png`."""
    fake.set(train={"start_from": "promoted"})
    fake.run()
    once = fake.add_image("once.png", 9, "seen once")
    fake.digest = digest(once.read_bytes())
    fake.run()
    once.unlink()
    fake.run()
    return fake


def test_lineage_outlives_gc_and_follows_inheritance(nightly, capsys):
    before = lineage(nightly)
    collect(Store(str(nightly.store)), 0, 0)
    assert lineage(nightly) == before
    assert [(v["version"], v["parent"], v["total_steps"]) for v in before] == [
        (1, None, 2),
        (2, 1, 4),
        (3, 2, 6),
    ]
    assert {
        "path": "once.png",
        "digest": nightly.digest,
        "caption": "seen once",
        "is_class": False,
    } in before[1]["images"]
    assert (len(before[2]["images"]), paths(before[2]["inherited_images"])) == (4, ["once.png"])
    assert [each["version"] for each in lineage(nightly, image="once.png")] == [2, 3]
    assert lineage(nightly, 2)[0]["settings"]["train"]["learning_rate"] == 1e-3
    assert "seen once" in capsys.readouterr().out
    assert "6 steps on 5 images in all" in (nightly.root / "out/test.md").read_text()
    with pytest.raises(UserError, match="no file"):
        lineage(nightly, image="never.png")


def test_held_out_images_are_not_trained_on(fake):
    fake.add_images(12)
    fake.set(validation={"share": 0.5})
    fake.run()
    trained = [item for item in fake.inspect()["items"] if item["split"] == "train"]
    assert paths(lineage(fake)[0]["images"]) == paths(trained) != paths(fake.inspect()["items"])


def test_no_run_continues_from_a_version_that_has_seen_a_forgotten_image(nightly):
    assert forget(nightly, "once.png") == [2, 3]
    assert (nightly.root / "out/test.safetensors").exists()
    assert "seen a forgotten image" in nightly.run().notes
    assert (lineage(nightly, 4)[0]["parent"], lineage(nightly, 4)[0]["inherited_images"]) == (None, [])
    assert not nightly.run().having("ran")


def test_later_scans_skip_it_under_any_name_and_the_rest_stays_cached(fake):
    fake.run()
    forget(fake, "00.png", "01.png")
    shutil.copy(fake.data / "00.png", fake.data / "copy.png")
    stages = fake.run()
    assert "copy.png was forgotten" in stages.notes
    assert stages.counts("latents") == (0, 2)
    assert paths(lineage(fake, 2)[0]["images"]) == ["02.png", "03.png"]


def test_forget_waits_for_no_live_run(fake):
    session = fake.open()
    with session.running(will_train=False):
        session.journal.begin("scan", "key", {}, [])
        with pytest.raises(SafelightError, match="A run is using"):
            forget(fake, "00.png")


def entries(store):
    """By content, so that nothing depends on what the packs say of themselves."""
    packs = (load_file(path) for path in store.glob("packs/*/*/*.safetensors"))
    return {array.tobytes() for pack in packs for array in pack.values()}


@pytest.mark.slow
@pytest.mark.thorough
def test_no_pack_report_or_local_cache_holds_a_forgotten_image(filled, scorers):
    filled.add_controls()
    filled.set(method={"kind": "lllite"}, buckets={"flip": True}, train={"sample_every": 1})
    filled.set(evaluate={"prompts": None, "subject_model": scorers["subject_model"]})
    filled.run(buckets={"resolution": 96})
    filled.run()
    held, reports = entries(filled.store), list(filled.store.glob("runs/*/*.html"))
    readers = [
        (ItemReader(c.store, i.select(i.keys())), i.table)
        for c in caches(filled.last.store)
        for i in [c.index()]
    ]
    own = {
        array.tobytes()
        for reader, table in readers
        for row in table.to_pylist()
        if row["source"] and "/text/" not in row["pack"] and "/samples/" not in row["pack"]
        for array in reader.read(row["key"]).values()
    }
    LocalCache(cache_home(), 10**6).put("entry", b"latents")
    assert forget(filled, "00.png") == [1, 2]
    # Two sizes, each with two flips of the posterior's two arrays and of the control, and its features.
    assert len(own - entries(filled.store)) == 2 * (2 * 3 + 1)
    assert not filled.packs("samples") + filled.packs("losses") + filled.packs("prompts")
    for size in (64, 96):
        control = filled.previews("control_preview", store="other", buckets={"resolution": size})["00.png"]
        assert control.astype(np.uint8).tobytes() in held - entries(filled.store)
    assert len(reports) == 2
    assert not [path for kind in ("html", "png") for path in filled.store.rglob(f"*.{kind}")]
    assert not list(filled.store.rglob("gallery.json"))
    assert LocalCache(cache_home(), 10**6).get("entry") is None
    assert not verify(Store(str(filled.store))).problems


@pytest.mark.slow
@pytest.mark.thorough
def test_the_file_of_such_a_version_is_no_starting_point(filled):
    filled.set(model={"source": "miniature:flux"}, export={"formats": ["kohya"]})
    filled.run()
    shutil.copy(filled.root / "out/test.safetensors", filled.root / "start.safetensors")
    filled.set(method={"init": "start.safetensors"})
    filled.run()
    assert lineage(filled, 2)[0]["parent"] == 1
    forget(filled, "00.png")
    with pytest.raises(UserError, match="version 1 of test, which has seen a forgotten image"):
        filled.run()


def test_a_released_store_has_its_lineage_and_forgets(project):
    shutil.copytree(Path(__file__).parents[1] / "released/0.1", project.root, dirs_exist_ok=True)
    project.settings = tomllib.loads((project.root / "recipe.toml").read_text())
    project.data, store = project.root / project.settings["datasets"][0]["path"], project.root / "store"
    (version,) = lineage(project)
    first, *others = paths(version["images"])
    held = entries(store)
    assert forget(project, first) == [1]
    # Its posterior's two arrays. The samples, losses and prompts' embeddings of its run go too.
    assert len(held - entries(store)) == 2 + 6
    assert {path.parts[-3] for path in store.glob("packs/*/*/*.safetensors")} == {"latents", "text"}
    assert project.plan().counts("latents") == (0, len(others))
    collect(Store(str(store)), 0, 0)
    next(image for image in version["images"] if image["path"] == "00.png")["caption"] = ""
    assert lineage(project) == [version]


def test_forgetting_does_not_bring_back_a_result_that_a_forced_run_replaced(fake):
    fake.run()
    fake.run(force=["latents"])
    forget(fake, "00.png")
    assert not verify(Store(str(fake.store))).problems
