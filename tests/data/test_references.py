"""Paired datasets: each target gets its own references, in order, or is refused by name."""

import json

import numpy as np
import pytest
from dataset_files import as_tar, png
from PIL import Image
from project import picture

from safelight.configs import UserError


@pytest.fixture
def pairs(filled):
    filled.set(model={"source": "miniature:flux3"}, scan={"max_skipped": 0.5})
    return filled


def references(project, **changes):
    return {item["path"]: item["references"] for item in project.inspect(**changes)["items"]}


def test_each_folder_gives_one_reference_and_a_gap_shifts_nothing(pairs):
    pairs.add_references("first")
    pairs.add_references("second", 300)
    (pairs.root / "first/01.png").unlink()
    (pairs.root / "second/02.png").rename(pairs.root / "second/02.JPG")
    assert references(pairs) == {
        "00.png": ["00.png", "00.png"],
        "02.png": ["02.png", "02.JPG"],
        "03.png": ["03.png", "03.png"],
    }
    assert "has no reference named 01 in first" in pairs.problems()["01.png"]
    with pytest.raises(UserError, match=r"01\.png has no reference"):
        pairs.run("scan", scan={"max_skipped": 0})


@pytest.mark.parametrize("numbers", [("0", "1"), ("0000", "0001"), ("2", "10")])
def test_numbered_references_in_one_folder_have_to_be_complete(pairs, numbers):
    for index in range(4):
        for number in numbers[index == 3 :]:
            pairs.add_image(f"../control/0{index}_{number}.png", 10 * index + int(number))
    pairs.set(dataset={"references": ["control"]})
    assert references(pairs) == {f"0{n}.png": [f"0{n}_{number}.png" for number in numbers] for n in range(3)}
    assert f"no reference named 03_{int(numbers[0])} in control" in pairs.problems()["03.png"]


def test_a_stray_numbered_file_is_named_and_costs_one_pair(pairs):
    pairs.add_references()
    pairs.add_image("../before/00_3.png", 9)
    assert list(references(pairs)) == ["01.png", "02.png", "03.png"]
    assert "00_3.png, that most others lack" in pairs.problems()["00.png"]


def test_pairs_are_near_duplicates_if_their_references_are(pairs):
    pairs.add_references()
    Image.open(pairs.root / "before/00.png").save(pairs.root / "before/01.png", "JPEG", quality=98)
    groups = [item["duplicate_group"] for item in pairs.inspect()["items"]]
    assert sum(group is not None for group in groups) == 2


def test_a_target_whose_name_ends_in_a_number_keeps_its_own_reference(pairs):
    pairs.add_image("00_1.png", 9, "a star")
    pairs.add_references("data/before")
    (pairs.data / "before/00.png").unlink()
    assert references(pairs) == {name: [name] for name in ("00_1.png", "01.png", "02.png", "03.png")}


def test_tables_and_archives_name_their_references(pairs):
    rows = [
        {"image_path": "00.png", "caption": "a", "control_path_0": "02.png", "control_path_1": "03.png"},
        {"image_path": "01.png", "caption": "b", "control_path_1": "03.png"},
    ]
    (pairs.data / "pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    pairs.set(dataset={"path": "data/pairs.jsonl"})
    assert 'references = ["control_path_0", "control_path_1"]' in " ".join(pairs.inspect()["notes"])
    pairs.set(dataset={"columns": {"references": ["control_path_0", "control_path_1"]}})
    assert references(pairs) == {"00.png": ["02.png", "03.png"]}
    assert "lacks a reference in its control_path_0" in pairs.problems()["01.png"]
    members = [
        ("0.png", png(0)),
        ("0.before.png", png(1)),
        ("0.txt", b"a"),
        ("1.png", png(2)),
        ("1.txt", b"b"),
    ]
    (pairs.root / "a.tar").write_bytes(as_tar(members))
    pairs.set(dataset={"path": "a.tar", "columns": {"references": ["before"]}})
    assert list(references(pairs)) == ["a.tar/0.png"]
    assert "needs one member before" in pairs.problems()["a.tar/1.png"]


def test_an_aligned_pair_shares_its_crop_and_flip_and_another_keeps_its_shape(project):
    project.add_image("a.png", 0, "a star", (200, 120))
    picture(0, (200, 120)).resize((400, 240), Image.Resampling.BICUBIC).save(project.root / "a.png")
    (project.root / "before").mkdir()
    (project.root / "a.png").rename(project.root / "before/a.png")
    project.set(model={"source": "miniature:flux3"}, buckets={"resolution": 128, "flip": True})
    project.set(dataset={"references": ["before"], "crops": {"a.png": [100, 10, 200, 110]}})
    project.add_references("other", size=(90, 160))
    project.run("bucket")
    context = project.context()
    (example,) = context.dataset
    aligned, other = example.references()
    for flip in (False, True):
        target, reference = (context.pixels.of(each, flip=flip).astype(int) for each in (example, aligned))
        assert np.abs(target - reference).mean() < 1
    assert context.pixels.of(other).shape == (160, 96, 3)


def test_all_edits_of_one_image_fall_on_one_side_of_the_split(project):
    for index in range(24):
        project.add_image(f"{index}.png", index, "an edit")
        project.add_image(f"../before/{index}.png", 100 + index % 8)
    project.set(model={"source": "miniature:flux3"}, dataset={"references": ["before"]})
    items = project.inspect(validation={"share": 0.5})["items"]
    sides = {(int(item["path"][:-4]) % 8, item["split"]) for item in items}
    assert (len(sides), {side for _, side in sides}) == (8, {"train", "validation"})


def test_previews_show_pairs_side_by_side(pairs):
    pairs.add_references()
    found = pairs.inspect(previews=True)
    (path,) = found["items"][0]["reference_previews"]
    assert np.array_equal(Image.open(path), picture(200))
    assert Image.open(found["contact_sheet"]).width > 4 * 2 * 64


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": {"source": "miniature:sdxl"}}, "SDXL takes no references.*FLUX.3 klein or Qwen-Image"),
        ({"dataset": {"references": ["data"]}}, "references.0 is the images' own folder"),
        ({"dataset": {"references": ["nowhere"]}}, "references.0: .* does not exist"),
        ({"prior": {"prompt": "a star"}}, "references cannot go with"),
        (
            {"evaluate": {"prompts": [{"prompt": "a", "references": ["no.png"]}]}},
            "references: there is no file",
        ),
    ],
)
def test_a_wrong_setting_is_named(pairs, changes, message):
    pairs.add_references()
    with pytest.raises(UserError, match=message):
        pairs.run("scan", **changes)
