"""Folders that other tools have used, and datasets as they are published."""

import json

import pytest
from dataset_files import as_csv, as_jsonl, as_parquet, as_tar, as_zip, png, write
from PIL import Image

from safelight.configs import UserError
from safelight.data import images
from safelight.data.captions import cached_variants, drawn
from safelight.data.scan_cache import read_memo, write_memo
from safelight.store.folder import Folder

PHOTOS = {f"{n}.{end}": content for n in "ab" for end, content in (("png", png(ord(n))), ("txt", f"own {n}"))}
OWN = ["own a", "own b"]
KOHYA = {"img/20_sks toy/a.png": png(0), "reg/1_toy/a.png": png(1), "model/sample/x_e1.png": png(2)}


def shard(word, *seeds):
    return as_parquet({"image": [png(seed) for seed in seeds], "text": [f"{word} {s}" for s in seeds]})


def tar(word, *seeds):
    return as_tar([m for s in seeds for m in ((f"{s}.png", png(s)), (f"{s}.txt", f"{word} {s}".encode()))])


# The files, the captions that are trained, and what the notes have to say.
FOLDERS = {
    "OneTrainer": (PHOTOS | {"a-masklabel.png": png(1), "a-condlabel.png": png(2)}, OWN, "a-condlabel.png"),
    "kohya project": (KOHYA, ["sks toy"], "prior.path"),
    "zipped project": ({"p.zip": as_zip({f"p/{n}": d for n, d in KOHYA.items()})}, ["sks toy"], "x_e1.png"),
    "ai-toolkit": (PHOTOS | {"_controls/a.depth.png": png(1), "samples/1_0.png": png(2)}, OWN, "samples/1_0"),
    "masks folder": (PHOTOS | {"Masks/a.png": png(1), "Masks/b.png": png(2)}, OWN, "datasets.0.mask"),
    "photos of masks": (PHOTOS | {"masks/v.png": png(1), "masks/v.txt": "venice"}, [*OWN, "venice"], ""),
    "captioned samples": (PHOTOS | {"samples/s.png": png(1), "samples/s.txt": "silk"}, [*OWN, "silk"], ""),
    "takeout": (
        PHOTOS | {"metadata.json": '{"title": "x", "date": {}}', "a.png.json": '{"title": ""}', "a.MOV": "x"},
        OWN,
        "a.MOV",
    ),
    "hub splits": (
        {
            "data/train-00000-of-00001.parquet": shard("seen", 0),
            "data/test-00000-of-00001.parquet": shard("x", 1),
        },
        ["seen 0"],
        'split = "test"',
    ),
    "folder splits": (
        {f"{s}/{n}": d for s in ("train", "val") for n, d in PHOTOS.items()},
        OWN,
        "validation",
    ),
    "table splits": (
        {
            "a.png": png(0),
            "b.png": png(1),
            "train.csv": "file,text\na.png,x",
            "test.csv": "file,text\nb.png,y",
        },
        ["x"],
        "train split",
    ),
    "photos called test": (
        {"train.png": png(0), "train.txt": "x", "test.png": png(1), "test.txt": "y"},
        ["x", "y"],
        "",
    ),
    "stray by parquet": ({"a.parquet": shard("p", 0, 1), "logo.png": png(5)}, ["p 0", "p 1"], "logo.png"),
    "stray by tars": (
        {"0.tar": tar("t", 0), "1.tar": tar("t", 1), "logo.png": png(5)},
        ["t 0", "t 1"],
        "logo",
    ),
    "backup by photos": (
        PHOTOS | {"old.tar": as_tar([(f"{n}.png", png(0)) for n in "abc"]), "old.zip": as_zip(PHOTOS)},
        OWN,
        'format = "webdataset"',
    ),
    "img2dataset": (
        {"0.tar": tar("t", 0), "0.parquet": as_parquet({"url": ["x"], "caption": ["y"]})},
        ["t 0"],
        "",
    ),
    "table without folder": (
        {"images/a.png": png(0), "list.csv": "image, text\na.png, x"},
        ["x"],
        "images/a.png",
    ),
    "table and caption files": (PHOTOS | {"list.csv": "image,text\na.png,x"}, OWN, 'format = "table"'),
    "some uncaptioned": (PHOTOS | {"c.png": png(0)}, ["fallback", *OWN], "no caption of their own: c.png"),
}


