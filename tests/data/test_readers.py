import json

import pytest
from dataset_files import as_arrow, as_csv, as_jsonl, as_parquet, as_tar, as_zip, png, write
from project import picture

from safelight.configs import UserError

CAPTIONS = ["a red star", "a café, with; marks", 'a "blue" square']
NAMES = [f"images/{index}.png" for index in range(3)]
ROWS = [{"file_name": name, "text": text} for name, text in zip(NAMES, CAPTIONS, strict=True)]


IMAGES = {name: png(index) for index, name in enumerate(NAMES)}
SIDECARS = {name.replace("png", "txt"): text for name, text in zip(NAMES, CAPTIONS, strict=True)}
MEMBERS = [
    m for n, text in enumerate(CAPTIONS) for m in ((f"./{n}.png", png(n)), (f"./{n}.txt", text.encode()))
]
JSON_MEMBERS = [
    m
    for n, text in enumerate(CAPTIONS)
    for m in ((f"{n}.json", json.dumps({"caption": text}).encode()), (f"{n}.png", png(n)))
]
LAYOUTS = {
    "folder": ("folder", "", IMAGES | SIDECARS),
    "kohya": ("kohya", "", {f"1_thing/{name[7:]}": data for name, data in (IMAGES | SIDECARS).items()}),
    "kohya json": (
        "kohya_json",
        "",
        IMAGES | {"meta_cap.json": json.dumps({r["file_name"][:-4]: {"caption": r["text"]} for r in ROWS})},
    ),
    "metadata.jsonl": (
        "table",
        "",
        {f"train/{n}": d for n, d in (IMAGES | {"metadata.jsonl": as_jsonl(ROWS)}).items()},
    ),
    "metadata.csv": ("table", "", IMAGES | {"metadata.csv": as_csv(ROWS)}),
    "list in a folder": ("table", "", IMAGES | {"labels.tsv": as_csv(ROWS, delimiter="\t")}),
    "list as the path": ("table", "/list.jsonl", IMAGES | {"list.jsonl": as_jsonl(ROWS)}),
    "parquet": (
        "parquet",
        "",
        {
            "train-0.parquet": as_parquet(
                {"image": [{"bytes": png(n), "path": None} for n in range(3)], "text": CAPTIONS}
            )
        },
    ),
    "parquet of bytes": (
        "parquet",
        "/a.parquet",
        {"a.parquet": as_parquet({"Image": [png(n) for n in range(3)], "Caption": CAPTIONS})},
    ),
    "parquet of paths": (
        "parquet",
        "/a.parquet",
        IMAGES
        | {"a.parquet": as_parquet({"image": [{"bytes": None, "path": n} for n in NAMES], "text": CAPTIONS})},
    ),
    "webdataset": ("webdataset", "", {"0.tar": as_tar(MEMBERS[:2]), "1.tar": as_tar(MEMBERS[2:])}),
    "tar in any order": ("webdataset", "", {"0.tar": as_tar(MEMBERS[::2] + MEMBERS[:0:-2])}),
    "zip": ("folder", "/a.zip", {"a.zip": as_zip(IMAGES | SIDECARS | {"__MACOSX/._0.png": b"x"})}),
    "table in a zip": ("table", "", {"a.ZIP": as_zip(IMAGES | {"metadata.csv": as_csv(ROWS)})}),
    "json beside images": (
        "folder",
        "",
        IMAGES
        | {name.replace("txt", "json"): json.dumps({"Caption": text}) for name, text in SIDECARS.items()},
    ),
    "save_to_disk": (
        "arrow",
        "",
        {
            "train/data-00000-of-00001.arrow": as_arrow(
                {"image": [{"bytes": png(n), "path": None} for n in range(3)], "text": CAPTIONS}
            ),
            "train/cache-0f.arrow": as_arrow({"indices": [0]}),
            "train/state.json": "{}",
        },
    ),
    "webdataset with json": ("webdataset", "/0.tar", {"0.tar": as_tar(JSON_MEMBERS)}),
}


@pytest.mark.slow
@pytest.mark.thorough
def test_every_layout_gives_the_same_keys_and_the_same_latents(project):
    keys = set()
    for index, (layout, path, files) in enumerate(LAYOUTS.values()):
        write(project.root / str(index), files)
        project.set(dataset={"path": f"{index}{path}"})
        found = project.inspect()
        assert (found["layouts"], found["problems"]) == ([layout], [])
        assert [item["caption"] for item in found["items"]] == CAPTIONS
        stages = project.run("text", store=f"store-{index}")
        packs = tuple(
            pack.read_bytes()
            for pack in (project.root / f"store-{index}").glob("packs/latents/*/*.safetensors")
        )
        keys.add((stages["latents"].key, stages["text"].key, project.plan()["train"].key, packs))
    assert len(keys) == 1


def test_kohya_folders_give_repeats_and_captions_and_albums_do_not(project):
    project.add_image("5_sks dog/a.png", 0)
    project.add_image("2_cat/b.png", 1, "own")
    items = project.inspect(dataset={"repeats": 2})["items"]
    assert [(item["caption"], item["repeats"]) for item in items] == [("own", 4), ("sks dog", 10)]
    project.add_image("../albums/2024_holiday/a.png", 0, "x")
    project.add_image("../albums/03_beach/a.png", 1, "x")
    project.add_image("../albums/7_dog/a.png", 2, "x")
    assert [item["repeats"] for item in project.inspect(dataset={"path": "albums"})["items"]] == [1, 1, 7]


def test_kohya_json_joins_caption_and_tags(project):
    entries = {str(project.data / NAMES[0]): {"caption": "a star", "tags": "red, big"}}
    write(project.data, IMAGES | {"meta_lat.json": json.dumps(entries)})
    assert project.captions() == {NAMES[0]: "a star, red, big"}


