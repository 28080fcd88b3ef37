import contextlib
import json
import os
import time

import numpy as np
import pytest
from project import InProcess, answer_of, flip_byte, on_progress

from safelight.api.maintenance import verify_store
from safelight.api.running import Attempt
from safelight.api.values import as_json
from safelight.api.versions import promote
from safelight.cli.commands import sweep as sweep_command
from safelight.configs import UserError, load_recipe
from safelight.configs.errors import Stale, Stopped
from safelight.flows.execution import Execution
from safelight.store import gc
from safelight.store.folder import Folder
from safelight.store.keys import changes, key_of
from safelight.store.packs import ItemCache, ItemReader
from safelight.store.results import Store
from safelight.store.verify import verify
from safelight.tasks.engine.session import Session

pytestmark = pytest.mark.usefixtures("on_flux")


def collect(project, keep=1, grace_seconds=0):
    store = Store(str(project.store))
    garbage = gc.garbage(store, keep=keep, grace_seconds=grace_seconds)
    gc.delete(store, garbage)
    return garbage


def test_a_key_is_the_hash_of_canonical_json():
    key = key_of({"a": 1, "b": [2, "é"]})
    assert key == key_of({"b": (2, "é"), "a": 1}) != key_of({"a": 1, "b": [2, "e"]})


def test_changes_are_told_in_the_users_words():
    old = {"train": {"learning_rate": 1e-4}, "VAE": "a" * 32, "same": 1}
    new = {"train": {"learning_rate": 5e-5, "warmup": 10}, "VAE": "b" * 32, "same": 1}
    assert changes(old, new) == ["VAE changed", "learning_rate 1e-4 → 5e-5", "warmup default → 10"]