@pytest.mark.parametrize("name", FOLDERS)
def test_the_training_images_are_found_and_the_rest_is_named(project, name):
    files, captions, told = FOLDERS[name]
    write(project.data, files)
    found = project.inspect(dataset={} if "sks toy" in captions else {"caption": "fallback"})
    assert sorted(item["caption"] for item in found["items"]) == captions
    assert {item["repeats"] for item in found["items"]} == {20 if "sks toy" in captions else 1}
    notes = " ".join(note for note in found["notes"] if "Near-dup" not in note)
    assert told in notes if told else not notes


def test_each_note_s_setting_gives_the_other_reading(project):
    write(project.data, KOHYA)
    assert len(project.captions(dataset={"include_all": True, "caption": "x"})) == 3
    write(project.root / "hub", FOLDERS["hub splits"][0] | {"logo.png": png(5)})
    assert len(project.captions(dataset={"path": "hub", "split": "all"})) == 2
    assert list(project.captions(dataset={"path": "hub", "format": "folder", "caption": "x"})) == ["logo.png"]
    with pytest.raises(UserError, match="no validation split, only test, train"):
        project.inspect(dataset={"path": "hub", "split": "validation"})


def test_a_held_out_dataset_is_measured_and_never_trained(fake):
    write(
        fake.root / "hub",
        {"train.parquet": shard("seen", 10, 11, 12), "test.parquet": shard("unseen", 12, 13)},
    )
    fake.set(datasets=[{"path": "hub"}, {"path": "hub", "split": "test"}])
    before = fake.run("train")["train"].key
    fake.settings["datasets"][1]["held_out"] = True
    assert fake.run("train")["train"].key != before
    dataset = fake.last.dataset()
    assert sorted(e.item.caption for e in dataset.take(list(dataset.training_rows))) == ["seen 10", "seen 11"]
    assert len(dataset.validation_rows) == 3


def test_masks_beside_their_images_are_used_and_no_photo_is_its_own(project):
    write(project.data, PHOTOS)
    with pytest.raises(UserError, match=r"mask is the images' own folder.*NAME-masklabel"):
        project.inspect(dataset={"mask": "data"})
    Image.new("L", (64, 64), 51).save(project.data / "a-masklabel.png")
    first, second = project.inspect(previews=True, dataset={"mask": "data"})["items"]
    assert Image.open(first["mask_preview"]).getextrema() == (51, 51)
    assert "mask_preview" not in second


def test_a_row_that_two_files_fit_names_both(project):
    write(project.data, {"x/a.png": png(0), "y/a.png": png(1), "b.png": png(2)})
    write(
        project.data, {"metadata.csv": as_csv([{"file": name, "text": "t"} for name in ("a.png", "b.png")])}
    )
    assert "any of x/a.png, y/a.png" in project.problems()["a.png"]


def test_a_git_lfs_pointer_is_called_that(filled):
    write(filled.data, {"00.png": "version https://git-lfs.github.com/spec/v1\noid sha256:0\n"})
    assert "git lfs pull" in filled.problems()["00.png"]