def test_a_spreadsheets_csv(project):
    body = as_csv(
        [{"File_Name": r["file_name"].replace("/", "\\"), " TEXT": r["text"]} for r in ROWS], delimiter=";"
    )
    write(project.data, IMAGES | {"metadata.csv": f"My dataset;\r\n;\r\n{body};\r\n\r\n".encode("utf-8-sig")})
    assert project.captions() == dict(zip(NAMES, CAPTIONS, strict=True))


def test_columns_template_filters_and_negatives_of_several_datasets(project):
    rows = [
        {"pic": name, "alt": "{kind} $1 \\1", "kind": f"k{n}", "bad": "blurry"}
        for n, name in enumerate(NAMES)
    ]
    write(project.data, IMAGES | {"x.csv": as_csv(rows)})
    project.add_image("../more/dogs/keep.png", 7)
    project.add_image("../more/cats/drop.png", 8)
    columns = {"image": "pic", "caption": "alt", "negative": "bad"}
    first = {"path": "data/x.csv", "columns": columns, "template": "{kind}: {caption}", "exclude": ["1.*"]}
    project.set(datasets=[first, {"path": "more", "include": ["dogs"], "template": "{folder} {stem}"}])
    found = [(item["caption"], item.get("negative")) for item in project.inspect()["items"]]
    assert found == [("k0: {kind} $1 \\1", "blurry"), ("k2: {kind} $1 \\1", "blurry"), ("dogs keep", None)]
    with pytest.raises(UserError, match=r"template: .* has no \{colour\}"):
        project.inspect(datasets=[{**first, "template": "{colour}"}])


def test_controls_in_columns_and_members(project):
    project.set(method={"kind": "lllite"})
    write(
        project.data,
        {"a.parquet": as_parquet({"image": [png(0)], "conditioning_image": [png(1)], "text": ["x"]})},
    )
    write(project.root, {"a.tar": as_tar([("0.control.png", png(1)), ("0.png", png(0)), ("0.txt", b"x")])})
    for path in ("data", "a.tar"):
        (control,) = project.previews("control_preview", dataset={"path": path}).values()
        assert (control == picture(1)).all()


@pytest.mark.parametrize(
    "reference", ["../secret.png", "images/../../secret.png", "{root}/secret.png", "memory://x/a.png"]
)
def test_a_row_that_points_outside_is_refused_unless_allowed(project, reference):
    import fsspec

    reference = reference.format(root=project.root)
    fsspec.filesystem("memory").pipe_file("/x/a.png", png(0))
    write(project.root, {"secret.png": png(0), "data/metadata.csv": f"file_name,text\n{reference},x\n"})
    with pytest.raises(UserError, match="allow_outside") as raised:
        project.inspect()
    assert reference in str(raised.value)
    assert project.run("latents", dataset={"allow_outside": True}).counts("latents") == (1, 0)


def test_a_file_that_no_listing_shows_is_still_watched(project):
    write(project.data, IMAGES | {"list.csv": as_csv(ROWS)})
    project.set(dataset={"path": "data/list.csv"})
    for _ in range(2):
        project.run("latents")
    project.add_image(NAMES[0], 50)
    assert project.run("latents").counts("latents") == (1, 2)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("metadata.csv", "name,text\na.png,x\n", "has no image column.*columns.image"),
        ("metadata.csv", "file_name,text\na.png,red, big\n", "line 2: has too many cells"),
        ("metadata.csv", 'file_name,text\na.png,"open\nb.png,x\n', "line 2: is not valid CSV"),
        ("metadata.csv", "file_name,text\na.png," + "x" * 2**21, "line 2: is not valid CSV"),
        ("metadata.jsonl", '{"file_name": "a.png"}\n{"file_name":\n', "line 2: is not a JSON object"),
        ("metadata.jsonl", "[" * 2**21, "line 1: is over 1 MiB"),
        ("a.parquet", "PAR1 nonsense", "cannot be read as Parquet"),
        ("a.zip", "PK nonsense", "cannot be read as a zip"),
        *(
            (name, "version https://git-lfs.github.com/spec/v1\n", "Git LFS")
            for name in ("a.parquet", "a.tar", "metadata.csv")
        ),
        ("a.tar", as_tar(MEMBERS)[:1024], "not an intact, uncompressed tar"),
    ],
    ids=range(12),
)
def test_a_broken_file_is_named_with_its_line(project, name, content, message):
    write(project.data, {name: content})
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        project.inspect()


def test_a_row_whose_file_is_missing_is_a_problem(project):
    write(project.data, IMAGES | {"metadata.csv": as_csv([*ROWS, {"file_name": "gone.png", "text": "x"}])})
    assert project.problems() == {"gone.png": "(metadata.csv, line 5) names gone.png, which does not exist"}


def test_what_a_table_leaves_out_is_told(project):
    write(project.data, IMAGES | {"metadata.csv": f"file_name,description\n{NAMES[0]},x\n"})
    told = " ".join(problem["message"] for problem in project.inspect(dataset={"caption": "y"})["problems"])
    assert "has no caption column" in told
    assert "leaves out images that lie beside it: images/1.png, images/2.png" in told


def test_a_control_is_not_borrowed_from_an_image_of_the_same_name(project):
    names = ["1.png", "cats/1.png", "cats/2.png", "../control/1.png", "../control/2.png"]
    for seed, name in enumerate(names):
        project.add_image(name, seed, "x")
    assert list(project.problems(dataset={"control": "control"}, method={"kind": "lllite"})) == ["cats/1.png"]
