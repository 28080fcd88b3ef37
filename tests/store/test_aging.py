"""`gc` keeps an old store as small as a new one, and stays inside it."""

import tarfile

import pytest

from safelight.api.maintenance import collect
from safelight.store.results import Store
from safelight.store.verify import verify


def gc(project, keep=1):
    return vars(collect(Store(str(project.store)), keep, 0))


def test_small_packs_are_merged_and_everything_stays_cached(fake):
    fake.set(evaluate={"prompts": ["a star"]})
    for night in range(4):
        fake.add_image(f"{night:02d}.png", 20 + night, f"night {night}")
        fake.add_image(f"new-{night}.png", 30 + night, f"new {night}")
        fake.run()
    assert gc(fake)["merged"]
    assert [len(fake.packs(kind)) for kind in ("latents", "text", "samples")] == [1, 1, 1]
    assert not fake.run().having("ran")
    assert not verify(Store(str(fake.store))).problems
    assert not gc(fake)["merged"]
    assert fake.run(seed=1).counts("evaluate") == (1, 1)
    fake.run(store="fresh")
    assert (
        fake.packs("latents")[0].stat().st_size
        == next(fake.root.glob("fresh/packs/latents/*/*.safetensors")).stat().st_size
    )


def test_the_scan_cache_does_not_grow_with_a_changing_tar_or_a_moved_dataset(fake):
    sizes = []
    for night in range(4):
        (fake.data / "0.pad").write_bytes(bytes(512 * night))
        with tarfile.open(fake.root / f"{night // 3}.tar", "w") as tar:
            for path in sorted(fake.data.iterdir()):
                tar.add(path, path.name)
        fake.run("scan", dataset={"path": f"{night // 3}.tar"})
        gc(fake)
        sizes.append(sum(path.stat().st_size for path in fake.store.glob("memo/files-*")))
    assert 0 < max(sizes) < 1.2 * sizes[0]


@pytest.mark.parametrize("link", ["scratch", "packs/latents", "results/elsewhere"])
def test_gc_follows_no_link_out_of_the_store(fake, link):
    fake.run("scan")
    (outside := fake.root / "outside/a/b").mkdir(parents=True)
    (outside / "thesis.txt").write_text("mine")
    (outside.parent / "0.arrow").write_text("mine too")
    (fake.store / link).parent.mkdir(exist_ok=True)
    if link == "scratch":
        (fake.store / link).rmdir()
    (fake.store / link).symlink_to(fake.root / "outside")
    gc(fake, 0)
    assert len([path for path in (fake.root / "outside").rglob("*") if path.is_file()]) == 2


def test_a_shorter_run_leaves_a_finished_runs_checkpoints(fake):
    longer = {"train": {"steps": 4, "save_every": 1}, "export": {"checkpoint": 1}}
    fake.run(**longer)
    fake.run("train", name="other", train={"steps": 3, "keep_checkpoints": 1})
    assert not fake.run(**longer).having("ran")


def test_verify_needs_no_writing_and_misses_the_published_checkpoint(fake):
    fake.run()
    store = Store(str(fake.store))
    (fake.store / "memo").rename(fake.root / "memo")
    (fake.store / "memo").symlink_to(fake.root / "nowhere/memo")
    assert not verify(store).problems
    (fake.store / fake.checkpoint().manifest).unlink()
    assert verify(store, repair=True).problems
    assert not verify(store).problems