def test_whole_captions_in_a_list_are_alternatives_and_tags_are_joined(project):
    both = ["A toy stands on a table.", "There is a small figure indoors."]
    write(project.data, {"a.png": png(0), "metadata.jsonl": as_jsonl([{"file_name": "a.png", "text": both}])})
    project.set(captions={"trigger": "sks"})
    expected, context = {f"sks, {text}" for text in both}, project.scanned()
    (caption,), settings = context.items()["caption"].to_pylist(), context.recipe.captions
    assert {drawn(caption, settings, False, seed, cached=True) for seed in range(20)} == expected
    assert cached_variants(caption, settings, False) == expected
    assert project.captions(dataset={"lists": "tags"}) == {"a.png": f"sks, {', '.join(both)}"}
    write(project.data, {"metadata.jsonl": as_jsonl([{"file_name": "a.png", "text": ["toy", "soft light"]}])})
    assert project.captions() == {"a.png": "sks, toy, soft light"}


@pytest.mark.parametrize(
    ("raw", "told", "settings", "caption"),
    [
        (b"a [trigger] here", "captions.trigger", {"captions": {"trigger": "sks"}}, "a sks here"),
        (rb"saber \(fate\)", "datasets.0.unescape", {"dataset": {"unescape": True}}, "saber (fate)"),
        (b"sks, toy ||| table", "keep_separator", {"captions": {"keep_separator": "|||"}}, "sks, toy, table"),
        (
            "一只白色的猫".encode("gbk"),
            "datasets.0.encoding",
            {"dataset": {"encoding": "gbk"}},
            "一只白色的猫",
        ),
        (
            "белый кот".encode("cp1251"),
            "datasets.0.encoding",
            {"dataset": {"encoding": "cp1251"}},
            "белый кот",
        ),
    ],
    ids=range(5),
)
def test_another_tools_caption_gets_a_note_whose_setting_cures_it(project, raw, told, settings, caption):
    write(project.data, {"a.png": png(0), "a.txt": raw})
    assert told in project.inspect()["notes"][0]
    found = project.inspect(**settings)
    assert (found["items"][0]["caption"], found["notes"], found["problems"]) == (caption, [], [])


def test_another_trigger_is_put_in_anew_though_no_file_has_changed(fake):
    fake.add_image("00.png", 0, "a [trigger]")
    for trigger in ("one", "one", "two"):
        fake.run("scan", captions={"trigger": trigger})
    assert fake.last.items()["caption"][0].as_py() == "a two"


def test_tags_outside_the_separators_stay_in_place(project):
    project.add_image("a.png", 0, "z, y ||| a, b, c ||| x")
    (item,) = project.inspect(captions={"keep_separator": "|||", "shuffle": True})["items"]
    assert len(item["variants"]) > 1
    assert {(text[:4], text[-1], len(text)) for text in item["variants"]} == {("z, y", "x", 16)}


def test_a_changed_caption_in_parquet_decodes_only_new_images(fake, monkeypatch):
    write(fake.root, {"a.parquet": shard("old", 0, 1, 2)})
    fake.set(dataset={"path": "a.parquet"})
    fake.run("scan")
    decoded, probe = [], images.probe
    monkeypatch.setattr(images, "probe", lambda data, limit: decoded.append(data) or probe(data, limit))
    write(fake.root, {"a.parquet": shard("new", 2, 1, 0, 7)})
    fake.run("scan")
    assert decoded == [png(7)]
    assert fake.last.items()["caption"].to_pylist() == ["new 2", "new 1", "new 0", "new 7"]


def test_a_dataset_that_an_earlier_release_misread_is_read_again_and_says_so(fake, monkeypatch):
    fake.add_image("00-masklabel.png", 9)
    fake.set(dataset={"caption": "x"})
    with monkeypatch.context() as patch:
        patch.setattr("safelight.data.readers.detection.without_leftovers", lambda _, names: names)
        fake.run("train")
        fake.run("train")  # by now the files' times have settled
    home, (memo,) = Folder(str(fake.store)), fake.store.glob("memo/scan-*")
    old = {name: value for name, value in json.loads(read_memo(home, memo.name)).items() if name != "reading"}
    write_memo(home, memo.name, json.dumps(old).encode())
    stages = fake.run("train")
    assert "train" in stages.having("ran")
    assert "misread these same files, as 5 items. They now give 4" in stages.notes