def test_a_file_written_just_now_has_no_stamp_to_trust(tmp_path, monkeypatch):
    (tmp_path / "a").write_text("x")
    written = (tmp_path / "a").stat().st_ctime_ns
    monkeypatch.setattr(time, "time_ns", lambda: written + 1000)
    assert not Folder(str(tmp_path)).stat("a").fingerprint
    monkeypatch.setattr(time, "time_ns", lambda: written + 3 * 10**9)
    assert Folder(str(tmp_path)).stat("a").fingerprint


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    folder = Folder(str(tmp_path))
    folder.write("a", b"old")
    monkeypatch.setattr(os, "fsync", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        folder.write("a", b"new")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_items_are_checked_on_read_and_never_stored_non_finite(tmp_path):
    cache = ItemCache(Store(str(tmp_path)), "latents", "space")
    with cache.writer() as writer:
        writer.add("a" * 32, {"x": np.arange(3, dtype=np.uint8)})
        writer.add("b" * 32, {"y": np.ones((2, 2), np.float32), "x": np.zeros(1, np.float32)})
        with pytest.raises(ValueError, match="not finite"):
            writer.add("c" * 32, {"x": np.array([np.inf])})
    reader = ItemReader(cache.store, cache.index().select(["a" * 32, "b" * 32]))
    assert reader.read("a" * 32)["x"].tolist() == [0, 1, 2]
    flip_byte(next(tmp_path.rglob("*.safetensors")))
    assert reader.read("b" * 32)["y"].tolist() == [[1, 1], [1, 1]]
    with pytest.raises(Stale):
        reader.read("a" * 32)


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "store.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(UserError, match="newer Safelight"):
        Store(str(tmp_path))


@pytest.mark.slow
def test_any_one_damaged_file_heals_by_itself(filled):
    filled.set(evaluate={"prompts": ["a star"]}, export={"formats": ["kohya"]})
    filled.run()
    expected = filled.checkpoint().files["weights.safetensors"]
    patterns = [
        "memo/*",
        "runs/*/*",
        "results/scan/*/*.json",
        "results/bucket/*/*/views.arrow",
        "results/check*/*/*/w*",
        "results/export/*/*/*",
    ]
    for path in [path for pattern in patterns for path in filled.store.glob(pattern)]:
        flip_byte(path, path.stat().st_size // 2)
    assert filled.run().having("ran") == ["scan", "bucket", "train", "export"]
    assert filled.checkpoint().files["weights.safetensors"] == expected
    assert not filled.run().having("ran")


@pytest.mark.slow
def test_verify_names_damage_and_repairs_it(filled):
    filled.run("text")
    assert filled.json("verify", "recipe.toml")["entries"] == 9
    (pack,) = filled.packs("latents")
    flip_byte(pack)
    assert [problem["path"] for problem in filled.json("verify", ".safelight", status=1)["problems"]] == [
        pack.relative_to(filled.store).as_posix()
    ]
    assert pack.exists()
    assert pack.name in filled.cli("verify", "recipe.toml", "--repair").stdout
    assert filled.json("verify", "recipe.toml")["problems"] == []
    assert filled.run("text").counts("latents") == (1, 3)


def test_verify_gives_a_whole_path_that_has_spaces(tmp_path):
    store = Store(str(tmp_path))
    with store.draft() as draft:
        (draft.folder / "this is my dog.md").write_text("x")
        result = store.publish("export", "key", {}, draft)
    flip_byte(tmp_path / (path := f"{result.folder}/this is my dog.md"))
    answer = as_json(verify_store(store, True))
    assert answer["problems"] == [{"path": path, "message": "is damaged"}]


@pytest.mark.slow
def test_gc_deletes_old_runs_and_spares_the_kept_one(filled):
    filled.run("train", buckets={"resolution": 96})
    filled.run("train")
    filled.run("scan")  # must not push out the trained run
    assert not filled.json("gc", "recipe.toml", "--keep", "1")["files"]  # all are recent
    before = sorted(filled.store.rglob("*"))
    foreseen = filled.json("gc", "recipe.toml", "--keep", "1", "--grace", "0", "--dry-run")
    assert sorted(filled.store.rglob("*")) == before
    assert filled.json("gc", "recipe.toml", "--keep", "1", "--grace", "0")["files"] == foreseen["files"]
    assert len(filled.packs("latents")) == len(list(filled.store.glob("results/checkpoint-*"))) == 1
    assert not verify(Store(str(filled.store))).problems
    assert not filled.run("train").having("ran")


def test_gc_spares_other_recipes_and_a_stopped_run(filled):
    filled.run("text", name="other", buckets={"resolution": 96})
    with pytest.raises(Stopped):
        filled.run(train={"steps": 4}, stop_at=2)
    collect(filled)
    assert filled.run("train", train={"steps": 4}).counts("train") == (2, 2)
    assert not filled.run("text", name="other", buckets={"resolution": 96}).having("ran")


@pytest.mark.slow
def test_gc_spares_a_live_run(filled):
    deleted = []

    collector = on_progress(lambda *_: deleted.extend(collect(filled, keep=0)))
    assert "looks at everything again" not in filled.run(listener=collector, train={"save_every": 1}).notes
    assert not deleted
    collect(filled, keep=0)
    assert not (filled.store / "packs").exists()
    published = sorted(path.name[:6] for path in (filled.store / "results").iterdir())
    assert published == ["checkp", "export"]


@pytest.mark.slow
def test_gc_frees_the_variants_of_old_sweeps_and_leaves_their_files(filled, monkeypatch):
    def run_here(recipe, listener, **_):
        session = Session(recipe, listener)
        session.worker = InProcess()
        return Attempt(Execution(session).run(), None)

    def sweep(seeds):
        """The state of each variant's training."""
        answer = answer_of(sweep_command.sweep, str(filled.write()), [f"seed={seeds}"], "validation_loss")
        return {run["settings"][0]: run["states"]["train"] for run in answer["runs"]}

    def count(pattern):
        return len(list(filled.store.glob(pattern)))

    monkeypatch.setattr("safelight.api.sweeping.quiet_prefect", contextlib.nullcontext)
    monkeypatch.setattr("safelight.api.sweeping.run_here", run_here)
    filled.set(train={"steps": 1}, export={"formats": ["kohya"]})
    filled.run()
    for seeds in ("1,2", "2,3", "2,3"):
        sweep(seeds)
    collect(filled, keep=2)  # the repeated sweep counts once
    assert count("promoted/*") == count("results/export/*") == 4
    assert not collect(filled, keep=0, grace_seconds=3600)
    collect(filled, keep=1)
    assert count("promoted/*") == count("results/export/*") == count("results/checkpoint-*") == 3
    assert len(list(filled.root.glob("out/sweep/*/*.safetensors"))) == 3
    assert not verify(Store(str(filled.store))).problems
    assert not filled.run().having("ran")
    assert sweep("1,2") == {"seed=1": "ran", "seed=2": "cached"}
    collect(filled, keep=0)
    assert (count("promoted/*"), count("results/export/*"), count("sweeps/*")) == (1, 1, 0)


def test_going_back_passes_over_a_withdrawn_version(fake):
    def back():
        return promote(load_recipe(fake.write()), back=True).current

    for seed in (0, 1):
        fake.run(seed=seed)
    assert back() == 1
    assert fake.run(seed=2).outcome.version == 3
    assert back() == 1


def test_no_damaged_byte_of_the_memo_gives_a_wrong_digest(tmp_path):
    (store := Store(str(tmp_path))).digests.remember("a file", "its fingerprint", "0123456789abcdef")
    store.digests.save()
    assert Store(str(tmp_path)).digests.recall("a file", "its fingerprint") == "0123456789abcdef"
    for position in range((memo := tmp_path / "memo/digests.json").stat().st_size):
        flip_byte(memo, position)
        assert Store(str(tmp_path)).digests.recall("a file", "its fingerprint") is None
        flip_byte(memo, position)


def test_an_interrupted_gc_leaves_no_export_without_its_checkpoint(fake, monkeypatch):
    fake.run()
    store, deleted = Store(str(fake.store)), []
    names = sorted(str(path.relative_to(fake.store)) for path in fake.store.glob("results/*/*/*.json"))
    monkeypatch.setattr(store, "remove", deleted.append)
    gc.delete(store, names)
    kinds = [name.split("/")[1].partition("-")[0] for name in deleted]
    assert kinds.index("export") < kinds.index("checkpoint")
